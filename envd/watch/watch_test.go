package watch

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"
)

var opNames = map[Op]string{Create: "create", Write: "write", Remove: "remove", Rename: "rename", Chmod: "chmod"}

// watchTree makes dirs in a new working directory and watches "root" there.
func watchTree(t *testing.T, dirs ...string) *Watcher[string] {
	t.Chdir(t.TempDir())
	for _, dir := range dirs {
		check(t, os.MkdirAll(dir, 0o755))
	}
	w, err := New("root", true, func(name string, op Op) string { return opNames[op] + " " + name })
	check(t, err)
	t.Cleanup(w.Close)
	return w
}

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, w *Watcher[string], want ...string) {
	t.Helper()
	if got, err := w.Take(); err != nil || !slices.Equal(got, want) {
		t.Fatalf("got %q, %v, want %q", got, err, want)
	}
}

func touch(path string) error { return os.WriteFile(path, nil, 0o644) }

func TestNewTreesAreReportedOnce(t *testing.T) {
	w := watchTree(t, "root")
	var want []string
	for i := range 100 {
		check(t, os.MkdirAll(fmt.Sprintf("root/%d/a", i), 0o755), touch(fmt.Sprintf("root/%d/a/f", i)))
		want = append(want, fmt.Sprint("create ", i), fmt.Sprintf("create %d/a", i), fmt.Sprintf("create %d/a/f", i))
	}
	expect(t, w, want...)
}

func TestMovedDirectories(t *testing.T) {
	w := watchTree(t, "root/a/b", "root/ab", "outside/c")
	w.mu.Lock() // so that the watcher sees each move only after what followed it
	check(t, os.Rename("root/a", "root/z"), touch("root/z/b/f"), touch("root/ab/f"), os.Rename("root/z", "left"), touch("left/b/g"))
	w.mu.Unlock()
	expect(t, w, "rename a", "create z", "create z/b/f", "create ab/f", "rename z")

	check(t, os.Rename("outside", "root/in"))
	expect(t, w, "create in")
	check(t, touch("root/in/c/f"), os.RemoveAll("root/in"))
	expect(t, w, "create in/c/f", "remove in/c/f", "remove in/c", "remove in")
	check(t, os.RemoveAll("root"))
	expect(t, w, "remove ab/f", "remove ab", "remove .")
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.tree.dirs)+len(w.tree.moving) != 0 {
		t.Fatalf("watches are left: %v, %v", w.tree.dirs, w.tree.moving)
	}
}

func TestOverflowIsReported(t *testing.T) {
	w := watchTree(t, "root/a", "root/b")
	for range maxQueued/2 + 1 {
		check(t, os.Chmod("root/a", 0o755), os.Chmod("root/b", 0o755))
	}
	if events, err := w.Take(); err != nil || len(events) == 0 || len(events) > maxQueued {
		t.Fatalf("got %d events, %v", len(events), err)
	}
	if _, err := w.Take(); !errors.Is(err, ErrOverflow) {
		t.Fatalf("got %v, want an overflow", err)
	}
}
