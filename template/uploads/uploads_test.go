package uploads

import (
	"errors"
	"io"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"agentenv/internal/testenv"
)

func TestOnlyWholeAndWantedUploadsAreKept(t *testing.T) {
	s, err := Open(t.TempDir())
	testenv.Must(t, err)
	s.Close()
	used, stale, cut := strings.Repeat("a", 64), strings.Repeat("b", 64), strings.Repeat("c", 64)
	for _, hash := range []string{used, stale} {
		testenv.Must(t, s.Put(hash, strings.NewReader("tar")))
		path, _ := s.path(hash)
		testenv.Must(t, os.Chtimes(path, time.Time{}, time.Now().Add(-2*retention)))
	}
	if err := s.Put(cut, io.MultiReader(strings.NewReader("t"), iotest.ErrReader(io.ErrUnexpectedEOF))); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Fatalf("got %v", err)
	}
	_, err = s.Find(used)
	testenv.Must(t, err)
	s.prune(time.Now().Add(-retention))
	for hash, want := range map[string]error{used: nil, stale: ErrMissing, cut: ErrMissing, "../" + used: ErrBadName} {
		if _, err := s.Find(hash); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", hash, err, want)
		}
	}
	if left, _ := os.ReadDir(s.Scratch()); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}
