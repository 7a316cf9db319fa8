package ublk_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/ublk"
)

func discard(f *os.File, off, n int64) error {
	span := [2]int64{off, n}
	// The kernel reads span only during the call.
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), unix.BLKDISCARD, uintptr(unsafe.Pointer(&span))); errno != 0 {
		return errno
	}
	return nil
}

// writeZeroes does not fall back to writing pages of zeros.
func writeZeroes(f *os.File, off, n int64) error {
	return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, off, n)
}

func dropCache(f *os.File, off, n int64) error {
	return errors.Join(f.Sync(), unix.Fadvise(int(f.Fd()), off, n, unix.FADV_DONTNEED))
}

// cachedDisk answers the reads at even sectors at once.
type cachedDisk struct {
	*disk
	hits   atomic.Int64
	misses atomic.Bool // all of them
}

func (d *cachedDisk) PassCached(p []byte, off int64, give func([][]byte) error) bool {
	if off/sector%2 == 1 || d.misses.Load() {
		clear(p)
		_ = give([][]byte{p}) // a miss may have given anything
		return false
	}
	d.hits.Add(1)
	return errOf(d.File.ReadAt(p, off)) == nil && give([][]byte{p[:100], bytes.Clone(p[100:])}) == nil
}

// window is a part of a device, and what it should hold.
type window struct {
	file    *os.File
	base    int64
	unit    int // of offsets and lengths
	model   []byte
	scratch []byte
}

const windowSize = 3 << 20

func (w *window) exercise(seed uint64, noise []byte) error {
	rng := rand.New(rand.NewPCG(seed, 0))
	for step := range 120 {
		op, unit := rng.IntN(10), w.unit
		if op >= 8 {
			unit = page
		}
		n := (1 + rng.IntN(max(1, 1<<rng.IntN(22)/unit))) * unit
		at := rng.IntN((windowSize-n)/unit+1) * unit
		if err := w.apply(op, at, noise[rng.IntN(page):][:n]); err != nil {
			return fmt.Errorf("seed %d, step %d: operation %d on %d bytes at %d: %w", seed, step, op, n, w.base+int64(at), err)
		}
	}
	return w.file.Sync()
}

func (w *window) apply(op, at int, data []byte) error {
	off, n := w.base+int64(at), int64(len(data))
	model, p := w.model[at:][:n], w.scratch[:n]
	switch op {
	case 0, 1, 2:
		copy(model, data)
		copy(p, data)
		return errOf(w.file.WriteAt(p, off))
	case 7:
		return dropCache(w.file, w.base, windowSize)
	case 8:
		clear(model)
		return discard(w.file, off, n)
	case 9:
		clear(model)
		return writeZeroes(w.file, off, n)
	}
	if _, err := w.file.ReadAt(p, off); err != nil || bytes.Equal(p, model) {
		return err
	}
	return errors.New("read the wrong data")
}

func TestRandomIOMatchesModel(t *testing.T) {
	noise := make([]byte, windowSize)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(noise) // never fails
	for name, mode := range map[string]struct {
		flags, unit int
		cached      bool
	}{
		"buffered": {0, 1, false},
		"direct":   {unix.O_DIRECT, sector, false},
		"cached":   {unix.O_DIRECT, sector, true},
	} {
		t.Run(name, func(t *testing.T) {
			c, disk := open(t, newOwner()), &cachedDisk{disk: newDisk(t)}
			var backend ublk.Backend = disk.disk
			if mode.cached {
				backend = disk
			}
			f := openDisk(t, add(t, c, backend).Path(), mode.flags)
			var windows []*window
			var group errgroup.Group
			for seed, base := range []int64{0, 4<<30 - windowSize/2, 100 << 30, diskSize - windowSize} {
				w := &window{f, base, mode.unit, make([]byte, windowSize), aligned(t, windowSize)}
				windows = append(windows, w)
				group.Go(func() error { return w.exercise(uint64(seed), noise) })
			}
			must(t, group.Wait())
			for _, w := range windows {
				must(t, errOf(disk.File.ReadAt(w.scratch, w.base)))
				if !bytes.Equal(w.scratch, w.model) {
					t.Errorf("the backend differs from the model at %d", w.base)
				}
			}
			if mode.cached && disk.hits.Load() == 0 {
				t.Error("no read was offered to the cache")
			}
		})
	}
}

func TestZeroingTheWholeDevice(t *testing.T) {
	c, disk := open(t, newOwner()), newDisk(t)
	f := openDisk(t, add(t, c, disk).Path(), 0)
	for name, zero := range map[string]func(*os.File, int64, int64) error{"discard": discard, "write zeroes": writeZeroes} {
		p := []byte{1}
		must(t, errOf(disk.WriteAt(p, diskSize-1)))
		must(t, zero(f, 0, diskSize))
		must(t, errOf(disk.ReadAt(p, diskSize-1)))
		if p[0] != 0 {
			t.Errorf("%s missed the last byte", name)
		}
	}
}

func TestBackendErrorsReachTheCaller(t *testing.T) {
	c, disk := open(t, newOwner()), newDisk(t)
	path := add(t, c, disk).Path()
	direct, buffered, p := openDisk(t, path, unix.O_DIRECT), openDisk(t, path, 0), aligned(t, page)
	for cause, want := range map[error]unix.Errno{
		errors.New("unreachable"):            unix.EIO,
		io.EOF:                               unix.EIO,
		unix.EAGAIN:                          unix.EIO,
		unix.EOPNOTSUPP:                      unix.EIO,
		unix.EDQUOT:                          unix.ENOSPC,
		fmt.Errorf("quota: %w", unix.ENOSPC): unix.ENOSPC,
	} {
		disk.hook(func(int64) error { return cause })
		wantErrno(t, fmt.Sprint("read, ", cause), errOf(direct.ReadAt(p, 0)), want)
		wantErrno(t, fmt.Sprint("write, ", cause), errOf(direct.WriteAt(p, 0)), want)
		wantErrno(t, fmt.Sprint("discard, ", cause), discard(direct, 0, page), want)
		wantErrno(t, fmt.Sprint("flush, ", cause), direct.Sync(), want)
	}
	wantErrno(t, "buffered read", errOf(buffered.ReadAt(p, 0)), unix.EIO)

	disk.hook(func(off int64) error {
		if off == page {
			return unix.EIO
		}
		return nil
	})
	must(t, errOf(buffered.WriteAt(p, page)))
	wantErrno(t, "sync after a failed writeback", buffered.Sync(), unix.EIO)
	must(t, errOf(direct.ReadAt(p, 0)))
}

// partial moves all but missing bytes of a call, and returns err.
type partial struct {
	*disk
	missing int
	err     error
}

func (b partial) ReadAt(p []byte, _ int64) (int, error)  { return len(p) - b.missing, b.err }
func (b partial) WriteAt(p []byte, _ int64) (int, error) { return len(p) - b.missing, b.err }

func TestShortTransfersFail(t *testing.T) {
	c, p := open(t, newOwner()), aligned(t, page)
	short := openDisk(t, add(t, c, partial{newDisk(t), sector, nil}).Path(), unix.O_DIRECT)
	wantErrno(t, "short read", errOf(short.ReadAt(p, 0)), unix.EIO)
	wantErrno(t, "short write", errOf(short.WriteAt(p, 0)), unix.EIO)
	atEnd := openDisk(t, add(t, c, partial{newDisk(t), 0, io.EOF}).Path(), unix.O_DIRECT)
	must(t, errOf(atEnd.ReadAt(p, diskSize-page)))
	wantErrno(t, "write with io.EOF", errOf(atEnd.WriteAt(p, 0)), unix.EIO)
}

func TestAbort(t *testing.T) {
	c, disk := open(t, newOwner()), newDisk(t)
	d := add(t, c, disk)
	direct, buffered, p := openDisk(t, d.Path(), unix.O_DIRECT), openDisk(t, d.Path(), 0), aligned(t, page)
	stalled, release := disk.stall(t)
	write := background(func() error { return errOf(direct.WriteAt(p, 0)) })
	<-stalled
	must(t, errOf(buffered.WriteAt(make([]byte, page), 1<<20)))

	aborted := background(func() error { d.Abort(); return nil })
	wantErrno(t, "the stalled write", <-write, unix.EIO)
	wantErrno(t, "read during Abort", errOf(direct.ReadAt(p, page)), unix.EIO)
	select {
	case <-aborted:
		t.Fatal("Abort returned with a write in flight")
	default:
	}
	release()
	<-aborted

	calls := disk.calls.Load()
	wantErrno(t, "writeback", buffered.Sync(), unix.EIO)
	wantErrno(t, "read", errOf(direct.ReadAt(p, page)), unix.EIO)
	wantErrno(t, "write", errOf(direct.WriteAt(p, page)), unix.EIO)
	wantErrno(t, "discard", discard(direct, 0, page), unix.EIO)
	must(t, d.Close())
	if extra := disk.calls.Load() - calls; extra != 0 {
		t.Errorf("%d backend calls after Abort", extra)
	}
}

func BenchmarkDirectRead(b *testing.B) {
	c, disk := open(b, newOwner()), newDisk(b)
	for name, backend := range map[string]ublk.Backend{"worker": disk, "cached": &cachedDisk{disk: disk}} {
		b.Run(name, func(b *testing.B) {
			f, p := openDisk(b, add(b, c, backend).Path(), unix.O_DIRECT), aligned(b, page)
			for b.Loop() {
				must(b, errOf(f.ReadAt(p, 0)))
			}
		})
	}
}
