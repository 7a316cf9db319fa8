package ublk_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/internal/osthread"
	"agentenv/ublk"
)

// stallReads starts n reads that wait in the backend until they are released.
func stallReads(t *testing.T, disk *disk, f *os.File, n int) (reads []<-chan error, release func()) {
	stalled, release := disk.stall(t)
	for range n {
		p := aligned(t, page)
		reads = append(reads, background(func() error { return errOf(f.ReadAt(p, 0)) }))
		<-stalled
	}
	return reads, release
}

func wantWorking(t *testing.T, f *os.File) {
	t.Helper()
	p := aligned(t, page)
	must(t, errOf(f.WriteAt(p, 1<<20)))
	must(t, errOf(f.ReadAt(p, 1<<20)))
	must(t, f.Sync())
}

func TestStalledCallsHoldUpNothingElse(t *testing.T) {
	c, slow := open(t, newOwner()), newDisk(t)
	f := openDisk(t, add(t, c, slow).Path(), unix.O_DIRECT)
	reads, release := stallReads(t, slow, f, 16)
	other := add(t, c, newDisk(t))
	wantWorking(t, f)
	wantWorking(t, openDisk(t, other.Path(), unix.O_DIRECT))
	must(t, other.Close())
	release()
	for _, read := range reads {
		must(t, <-read)
	}
}

func TestCachedReadsPassStalledOnes(t *testing.T) {
	c, slow := open(t, newOwner()), &cachedDisk{disk: newDisk(t)}
	f, p := openDisk(t, add(t, c, slow).Path(), unix.O_DIRECT), aligned(t, page)
	stalled, release := slow.stall(t)
	slow.misses.Store(true)
	read := background(func() error { return errOf(f.ReadAt(p, 0)) })
	<-stalled
	slow.misses.Store(false)
	calls := slow.calls.Load()
	must(t, errOf(f.ReadAt(aligned(t, page), 0)))
	if slow.calls.Load() != calls {
		t.Error("a cached read went to a worker")
	}
	release()
	must(t, <-read)
}

// queueWrites starts a write that waits in the backend, and n more, to the pages after it.
func queueWrites(t *testing.T, disk *disk, d *ublk.Device, f *os.File, n int) (writes []<-chan error, release func()) {
	var all, one unix.CPUSet // a processor has one queue
	must(t, unix.SchedGetaffinity(0, &all))
	for cpu := 0; one.Count() == 0; cpu++ {
		if all.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	stalled, release := disk.stall(t)
	for i := range n + 1 {
		p := aligned(t, page)
		p[0] = byte(i + 1)
		writes = append(writes, background(func() error {
			return osthread.Run(func() error {
				return errors.Join(unix.SchedSetaffinity(0, &one), errOf(f.WriteAt(p, int64(i)*page)))
			})
		}))
		if i == 0 {
			<-stalled
		}
	}
	await(func() bool { return sysfs(t, d.Path(), "inflight")[1] == len(writes) })
	return writes, release
}

func TestEachWriteOfABatchHasItsOwnResult(t *testing.T) {
	const count, bad = 16, 5
	c, slow := open(t, newOwner()), newDisk(t)
	d := add(t, c, failingAt{slow, bad * page})
	f, p := openDisk(t, d.Path(), unix.O_DIRECT), aligned(t, page)
	writes, release := queueWrites(t, slow, d, f, count)
	must(t, errOf(f.ReadAt(p, 1<<20)))
	wantWorking(t, openDisk(t, add(t, c, newDisk(t)).Path(), unix.O_DIRECT))
	release()
	for i, write := range writes {
		if i == bad {
			wantErrno(t, "the write that failed", <-write, unix.EIO)
			continue
		}
		must(t, <-write)
		if must(t, errOf(f.ReadAt(p, int64(i)*page))); p[0] != byte(i+1) {
			t.Errorf("page %d has the mark %d", i, p[0])
		}
	}
}

type failingAt struct {
	*disk
	off int64
}

func (b failingAt) WriteAt(p []byte, off int64) (int, error) {
	if off == b.off {
		return 0, unix.EIO
	}
	return b.disk.WriteAt(p, off)
}

func TestAbortDropsWritesThatWait(t *testing.T) {
	c, slow := open(t, newOwner()), newDisk(t)
	d := add(t, c, slow)
	writes, release := queueWrites(t, slow, d, openDisk(t, d.Path(), unix.O_DIRECT), 16)
	aborted := background(func() error { d.Abort(); return nil })
	for _, write := range writes {
		wantErrno(t, "a write that waits", <-write, unix.EIO)
	}
	release()
	<-aborted
	must(t, d.Close())
	if calls := slow.calls.Load(); calls != 1 {
		t.Errorf("the backend had %d calls, not just the stalled one", calls)
	}
}

func TestReadsOutlastTheKernelsTimeout(t *testing.T) {
	c, slow := open(t, newOwner()), newDisk(t)
	want := bytes.Repeat([]byte{7}, page)
	must(t, errOf(slow.WriteAt(want, 0)))
	d := add(t, c, slow)
	stall := 65 * time.Second // twice the kernel's timeout, and more than a store is given
	if testing.Short() {
		stall = 2500 * time.Millisecond // the kernel rounds its timer up to a second
		must(t, os.WriteFile(filepath.Join("/sys/block", filepath.Base(d.Path()), "queue/io_timeout"), []byte("100"), 0))
	}
	f, other := openDisk(t, d.Path(), unix.O_DIRECT), openDisk(t, add(t, c, newDisk(t)).Path(), unix.O_DIRECT)

	// Some kernels treat a queue with no tag left apart, so there are more reads than tags.
	tags := sysfs(t, d.Path(), "mq/0/nr_tags")[0]
	stalled, release := slow.stall(t)
	got := aligned(t, 3*tags*page)
	var readers errgroup.Group
	for i := range 3 * tags {
		readers.Go(func() error { return errOf(f.ReadAt(got[i*page:][:page], 0)) })
	}
	for range tags {
		<-stalled
	}
	time.Sleep(stall)
	wantWorking(t, other)
	release()
	must(t, readers.Wait())
	if !bytes.Equal(got, bytes.Repeat(want, 3*tags)) {
		t.Error("read the wrong data")
	}
	wantWorking(t, f)
}

// The backend is released only after each step has returned, so one that waited would hang.
func TestTeardownLeavesStalledReadsBehind(t *testing.T) {
	const stalls = 24
	for name, end := range map[string]func(*ublk.Control, *ublk.Device) error{
		"abort":         func(_ *ublk.Control, d *ublk.Device) error { d.Abort(); return nil },
		"close":         func(_ *ublk.Control, d *ublk.Device) error { return d.Close() },
		"close control": func(c *ublk.Control, _ *ublk.Device) error { return c.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			c, slow := open(t, newOwner()), newDisk(t)
			must(t, errOf(slow.WriteAt(bytes.Repeat([]byte{7}, page), 0)))
			d := add(t, c, slow)
			f := openDisk(t, d.Path(), unix.O_DIRECT)
			reads, release := stallReads(t, slow, f, stalls)
			must(t, end(c, d))
			for _, read := range reads {
				wantErrno(t, "a stalled read", <-read, unix.EIO)
			}
			must(t, f.Close())
			must(t, c.Close())

			// The next device gets the same descriptor. Late data must not reach its readers.
			next := newDisk(t)
			f = openDisk(t, add(t, open(t, newOwner()), next).Path(), unix.O_DIRECT)
			stalled, releaseNext := next.stall(t)
			got := aligned(t, stalls*page)
			var readers errgroup.Group
			for i := range stalls {
				readers.Go(func() error { return errOf(f.ReadAt(got[i*page:][:page], 0)) })
				<-stalled
			}
			release()
			await(func() bool { return workers() == stalls })
			if bytes.Contains(got, []byte{7}) {
				t.Error("one device's data reached another's reader")
			}
			releaseNext()
			must(t, readers.Wait())
		})
	}
}

// workers counts the goroutines that are in a read.
func workers() int {
	stacks := make([]byte, 1<<20)
	return bytes.Count(stacks[:runtime.Stack(stacks, true)], []byte("ublk.(*slot).read("))
}
