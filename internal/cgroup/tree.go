// Package cgroup gives each VMM a cgroup of its own, on v2, v1 or a mix of them:
//
//	the server's cgroup
//	├── aenv-server    v2 only: the processes that were in it
//	└── aenv-vms-HOME
//	    └── vm-ID
//
// Invariants:
//   - Every cgroup is beneath the one that the server was started in, so that one's limits hold.
//   - A cgroup is used again rather than removed. Shared pages stay charged to the VMM that first
//     read them, and would keep a removed one in the kernel for as long as they are cached.
//   - A tree is in the record before it is made, so the next Open finds what a crash left.
//   - Only empty cgroups are removed, and no process is ever signalled.
//
// Lock order: Group.mu, then Tree.mu. Tree.mu is never held across I/O.
package cgroup

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"agentenv/internal/fsutil"
	"agentenv/internal/ident"
	"agentenv/internal/osthread"
)

const (
	treePrefix  = "aenv-vms-"
	groupPrefix = "vm-"
)

// Tree holds one server's cgroups. A nil Tree gives groups that limit nothing.
type Tree struct {
	// These never change after Open.
	places  Places
	record  string
	dirs    []string // its own, and those of earlier servers
	lacking error

	mu    sync.Mutex
	names map[string]bool // of the groups that it has made and not removed
	idle  []*leaf
}

// Open makes the tree of the one server that uses the file record, and clears away what
// is empty of earlier ones. It comes before the server starts any other process.
func Open(record string) (*Tree, error) {
	own, err := Find("/proc", 0)
	if err != nil {
		return nil, fmt.Errorf("find this process's cgroups: %w", err)
	}
	earlier, err := os.ReadFile(record)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	t := &Tree{places: Places{}, record: record, names: map[string]bool{}}
	name := fmt.Sprintf("%s%.6x", treePrefix, sha256.Sum256([]byte(record)))
	for dir := range strings.SplitSeq(string(earlier), "\n") {
		if _, err := os.Stat(dir); err == nil && strings.HasPrefix(filepath.Base(dir), treePrefix) {
			t.dirs = append(t.dirs, dir)
		}
	}
	for controller, place := range own {
		place = place.aboveServer()
		t.places[controller] = place.child(name)
		if dir := place.file(name); !slices.Contains(t.dirs, dir) {
			t.dirs = append(t.dirs, dir)
		}
	}
	if err := fsutil.Replace(record, filepath.Dir(record), 0o600, fsutil.Bytes([]byte(strings.Join(t.dirs, "\n")))); err != nil {
		return nil, err
	}
	for _, controller := range controllers {
		if err := t.enable(controller); err != nil {
			delete(t.places, controller)
			t.lacking = errors.Join(t.lacking, fmt.Errorf("%s: %w", controller, err))
		}
	}
	t.Sweep()
	return t, nil
}

// Lacking says which controllers cannot be used, and why. Groups do without those.
func (t *Tree) Lacking() error { return t.lacking }

// enable readies the tree for a controller, and tries it.
func (t *Tree) enable(controller string) error {
	place, mounted := t.places[controller]
	if !mounted {
		return errNotMounted
	}
	if err := os.Mkdir(place.Dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if !place.V1 {
		if err := delegate(place, controller); err != nil {
			return err
		}
	}
	trial, err := newLeaf(Places{controller: place}, groupPrefix+ident.New())
	if err != nil {
		return err
	}
	defer trial.remove()
	if err := trial.limit(Limits{CPUs: 1, Memory: 1 << 30, Tasks: 16}); err != nil {
		return err
	}
	return osthread.Run(func() error {
		done, err := trial.enter(new(syscall.SysProcAttr))
		done()
		return err
	})
}

// Take returns a group with no process in it. Its limits are any until Limit is called.
func (t *Tree) Take() (*Group, error) {
	if t == nil || len(t.places) == 0 {
		return &Group{}, nil
	}
	for l := t.takeIdle(); l != nil; l = t.takeIdle() {
		if l.measure() == nil {
			return &Group{tree: t, leaf: l}, nil
		}
		t.discard(l) // someone has removed it
	}
	name := groupPrefix + ident.New()
	t.change(func() { t.names[name] = true })
	l, err := newLeaf(t.places, name)
	if err != nil {
		t.change(func() { delete(t.names, name) })
		return nil, fmt.Errorf("make a cgroup: %w", err)
	}
	return &Group{tree: t, leaf: l}, nil
}

func (t *Tree) takeIdle() (l *leaf) {
	t.change(func() {
		if last := len(t.idle) - 1; last >= 0 {
			l, t.idle = t.idle[last], t.idle[:last]
		}
	})
	return l
}

func (t *Tree) discard(l *leaf) {
	l.remove()
	t.change(func() { delete(t.names, l.name) })
}

func (t *Tree) change(do func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	do()
}

// Sweep removes the groups of earlier servers that have no process left.
func (t *Tree) Sweep() {
	for _, dir := range t.dirs {
		entries, _ := os.ReadDir(dir) // it may have gone
		for _, e := range entries {
			var ours bool
			if t.change(func() { ours = t.names[e.Name()] }); e.IsDir() && !ours {
				_ = syscall.Rmdir(filepath.Join(dir, e.Name())) // fails while it has a process
			}
		}
		if !slices.ContainsFunc(t.places.distinct(), func(p Place) bool { return p.Dir == dir }) && syscall.Rmdir(dir) == nil {
			undelegate(Place{Dir: filepath.Dir(dir)})
		}
	}
}

// Close removes all but the groups that still have a process, which the next Open will know of.
func (t *Tree) Close() error {
	for l := t.takeIdle(); l != nil; l = t.takeIdle() {
		t.discard(l)
	}
	rest := &Tree{dirs: t.dirs}
	rest.Sweep()
	for _, dir := range t.dirs {
		if _, err := os.Stat(dir); err == nil {
			return nil
		}
	}
	return fsutil.Remove(t.record)
}

// removeSoon gives the last thread in a cgroup a moment to finish its exit.
func removeSoon(dir string) {
	for wait := 100 * time.Microsecond; errors.Is(syscall.Rmdir(dir), syscall.EBUSY) && wait < time.Second; wait *= 2 {
		time.Sleep(wait)
	}
}
