package vmm_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/internal/cgroup"
	"agentenv/internal/osthread"
	"agentenv/vmm/firecracker"
	"agentenv/vmm/jail"
)

func (g *guestVM) proc(file string) string { return fmt.Sprintf("/proc/%d/%s", g.PID(), file) }

func (g *guestVM) read(path string) string {
	g.t.Helper()
	text, err := os.ReadFile(path)
	must(g.t, err)
	return string(text)
}

// as runs do on a thread with the VMM's user, and its root too if jailed.
func (g *guestVM) as(jailed bool, do func()) {
	mounts, err := os.Open(g.proc("ns/mnt"))
	must(g.t, err)
	defer mounts.Close()
	must(g.t, osthread.Run(func() error {
		if jailed {
			if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(mounts.Fd()), unix.CLONE_NEWNS)); err != nil {
				return err
			}
		}
		id := uintptr(g.site.UID)
		for _, call := range []uintptr{unix.SYS_SETRESGID, unix.SYS_SETRESUID} { // the wrappers would change every thread
			if _, _, errno := unix.RawSyscall(call, id, id, id); errno != 0 {
				return errno
			}
		}
		do()
		return nil
	}))
}

func opens(path string, mode int) bool {
	fd, err := unix.Open(path, mode|unix.O_CLOEXEC, 0)
	return err == nil && unix.Close(fd) == nil
}

// limit reads the first number in a file of the VMM's cgroup.
func (g *guestVM) limit(controller, v1, v2 string) int64 {
	places, err := cgroup.Find("/proc", g.PID())
	must(g.t, err)
	p := places[controller]
	n, err := strconv.ParseInt(strings.Fields(g.read(filepath.Join(p.Dir, map[bool]string{true: v1, false: v2}[p.V1])))[0], 10, 64)
	must(g.t, err)
	return n
}

func (g *guestVM) memoryLimit() int64 {
	return g.limit(cgroup.Memory, "memory.limit_in_bytes", "memory.max")
}

func testConfinement(t *testing.T, r *rig, first image) {
	a, b := r.restore(t, first), r.restore(t, first)
	for _, g := range []*guestVM{a, b} {
		g.checkPrivileges()
		g.checkRoot(r.driver.Name())
		g.checkLimits()
	}
	for _, kind := range []string{"mnt", "pid", "net"} {
		seen := map[string]bool{}
		for _, link := range []string{a.proc("ns/" + kind), b.proc("ns/" + kind), "/proc/self/ns/" + kind} {
			name, err := os.Readlink(link)
			must(t, err)
			seen[name] = true
		}
		if len(seen) != 3 {
			t.Errorf("two VMMs and their server have the namespaces %v", seen)
		}
	}
	if a.read(a.proc("cgroup")) == b.read(b.proc("cgroup")) {
		t.Error("two VMMs share a cgroup")
	}

	// The disk's own mode lets anyone in, as the storage process's files do.
	theirs := []string{b.proc("mem"), b.proc("root" + jail.Disk), b.proc("root" + jail.Memory), b.site.Dir}
	a.as(true, func() {
		if !opens(jail.Disk, unix.O_RDWR) || !opens(jail.Memory, unix.O_RDONLY) || opens(jail.Tools, unix.O_RDWR) {
			t.Error("a VMM cannot open its own files, or can write the tools drive")
		}
		for _, path := range append(theirs, b.spec.Disk, jail.Stage+"/../"+filepath.Base(b.site.Dir), "/.."+b.spec.Disk) {
			if opens(path, unix.O_RDONLY) {
				t.Errorf("a VMM can open another's %s", path)
			}
		}
	})
	a.as(false, func() {
		if !opens(a.proc("mem"), unix.O_RDONLY) || unix.Kill(b.PID(), 0) == nil {
			t.Error("a VMM's user does not own it, or can signal another")
		}
		for _, path := range theirs {
			if opens(path, unix.O_RDONLY) {
				t.Errorf("outside its jail, a VMM's user can open another's %s", path)
			}
		}
	})
	for _, path := range append(theirs, b.spec.Disk) {
		if !opens(path, unix.O_RDONLY) {
			t.Errorf("not even root can open %s", path)
		}
	}

	if r.driver.Name() == firecracker.Name { // which writes its own diffs, and is charged for them
		before := a.memoryLimit()
		a.expect("head -c 8M /dev/zero | tr '\\0' x >/dev/shm/big", "")
		must(t, os.Rename(a.save().Path, filepath.Join(r.staging, "staged")))
		a.save()
		if room := a.memoryLimit() - before; room < shape.MemoryBytes()+6<<20 {
			t.Errorf("beside a staged diff of 8 MiB, the limit rose by %d bytes for the next", room)
		}
	}

	g := r.place(t, first)
	g.site.Unconfined = true
	spare, err := r.driver.Prepare(t.Context(), g.site, first.Version, false)
	must(t, err)
	g.VM, err = spare.Restore(t.Context(), g.spec, first.Saved)
	must(t, err)
	defer g.stop()
	if g.awaitAnswer(); g.read(g.proc("cgroup")) != g.read("/proc/self/cgroup") || opens(g.proc("root/firecracker"), unix.O_RDONLY) {
		t.Error("a benchmark's bare VMM has a cgroup or a jailer")
	}
}

func (g *guestVM) checkPrivileges() {
	threads, err := filepath.Glob(g.proc("task/*/status"))
	must(g.t, err)
	filtered := 0
	for _, thread := range threads {
		status, err := os.ReadFile(thread)
		if err != nil || bytes.HasPrefix(status, []byte("Name:\tkvm-")) { // it has ended, or is the kernel's
			continue
		}
		ids := strings.Repeat(fmt.Sprint("\t", g.site.UID), 4) + "\n"
		for _, want := range []string{"Uid:" + ids, "Gid:" + ids, "Groups:\t \n", "CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"} {
			if !bytes.Contains(status, []byte(want)) {
				g.t.Errorf("%s lacks %q:\n%s", thread, want, status)
			}
		}
		filtered++
	}
	if filtered < 2 {
		g.t.Errorf("the VMM has the threads %v", threads)
	}
}

func (g *guestVM) checkRoot(name string) {
	want := []string{"dev/net/tun", "dev/null", "dev/urandom", "disk", "memory", "tools"}
	if name == firecracker.Name { // "firecracker" is the jailer's copy of the launcher
		want = []string{"dev/kvm", "dev/net/tun", "dev/urandom", "disk", "firecracker", "firecracker.pid", "memory", "tools", "vmm/firecracker"}
	}
	var got []string
	must(g.t, fs.WalkDir(os.DirFS(g.proc("root")), ".", func(path string, entry fs.DirEntry, err error) error {
		switch known := slices.Contains([]string{"usr", "lib", "lib64", "etc/ld.so.cache", "stage"}, path); {
		case err != nil:
			return err
		case known && entry.IsDir():
			return fs.SkipDir
		case !known && !entry.IsDir():
			got = append(got, path)
		}
		return nil
	}))
	if !slices.Equal(got, want) {
		g.t.Errorf("the jail holds %v, want %v", got, want)
	}
}

func (g *guestVM) checkLimits() {
	quota, tasks, memory := g.limit(cgroup.CPU, "cpu.cfs_quota_us", "cpu.max"), g.limit(cgroup.Tasks, "pids.max", "pids.max"), g.memoryLimit()
	// v1 has no quota under an ancestor that allows less.
	if quota != 200_000 && quota != -1 || tasks > 200 || memory < 2*shape.MemoryBytes() || memory > 4*shape.MemoryBytes() {
		g.t.Errorf("%+v has a quota of %d, %d tasks and %d bytes", shape, quota, tasks, memory)
	}
}
