package repo

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"agentenv/internal/fsutil"
	"agentenv/internal/testenv"
)

var must = testenv.Must

func TestPutIsAllOrNothing(t *testing.T) {
	dir := t.TempDir()
	r, err := Open(t.Context(), Config{Dir: dir})
	must(t, err)
	info, err := r.Put(t.Context(), Layers, "a", fsutil.Bytes([]byte("abc")))
	must(t, err)
	// The digest of "abc" is the first example in FIPS 180.
	if want := (Info{"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", 3}); info != want {
		t.Fatalf("got %v, want %v", info, want)
	}

	cut := errors.New("cut short")
	_, err = r.Put(t.Context(), Layers, "a", func(w io.Writer) error { return errors.Join(fsutil.Bytes(make([]byte, 1<<20))(w), cut) })
	if !errors.Is(err, cut) {
		t.Fatalf("got %v, want %v", err, cut)
	}
	if again, err := r.Digest(t.Context(), Layers, "a"); err != nil || again != info {
		t.Fatalf("after a failed Put the object is %v, %v", again, err)
	}
	if partial, _ := os.ReadDir(filepath.Join(dir, tmp)); len(partial) > 0 {
		t.Fatalf("a failed Put left %v", partial)
	}

	must(t, errors.Join(r.Delete(t.Context(), Layers, "a"), r.Delete(t.Context(), Layers, "a")))
	if _, err := r.Stat(t.Context(), Layers, "a"); !errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("a deleted object gives %v", err)
	}
}

func TestNamesStayInside(t *testing.T) {
	r, err := Open(t.Context(), Config{Dir: t.TempDir()})
	must(t, err)
	for _, name := range []string{"", "..", "../states/a", "a/b", ".hidden"} {
		if _, err := r.Put(t.Context(), Layers, name, fsutil.Bytes(nil)); err == nil {
			t.Errorf("%q was stored", name)
		}
	}
}
