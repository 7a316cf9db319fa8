package files

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

type onWrite func()

func (f onWrite) Write(p []byte) (int, error) { f(); return len(p), nil }

func TestSecondWriterWaits(t *testing.T) {
	first, err := Lock(t.Context(), t.TempDir(), io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	draft := filepath.Join(first.Scratch, "draft")
	if err := os.WriteFile(draft, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	if _, err := Lock(ctx, first.Path, onWrite(cancel)); !errors.Is(err, context.Canceled) || !Exists(draft) {
		t.Fatalf("a writer that gave up: error %v, the holder's draft kept: %v", err, Exists(draft))
	}
	second, err := Lock(t.Context(), first.Path, onWrite(func() { first.Close() }))
	if err != nil {
		t.Fatal(err)
	}
	second.Close()
}

func TestOnlyWholeFilesStay(t *testing.T) {
	path := t.TempDir()
	killed := filepath.Join(path, ".scratch", "left", "behind")
	if err := os.MkdirAll(killed, 0o700); err != nil {
		t.Fatal(err)
	}
	d, err := Lock(t.Context(), path, io.Discard)
	if err != nil || Exists(killed) {
		t.Fatalf("error %v, leftovers kept: %v", err, Exists(killed))
	}
	if err := d.Write("file", From(strings.NewReader("whole"))); err != nil {
		t.Fatal(err)
	}
	err = d.Write("file", func(w io.Writer) error {
		_, _ = io.WriteString(w, "ha")
		return io.ErrUnexpectedEOF
	})
	if err := errors.Join(err, d.Close()); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Fatalf("a failed write returned %v", err)
	}
	text, _ := os.ReadFile(filepath.Join(path, "file"))
	if entries, _ := os.ReadDir(path); len(entries) != 1 || string(text) != "whole" {
		t.Errorf("the directory holds %v, and the file %q", entries, text)
	}
}
