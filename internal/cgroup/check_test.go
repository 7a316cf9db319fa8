package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

func TestCheckNamesEachControllerThatIsLacking(t *testing.T) {
	unit := t.TempDir()
	must(t, os.WriteFile(filepath.Join(unit, "cgroup.controllers"), []byte("cpuset memory\n"), 0o644))
	aside := Place{Dir: filepath.Join(unit, serverLeaf)}
	want := "cpu: it is not delegated to " + unit + "\npids: no cgroup hierarchy with it is mounted"
	if got := fmt.Sprint(Places{CPU: aside, Memory: aside}.check()); got != want {
		t.Errorf("got %q", got)
	}
}

func TestCheckAgreesWithOpen(t *testing.T) {
	foretold := Check()
	if found := open(t, filepath.Join(t.TempDir(), "record")).Lacking(); (foretold == nil) != (found == nil) {
		t.Errorf("Check says %v, and Open %v", foretold, found)
	}
}
