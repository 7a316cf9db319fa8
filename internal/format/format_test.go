package format

import (
	"errors"
	"strings"
	"testing"
)

func TestNewerIsToldFromDamaged(t *testing.T) {
	type document struct {
		Version int `json:"version"`
		Size    int `json:"size"`
	}
	sealed, err := Seal(document{2, 7})
	var got document
	if err != nil || Open(sealed, 2, &got) != nil || got.Size != 7 || CheckMark(Mark(1), 2) != nil {
		t.Fatalf("%s gave %v, %v", sealed, got, err)
	}
	for data, newer := range map[string]bool{
		string(Mark(3)):                              true,
		`{"version":3,"size":"another"}`:             true,
		`{"version":2,"size":"another"}`:             false,
		`{"size":7}`:                                 false,
		string(sealed[:len(sealed)-1]):               false,
		strings.Replace(string(sealed), "7", "8", 1): false,
	} {
		want := map[bool]string{true: "it has format version 3 and this build reads up to 2: upgrade aenv", false: "it is damaged"}[newer]
		if err := Open([]byte(data), 2, &got); err == nil || errors.Is(err, ErrNewer) != newer || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", data, err, want)
		}
	}
}
