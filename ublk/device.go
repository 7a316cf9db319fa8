package ublk

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"agentenv/ublk/internal/driver"
)

const (
	// With one queue the kernel would attach an I/O scheduler, which costs time
	// at the start and on every request.
	queueCount  = 2
	queueDepth  = 32
	maxTransfer = 1 << 20

	// maxDirty bounds what a flush has to write back.
	maxDirty = 32 << 20
)

// Device is a block device. It is safe for concurrent use.
type Device struct {
	// These do not change once Add has returned.
	control *Control
	backend Backend
	cached  CachedReader // or nil
	id      uint32
	rdev    uint64
	channel *driver.Channel
	queues  []*queue

	aborted atomic.Bool
	// using is shared by workers, except while they wait for the backend to read.
	// One that gets it after an abort must leave its slot's data alone.
	using   sync.RWMutex
	fetches sync.WaitGroup // slots that the kernel may still use

	abort func()
	close func() error
}

// Add makes a block device that b serves. On error it undoes what it did.
func (c *Control) Add(b Backend) (*Device, error) {
	size := b.Size()
	if size <= 0 || size%driver.SectorSize != 0 {
		return nil, fmt.Errorf("ublk: size %d is not a positive multiple of %d", size, driver.SectorSize)
	}
	c.life.RLock()
	defer c.life.RUnlock()
	if c.life.closed {
		return nil, ErrClosed
	}
	d := &Device{control: c, backend: b}
	d.cached, _ = b.(CachedReader)
	d.abort, d.close = sync.OnceFunc(d.failRequests), sync.OnceValue(d.remove)
	shape, err := d.create()
	if err != nil {
		return nil, fmt.Errorf("ublk: add a device: %w", err)
	}
	if err := d.start(shape, size); err != nil {
		return nil, errors.Join(fmt.Errorf("ublk: start %s: %w", d.Path(), err), d.Close())
	}
	d.limitDirtyPages()
	return d, nil
}

func (d *Device) create() (shape driver.Shape, err error) {
	c := d.control
	c.naming.RLock()
	defer c.naming.RUnlock()
	d.id, shape, err = c.driver.Add(c.owner, driver.Shape{Queues: queueCount, Depth: queueDepth, MaxTransfer: maxTransfer})
	if err == nil {
		c.remember(d)
	}
	return shape, err
}

func (d *Device) start(shape driver.Shape, size int64) (err error) {
	if d.channel, err = driver.OpenChannel(d.id); err != nil {
		return err
	}
	for i := range shape.Queues {
		slots, err := d.channel.Slots(i, shape.Depth)
		if err != nil {
			return err
		}
		d.queues = append(d.queues, newQueue(d, d.control.nextLoop(), slots))
	}
	for _, q := range d.queues {
		if err := q.start(); err != nil {
			return err
		}
	}
	if err := d.control.driver.Start(d.id, shape, size); err != nil {
		return err
	}
	var stat unix.Stat_t
	err = unix.Stat(d.Path(), &stat)
	d.rdev = stat.Rdev
	return err
}

// limitDirtyPages is best effort: a container's /sys may be read-only.
func (d *Device) limitDirtyPages() {
	dir := fmt.Sprintf("/sys/class/bdi/%d:%d/", unix.Major(d.rdev), unix.Minor(d.rdev))
	if os.WriteFile(dir+"max_bytes", []byte(strconv.Itoa(maxDirty)), 0) == nil {
		_ = os.WriteFile(dir+"strict_limit", []byte("1"), 0)
	}
}

// Path returns the block device's name in /dev. After Close, the name and the
// number soon belong to another device.
func (d *Device) Path() string { return driver.DiskPath(d.id) }

// Rdev returns the block device's number, as mknod takes it.
func (d *Device) Rdev() uint64 { return d.rdev }

// Abort fails every pending and future request with EIO, and then waits for the
// backend calls that are in flight, except reads, which a remote store may stall.
// A process with dirty pages on the device can then be killed without their being
// written back.
func (d *Device) Abort() { d.abort() }

func (d *Device) failRequests() {
	d.aborted.Store(true)
	for _, q := range d.queues {
		q.loop.Run(q.failPending)
	}
	d.using.Lock()
	defer d.using.Unlock()
}

// Close aborts the device, which discards its dirty pages, and deletes it. It
// does not wait for those who still have it open: their I/O fails.
func (d *Device) Close() error { return d.close() }

func (d *Device) remove() error {
	d.Abort()
	c := d.control
	defer c.forget(d)
	// ENODEV means that someone else has deleted it, which also ends the fetches.
	stopErr := c.driver.Stop(d.id)
	if stopErr != nil && !errors.Is(stopErr, unix.ENODEV) {
		return fmt.Errorf("ublk: stop %s: %w", d.Path(), stopErr)
	}
	d.fetches.Wait()
	// The open channel keeps the number from being reused, so it is closed last.
	err := c.driver.Delete(d.id)
	if errors.Is(err, unix.ENODEV) {
		err = nil
	}
	if d.channel != nil {
		err = errors.Join(err, d.channel.Close())
	}
	if err != nil {
		return fmt.Errorf("ublk: delete %s: %w", d.Path(), err)
	}
	return nil
}
