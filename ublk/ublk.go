// Package ublk serves block devices from this process, through the kernel's ublk
// driver (Linux 6.8 or later).
//
// A few threads, each with one io_uring, fetch and answer the requests of all
// devices. A request has a goroutine and a pooled buffer only while it lasts, so
// an idle device has no thread, goroutine, timer or buffer. Under load the threads
// wait without Go's scheduler, so a Control raises GOMAXPROCS by two for each.
//
// Invariants:
//   - A slow backend call holds up only its own request, while the device has
//     tags left for others. The exception is a small write, which holds up the
//     device's other small writes.
//   - A request succeeds only if the backend did all of it. A failure is ENOSPC if
//     the backend was out of space or quota, and otherwise EIO.
//   - A request has no deadline: the kernel's timer only starts again.
//   - Once Abort returns, the backend is changed no more. Reads that were under way
//     end in their own time, and touch nothing of the device.
//   - The kernel does not scan a device for partitions.
//   - If the process dies, its devices fail all I/O until Sweep deletes them.
//
// Lock order: Control.life, Control.naming, Control.table, Device.using. The threads
// take none.
package ublk

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/undo"
	"agentenv/ublk/internal/driver"
	"agentenv/ublk/internal/uring"
)

// Backend holds a device's contents. It is called from many goroutines at once,
// always for whole 512-byte sectors within Size, and must not keep the buffers.
type Backend interface {
	// Size is read once, by Add.
	Size() int64
	io.ReaderAt
	io.WriterAt
	// Zero makes a range read as zeros. It serves both discard and write-zeroes.
	Zero(off, n int64) error
	// Err is the answer to a flush. Nothing is synced to the host's disk.
	Err() error
}

// CachedReader is a Backend that can answer some reads without waiting. Reads
// are offered to it first, which saves two switches between threads and often a copy.
type CachedReader interface {
	// PassCached calls give with the len(buf) bytes at off, in at most MaxPieces pieces, or
	// returns false, even after that, to have ReadAt called. buf is for its own use.
	// It runs on a thread that other devices share, so it must never wait for a
	// disk, the network, or a lock that is held across either.
	PassCached(buf []byte, off int64, give func(pieces [][]byte) error) bool
}

// MaxPieces is the kernel's limit.
const MaxPieces = 1024

// ErrClosed is returned by a Control that has been closed.
var ErrClosed = errors.New("ublk: closed")

const (
	maxThreads = 8
	// Removing a device is mostly waiting for the kernel, so many go at once.
	maxRemovals = 128
)

// Control is one server's handle on the driver. It is safe for concurrent use.
type Control struct {
	owner  uint64
	driver *driver.Control
	loops  []*uring.Loop
	turn   atomic.Uint32 // deals queues out to loops

	life struct {
		sync.RWMutex // shared by Add and Sweep
		closed       bool
		release      undo.Stack
	}
	// naming is shared from when the kernel makes a device until it is in table,
	// so that Sweep cannot take it for an orphan.
	naming sync.RWMutex
	table  struct {
		sync.Mutex
		devices map[uint32]*Device
	}
}

// Open connects to the driver. owner tags this server's devices: it should be the
// same after a restart and differ from any other program's, as a hash of the
// server's state directory would.
func Open(owner uint64) (_ *Control, err error) {
	if owner == 0 {
		return nil, errors.New("ublk: the owner must not be 0, which is the tag of untagged devices")
	}
	c := &Control{owner: owner}
	c.table.devices = make(map[uint32]*Device)
	defer c.life.release.OnError(&err)
	threads := min(runtime.GOMAXPROCS(0), maxThreads) // before any loop has raised it
	if c.driver, err = driver.Open(); err != nil {
		return nil, fmt.Errorf("ublk: %w", err)
	}
	c.life.release.Push(c.driver.Close)
	for range threads {
		if err := c.startLoop(); err != nil {
			return nil, fmt.Errorf("ublk: %w", err)
		}
	}
	return c, nil
}

func (c *Control) startLoop() error {
	loop, err := uring.Start()
	if err != nil {
		return err
	}
	c.life.release.Push(loop.Close)
	c.loops = append(c.loops, loop)
	loop.Run(func() { err = driver.SuppressPartitionScans() })
	return err
}

func (c *Control) nextLoop() *uring.Loop {
	return c.loops[c.turn.Add(1)%uint32(len(c.loops))]
}

// Close closes the devices that remain, and then the driver.
func (c *Control) Close() error {
	c.life.Lock()
	defer c.life.Unlock()
	c.life.closed = true
	c.table.Lock()
	devices := slices.Collect(maps.Values(c.table.devices))
	c.table.Unlock()
	return errors.Join(removeAll(devices, (*Device).Close), c.life.release.Run())
}

// removeAll calls remove for many items at once, and joins the failures.
func removeAll[T any](items []T, remove func(T) error) error {
	errs := make([]error, len(items))
	var group errgroup.Group
	group.SetLimit(maxRemovals)
	for i, item := range items {
		group.Go(func() error {
			errs[i] = remove(item)
			return nil
		})
	}
	return errors.Join(group.Wait(), errors.Join(errs...))
}

func (c *Control) remember(d *Device) {
	c.table.Lock()
	defer c.table.Unlock()
	c.table.devices[d.id] = d
}

func (c *Control) forget(d *Device) {
	c.table.Lock()
	defer c.table.Unlock()
	if c.table.devices[d.id] == d { // a new device may have the number already
		delete(c.table.devices, d.id)
	}
}

func (c *Control) serves(id uint32) bool {
	c.table.Lock()
	defer c.table.Unlock()
	return c.table.devices[id] != nil
}
