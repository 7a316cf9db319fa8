package cgroup

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/internal/isolate"
	"agentenv/internal/osthread"
	"agentenv/internal/testenv"
)

func TestMain(m *testing.M) { isolate.Main(m) }

var (
	must  = testenv.Must
	small = Limits{CPUs: 1, Memory: 16 << 20, Tasks: 8}
)

func open(t *testing.T, record string) *Tree {
	tree, err := Open(record)
	must(t, err)
	t.Cleanup(func() {
		must(t, tree.Close())
		for _, left := range append(tree.dirs, record) {
			if _, err := os.Stat(left); err == nil {
				t.Errorf("%s is left", left)
			}
		}
	})
	return tree
}

func take(t *testing.T, tree *Tree) *Group {
	g, err := tree.Take()
	must(t, err)
	must(t, g.Limit(small))
	return g
}

func start(t *testing.T, g *Group, script string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), "sh", "-c", script)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID} // its children end with it
	must(t, osthread.Run(func() error {
		done, err := g.Enter(cmd.SysProcAttr)
		defer done()
		if err != nil {
			return err
		}
		return cmd.Start()
	}))
	return cmd
}

func TestLimitsHold(t *testing.T) {
	tree := open(t, filepath.Join(t.TempDir(), "record"))
	must(t, tree.Lacking())
	staging := t.TempDir()
	must(t, unix.Mount("staging", staging, "tmpfs", 0, "size=64m"))
	defer func() { must(t, unix.Unmount(staging, 0)) }()
	stage := func(g *Group, name string) {
		must(t, start(t, g, fmt.Sprintf("exec head -c 10M /dev/zero >%s/%s", staging, name)).Wait())
	}

	// Files that an earlier process left in memory take nothing from the next.
	g := take(t, tree)
	first := g.leaf
	stage(g, "a")
	must(t, g.Allow(small.Memory))
	stage(g, "b")
	g.Release()
	if g = take(t, tree); g.leaf != first {
		t.Fatal("a cgroup was not used again")
	}
	stage(g, "c")

	if start(t, g, "for i in 1 2 3 4 5 6 7 8; do sleep 60 & done").Wait() == nil {
		t.Error("nine processes ran under a limit of eight")
	}
	cpu := g.leaf.places[CPU]
	if quota, err := os.ReadFile(cpu.file(map[bool]string{true: "cpu.cfs_quota_us", false: "cpu.max"}[cpu.V1])); !strings.HasPrefix(string(quota), "100000") {
		t.Errorf("the quota is %q, %v", quota, err)
	}
	if p := g.leaf.places[Memory]; p.V1 { // which does not bound swap
		must(t, write(p.file("memory.swappiness"), "0"))
	}
	if err := start(t, g, "exec dd if=/dev/zero of=/dev/null bs=128M count=1").Wait(); err == nil || !g.Release() {
		t.Errorf("a process took eight times its memory, and ended with %v", err)
	}
	if take(t, tree).Release() {
		t.Error("a kill was held against the next process")
	}
}

func TestNothingIsLeftOfACrash(t *testing.T) {
	record := filepath.Join(t.TempDir(), "record")
	must(t, open(t, record).Close()) // in v2 this hands the controllers down from the root
	own, err := Find("/proc", 0)
	must(t, err)
	outer := testenv.NewCgroup(t, own[Memory].Dir, own[Memory].V1)
	var survivor *exec.Cmd
	var idle string
	outer.Inside(func() {
		crashed, err := Open(record)
		must(t, err)
		survivor, idle = start(t, take(t, crashed), "exec sleep 600"), take(t, crashed).leaf.places[Memory].Dir
	})

	// The next server is in another cgroup.
	tree := open(t, record)
	if _, err := os.Stat(idle); err == nil {
		t.Errorf("%s is left", idle)
	}
	g, err := Of(survivor.Process.Pid)
	must(t, err)
	if dir := g.leaf.places[Memory].Dir; !strings.HasPrefix(dir, outer.Dir+"/") || g.leaf.memory != small.Memory {
		t.Errorf("the survivor has %d bytes in %s, and its server was in %s", g.leaf.memory, dir, outer.Dir)
	}
	must(t, survivor.Process.Kill())
	_ = survivor.Wait() // it was killed
	g.Release()
	tree.Sweep()
	if left, _ := filepath.Glob(filepath.Join(outer.Dir, "aenv-*")); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
	if g, err := Of(os.Getpid()); err != nil || len(g.leaf.places) > 0 {
		t.Errorf("the server's own cgroup was taken for a VMM's: %v", err)
	}
}

func TestCgroupsThatCannotBeWritten(t *testing.T) {
	own, err := Find("/proc", 0)
	must(t, err)
	for _, p := range own.distinct() { // in this test's own mount namespace
		must(t, unix.MountSetattr(unix.AT_FDCWD, p.Top, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}))
		t.Cleanup(func() {
			must(t, unix.MountSetattr(unix.AT_FDCWD, p.Top, 0, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY}))
		})
	}
	tree := open(t, filepath.Join(t.TempDir(), "record"))
	if err := tree.Lacking(); err == nil || strings.Count(err.Error(), "read-only file system") != len(controllers) {
		t.Fatalf("got %v, want the reason for each controller", err)
	}
	must(t, start(t, take(t, tree), "true").Wait())
}
