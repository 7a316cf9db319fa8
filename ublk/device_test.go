package ublk_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/internal/osthread"
	"agentenv/ublk"
)

func TestOpenRefusesOwnerZero(t *testing.T) {
	if _, err := ublk.Open(0); err == nil || !strings.Contains(err.Error(), "owner") {
		t.Errorf("got %v", err)
	}
}

// withEmptyDev runs f where /dev is an empty directory.
func withEmptyDev(t *testing.T, f func() error) error {
	t.Helper()
	var setup error
	err := osthread.Run(func() error {
		if setup = unix.Unshare(unix.CLONE_NEWNS); setup == nil {
			setup = unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
		}
		if setup == nil {
			setup = unix.Mount("tmpfs", "/dev", "tmpfs", 0, "")
		}
		if setup != nil {
			return setup
		}
		return f()
	})
	if errors.Is(setup, unix.EPERM) {
		t.Skipf("%s needs root", t.Name())
	}
	must(t, setup)
	return err
}

func TestOpenExplainsAMissingDriver(t *testing.T) {
	err := withEmptyDev(t, func() error {
		_, err := ublk.Open(newOwner())
		return err
	})
	if err == nil || !strings.Contains(err.Error(), "modprobe ublk_drv") {
		t.Errorf("got %v", err)
	}
}

func TestFailedAddLeavesNothing(t *testing.T) {
	c, disk := open(t, newOwner()), newDisk(t)
	err := withEmptyDev(t, func() error {
		_, err := c.Add(disk)
		return err
	})
	if err == nil || !strings.Contains(err.Error(), "the host's /dev") {
		t.Fatalf("got %v", err)
	}
	var id int
	must(t, errOf(fmt.Sscanf(err.Error(), "ublk: start /dev/ublkb%d", &id)))
	wantGone(t, fmt.Sprint("/dev/ublkb", id))
}

type sized struct {
	*disk
	size int64
}

func (s sized) Size() int64 { return s.size }

func TestAddRefusesBadSizes(t *testing.T) {
	c := open(t, newOwner())
	for _, size := range []int64{0, -sector, sector + 1} {
		if _, err := c.Add(sized{size: size}); err == nil || !strings.Contains(err.Error(), "multiple of 512") {
			t.Errorf("size %d: got %v", size, err)
		}
	}
}

func TestDeviceProperties(t *testing.T) {
	c, disk := open(t, newOwner()), newDisk(t)
	table := make([]byte, sector) // a DOS partition table with one entry
	table[446+4] = 0x83
	binary.LittleEndian.PutUint32(table[446+8:], 2048)
	binary.LittleEndian.PutUint32(table[446+12:], 2048)
	table[510], table[511] = 0x55, 0xaa
	must(t, errOf(disk.WriteAt(table, 0)))

	d := add(t, c, disk)
	f := openDisk(t, d.Path(), 0)
	if exists(t, d.Path()+"p1") {
		t.Error("the kernel scanned for partitions")
	}
	var stat unix.Stat_t
	must(t, unix.Fstat(int(f.Fd()), &stat))
	if stat.Mode&unix.S_IFMT != unix.S_IFBLK || stat.Rdev != d.Rdev() {
		t.Errorf("mode %o and number %x, want a block device with %x", stat.Mode, stat.Rdev, d.Rdev())
	}
	if size, err := f.Seek(0, io.SeekEnd); size != diskSize {
		t.Errorf("size %d, %v", size, err)
	}
	// The kernel keeps the limit as a share of its own, which drifts.
	strict, limit := sysfs(t, d.Path(), "bdi/strict_limit")[0], sysfs(t, d.Path(), "bdi/max_bytes")[0]
	if strict != 1 || limit < 24<<20 || limit > 40<<20 {
		t.Errorf("strict_limit %d, max_bytes %d", strict, limit)
	}
}

func TestManyDevices(t *testing.T) {
	const count = 60 // older kernels allow 64 by default
	c := open(t, newOwner())
	goroutines := runtime.NumGoroutine()
	devices, disks := make([]*ublk.Device, count), make([]*disk, count)
	mark := func(i int) []byte { return bytes.Repeat([]byte{byte(i + 1)}, page) }
	var group errgroup.Group
	for i := range count {
		disks[i] = newDisk(t)
		group.Go(func() (err error) {
			if devices[i], err = c.Add(disks[i]); err != nil {
				return err
			}
			return os.WriteFile(devices[i].Path(), mark(i), 0) // the last close writes back
		})
	}
	must(t, group.Wait())
	await(func() bool { return runtime.NumGoroutine() <= goroutines }) // idle devices have none

	for i := range count / 2 {
		group.Go(devices[i].Close)
	}
	must(t, group.Wait())
	must(t, c.Close()) // takes the other half
	for i, d := range devices {
		wantGone(t, d.Path())
		p := make([]byte, page)
		must(t, errOf(disks[i].ReadAt(p, 0)))
		if !bytes.Equal(p, mark(i)) {
			t.Errorf("disk %d holds the mark of %d", i, p[0]-1)
		}
		must(t, d.Close())
	}
	if _, err := c.Add(disks[0]); !errors.Is(err, ublk.ErrClosed) {
		t.Errorf("Add after Close: %v", err)
	}
	if err := c.Sweep(); !errors.Is(err, ublk.ErrClosed) {
		t.Errorf("Sweep after Close: %v", err)
	}
}

func TestCloseWhileInUse(t *testing.T) {
	c := open(t, newOwner())
	for range 5 {
		disk := newDisk(t)
		d := add(t, c, disk)
		direct, buffered := openDisk(t, d.Path(), unix.O_DIRECT), openDisk(t, d.Path(), 0)
		must(t, errOf(buffered.WriteAt(make([]byte, page), 1<<30)))
		var users errgroup.Group
		for i := range 8 {
			p, use := aligned(t, 16*page), direct.ReadAt
			if i%2 == 0 {
				use = direct.WriteAt
			}
			users.Go(func() (err error) {
				for err == nil {
					_, err = use(p, int64(i)<<20)
				}
				return err
			})
		}
		await(func() bool { return disk.calls.Load() > 50 })
		must(t, d.Close()) // the files stay open while the next devices come and go
		wantGone(t, d.Path())
		if users.Wait() == nil || buffered.Sync() == nil {
			t.Error("I/O succeeded on a closed device")
		}
	}
}

func BenchmarkAdd(b *testing.B) {
	c, disk := open(b, newOwner()), newDisk(b)
	for b.Loop() {
		d, err := c.Add(disk)
		must(b, err)
		b.StopTimer()
		must(b, d.Close())
		b.StartTimer()
	}
}
