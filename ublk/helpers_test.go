package ublk_test

import (
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/ublk"
)

const (
	sector   = 512
	page     = 4096
	diskSize = 256 << 30
)

// disk is a Backend on a sparse file in memory.
type disk struct {
	*os.File
	calls atomic.Int64
	// before runs first in every call, which fails if it does.
	before atomic.Pointer[func(off int64) error]
}

func makeDisk() (*disk, error) {
	fd, err := unix.MemfdCreate("disk", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	d := &disk{File: os.NewFile(uintptr(fd), "disk")}
	return d, d.Truncate(diskSize)
}

func newDisk(t testing.TB) *disk {
	t.Helper()
	d, err := makeDisk()
	must(t, err)
	t.Cleanup(func() { d.Close() })
	return d
}

func (d *disk) hook(f func(off int64) error) { d.before.Store(&f) }

func (d *disk) enter(off int64) error {
	d.calls.Add(1)
	if f := d.before.Load(); f != nil {
		return (*f)(off)
	}
	return nil
}

func (d *disk) Size() int64 { return diskSize }
func (d *disk) Err() error  { return d.enter(-1) }

func (d *disk) ReadAt(p []byte, off int64) (int, error) {
	if err := d.enter(off); err != nil {
		return 0, err
	}
	return d.File.ReadAt(p, off)
}

func (d *disk) WriteAt(p []byte, off int64) (int, error) {
	if err := d.enter(off); err != nil {
		return 0, err
	}
	return d.File.WriteAt(p, off)
}

func (d *disk) Zero(off, n int64) error {
	if err := d.enter(off); err != nil {
		return err
	}
	return unix.Fallocate(int(d.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, off, n)
}

// stall makes calls at offset 0 wait. It returns a channel that announces each,
// and a function that lets them go.
func (d *disk) stall(t testing.TB) (<-chan struct{}, func()) {
	stalled, gate := make(chan struct{}, 1024), make(chan struct{})
	d.hook(func(off int64) error {
		if off == 0 {
			stalled <- struct{}{}
			<-gate
		}
		return nil
	})
	release := sync.OnceFunc(func() { close(gate) })
	t.Cleanup(release)
	return stalled, release
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantErrno(t testing.TB, what string, err error, want unix.Errno) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func newOwner() uint64 { return rand.Uint64() | 1<<63 }

func needUblk(t testing.TB) {
	t.Helper()
	c, err := ublk.Open(newOwner())
	if err != nil && os.Getenv("AENV_LAB") != "1" {
		t.Skipf("%s needs ublk; run it in the lab: %v", t.Name(), err)
	}
	must(t, err)
	must(t, c.Close())
}

// open returns a Control, and fails the test if it leaves anything in the process.
func open(t testing.TB, owner uint64) *ublk.Control {
	t.Helper()
	needUblk(t)
	before := holdings(t)
	c, err := ublk.Open(owner)
	must(t, err)
	t.Cleanup(func() {
		must(t, c.Close())
		if after := holdings(t); !slices.Equal(before, after) {
			t.Errorf("held before: %q\nheld after: %q", before, after)
		}
	})
	return c
}

// holdings lists the process's descriptors and mappings of ublk and io_uring.
func holdings(t testing.TB) []string {
	maps, err := os.ReadFile("/proc/self/maps")
	must(t, err)
	names := strings.Fields(string(maps))
	fds, err := filepath.Glob("/proc/self/fd/*")
	must(t, err)
	for _, fd := range fds {
		if name, err := os.Readlink(fd); err == nil {
			names = append(names, name)
		}
	}
	names = slices.DeleteFunc(names, func(name string) bool {
		return !strings.HasPrefix(name, "/dev/ublk") && !strings.Contains(name, "[io_uring]")
	})
	slices.Sort(names)
	return names
}

func add(t testing.TB, c *ublk.Control, b ublk.Backend) *ublk.Device {
	t.Helper()
	d, err := c.Add(b)
	must(t, err)
	t.Cleanup(func() { must(t, d.Close()) })
	return d
}

func openDisk(t testing.TB, path string, flags int) *os.File {
	t.Helper()
	f, err := os.OpenFile(path, os.O_RDWR|flags, 0)
	must(t, err)
	t.Cleanup(func() { f.Close() })
	return f
}

// aligned returns memory that direct I/O accepts.
func aligned(t testing.TB, n int) []byte {
	t.Helper()
	p, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Munmap(p)) })
	return p
}

func errOf(_ int, err error) error { return err }

func background(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

func channelPath(diskPath string) string { return strings.Replace(diskPath, "ublkb", "ublkc", 1) }

func exists(t testing.TB, path string) bool {
	t.Helper()
	_, err := os.Stat(path)
	if !errors.Is(err, fs.ErrNotExist) {
		must(t, err)
	}
	return err == nil
}

func wantGone(t testing.TB, diskPath string) {
	t.Helper()
	for _, path := range []string{diskPath, channelPath(diskPath)} {
		if exists(t, path) {
			t.Errorf("%s is left", path)
		}
	}
}

func sysfs(t testing.TB, diskPath, name string) []int {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("/sys/block", filepath.Base(diskPath), name))
	must(t, err)
	var numbers []int
	for field := range strings.FieldsSeq(string(text)) {
		n, err := strconv.Atoi(field)
		must(t, err)
		numbers = append(numbers, n)
	}
	return numbers
}

// await polls; the test's own timeout bounds it.
func await(condition func() bool) {
	for !condition() {
		time.Sleep(5 * time.Millisecond)
	}
}
