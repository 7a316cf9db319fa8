package cgroup

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

// period is the kernel's default for a CPU quota, in microseconds.
const period = 100_000

// Limits are what a group's processes may use.
type Limits struct {
	// CPUs bounds their time, and sets their share of a busy host.
	CPUs int
	// Memory is in bytes, beyond the tmpfs files that the group had written when it was
	// taken. Those are charged to it until they are deleted, and cannot be evicted.
	Memory int64
	// Tasks counts processes and threads.
	Tasks int
}

// Group is one use of a cgroup. The zero value limits nothing, and so does one that has been released.
type Group struct {
	tree *Tree // nil if it was another server's

	mu   sync.Mutex
	leaf *leaf
}

// Of returns the group that an earlier server put a process in, if any.
func Of(pid int) (*Group, error) {
	places, err := Find("/proc", pid)
	if err != nil {
		return nil, err
	}
	l := &leaf{places: Places{}, written: map[string]string{}}
	for controller, p := range places {
		if strings.HasPrefix(filepath.Base(p.Dir), groupPrefix) && strings.HasPrefix(filepath.Base(p.parent().Dir), treePrefix) {
			l.places[controller] = p
		}
	}
	if p, ok := l.places[Memory]; ok {
		limit, err := os.ReadFile(p.file(memoryLimitFile(p)))
		if err != nil {
			return nil, err
		}
		l.memory, _ = strconv.ParseInt(string(bytes.TrimSpace(limit)), 10, 64) // 0 for none, which Allow replaces
	}
	return &Group{leaf: l}, nil
}

func (g *Group) with(do func(*leaf) error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.leaf == nil {
		return nil
	}
	return do(g.leaf)
}

// Limit sets all of its limits.
func (g *Group) Limit(limits Limits) error {
	return g.with(func(l *leaf) error { return l.limit(limits) })
}

// Allow raises its limit, if need be, to so many bytes beyond the tmpfs files that it has written by now.
func (g *Group) Allow(memory int64) error {
	return g.with(func(l *leaf) error {
		if err := l.measure(); err != nil {
			return err
		}
		return l.limitMemory(max(l.memory, l.shared+memory))
	})
}

// Enter has the process that the calling thread next starts with attr be born in the group, which
// is far quicker than moving it there. It changes the thread for good. Call done after the start.
func (g *Group) Enter(attr *syscall.SysProcAttr) (done func(), err error) {
	done = func() {}
	err = g.with(func(l *leaf) (err error) {
		done, err = l.enter(attr)
		return err
	})
	return done, err
}

// Release gives up a group whose processes have exited. It reports whether the OOM killer took any.
func (g *Group) Release() (outOfMemory bool) {
	_ = g.with(func(l *leaf) error {
		g.leaf, outOfMemory = nil, l.kills() > 0
		switch {
		case g.tree == nil:
			l.remove()
		case outOfMemory: // the count cannot be reset
			g.tree.discard(l)
		default:
			g.tree.change(func() { g.tree.idle = append(g.tree.idle, l) })
		}
		return nil
	})
	return outOfMemory
}
