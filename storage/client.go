package storage

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"agentenv/internal/undo"
	"agentenv/repo"
	"agentenv/repo/cache"
)

// Client is the daemon's handle on its storage process. It is safe for
// concurrent use. Calls have no deadline: a caller that gave up could not know
// whether the call had taken effect.
type Client struct {
	cfg       Config
	dirs      Dirs
	repo      *repo.Repo
	space     *space
	survivors []Survivor
	inherited *process // which has them

	process    atomic.Pointer[process]
	open       context.Context // ends with Close
	closing    context.CancelFunc
	supervised chan struct{} // closed once process changes no more

	sharing sharing
}

// running is the storage process, for whose successor it waits a while if that has died.
func (c *Client) running() *process {
	if p := c.process.Load(); p.alive.Err() != nil {
		select {
		case <-p.replaced:
		case <-time.After(reviveWait):
		}
	}
	return c.process.Load()
}

// call is for what may be repeated, which it is if the process dies meanwhile.
func (c *Client) call(method string, args, reply any) error {
	p := c.running()
	err := p.call(method, args, reply)
	if !errors.Is(err, ErrDied) {
		return err
	}
	select {
	case <-p.replaced:
		return c.process.Load().call(method, args, reply)
	case <-time.After(reviveWait):
		return err
	}
}

// Dirs says where the data is.
func (c *Client) Dirs() Dirs { return c.dirs }

// Repo is the repository that layers are committed to.
func (c *Client) Repo() *repo.Repo { return c.repo }

// Status says how disks are served.
func (c *Client) Status() Status { return c.process.Load().status }

// Alive reports whether a storage process is running now.
func (c *Client) Alive() bool { return c.process.Load().alive.Err() == nil }

// Reserve waits until staging has room for a capture of up to n bytes.
func (c *Client) Reserve(ctx context.Context, n int64) (release func(), err error) {
	return c.space.reserve(ctx, n)
}

// Commit makes a staged layer durable. It may be repeated.
func (c *Client) Commit(args CommitArgs) (done Committed, err error) {
	defer c.space.wake(0)
	err = c.call("Commit", args, &done)
	return done, err
}

// Import stores a sparse image file as a durable layer.
func (c *Client) Import(name, path string) (stored Stored, err error) {
	err = c.call("Import", ImportArgs{Layer: name, Path: path}, &stored)
	return stored, err
}

// ImportLayer is Import for an overlaybd layer file.
func (c *Client) ImportLayer(name, path string) (stored Stored, err error) {
	err = c.call("Import", ImportArgs{Layer: name, Path: path, Overlaybd: true}, &stored)
	return stored, err
}

// Drop frees all that the node has of a layer, staged or cached.
func (c *Client) Drop(name string) error {
	defer c.space.wake(0)
	return c.call("Drop", name, &Empty{})
}

// Staged names the layers that are staged.
func (c *Client) Staged() (names []string, err error) {
	err = c.call("Staged", Empty{}, &names)
	return names, err
}

// CacheStats describes the node's cache.
func (c *Client) CacheStats() (stats cache.Stats, err error) {
	err = c.call("CacheStats", Empty{}, &stats)
	return stats, err
}

// CachedBytes gives how much of each layer is in the cache, decoded, and leaves out those of
// which nothing is. It costs a hash and a lookup for each name.
func (c *Client) CachedBytes(layers []string) (cached map[string]int64, err error) {
	err = c.call("CachedBytes", layers, &cached)
	return cached, err
}

// Attachment is one VM's disk, tools drive, memory and directory.
type Attachment struct {
	Paths
	Dir string // the VM's own, on the staging tmpfs

	client   *Client
	process  *process // which the attachment ends with
	vm       string
	device   *os.File // nil unless the disk is a block device
	flushErr error
	undo     undo.Stack
}

func (c *Client) newAttachment(p *process, vm string) *Attachment {
	a := &Attachment{client: c, process: p, vm: vm, Dir: filepath.Join(c.dirs.vms(), vm)}
	a.undo.Push(func() error {
		defer c.space.wake(0)
		return os.RemoveAll(a.Dir)
	})
	a.undo.Push(func() error { return a.end("Detach") })
	return a
}

// NewAttachment makes what a VM can have before its layers are known: its
// directory and, with ublk, a device of size bytes.
func (c *Client) NewAttachment(vm string, size int64) (_ *Attachment, err error) {
	if err := os.Mkdir(filepath.Join(c.dirs.vms(), vm), 0o700); err != nil {
		return nil, err
	}
	a := c.newAttachment(c.running(), vm)
	defer a.undo.OnError(&err)
	if a.process.status.Frontend != FrontendUblk {
		return a, nil
	}
	var path string
	if err := a.process.call("AddDevice", DeviceArgs{vm, size}, &path); err != nil {
		return nil, err
	}
	return a, a.openDevice(path)
}

// openDevice comes early, since a descriptor hears only of the writeback errors that follow its opening.
func (a *Attachment) openDevice(path string) (err error) {
	if a.device, err = os.Open(path); err == nil {
		a.undo.Push(a.device.Close)
	}
	return err
}

// end makes a call that the process's death makes needless.
func (a *Attachment) end(method string) error {
	if err := a.process.call(method, a.vm, &Empty{}); !errors.Is(err, ErrDied) {
		return err
	}
	return nil
}

// WhenLost has do called if the storage process dies before stop is.
func (a *Attachment) WhenLost(do func()) (stop func() bool) {
	return context.AfterFunc(a.process.alive, do)
}

// Lost reports whether the storage process has died. It asks, since a VMM can be seen to die of that sooner.
func (a *Attachment) Lost() bool {
	return errors.Is(a.process.call("Status", Empty{}, &Status{}), ErrDied)
}

// Attach gives the VM its layers. After an error the attachment is good only for Close.
func (a *Attachment) Attach(args AttachArgs) error {
	args.VM = a.vm
	return a.process.call("Attach", args, &a.Paths)
}

// Fill caches the pages that a guest needs as it wakes, if its memory is a new file.
func (a *Attachment) Fill(memory Stack) error { return a.client.fill(a.Memory, memory) }

func (c *Client) fill(path string, memory Stack) error {
	if _, err := os.Stat(path); err != nil { // the kernel takes pages only for a file that it knows
		return err
	}
	return c.call("Fill", memory, &Empty{})
}

// Expect does ahead what it can for an Attach that is likely to come within a time.
func (c *Client) Expect(args AttachArgs, within time.Duration) error {
	var path string
	if err := c.call("Expect", ExpectArgs{args, within}, &path); err != nil || path == "" {
		return err
	}
	return c.fill(path, args.Memory)
}

// ExpectNone undoes every Expect.
func (c *Client) ExpectNone() error { return c.call("ExpectNone", Empty{}, &Empty{}) }

// ErrDiskFailed means that a disk lacks a write, so that no capture of its VM can be whole.
var ErrDiskFailed = errors.New("a write to its disk has failed, so it can no longer be captured")

// Prepare does ahead of a capture what needs no freeze: it writes back most of
// what the host has cached of the disk, and refuses a disk that has failed.
func (a *Attachment) Prepare() error {
	if err := a.flush(); err != nil {
		return err
	}
	var why string
	if err := a.process.call("Failure", a.vm, &why); err != nil || why == "" {
		return err
	}
	return fmt.Errorf("%w: %s", ErrDiskFailed, why)
}

// flush remembers its failure, since the kernel reports each only once.
func (a *Attachment) flush() error {
	if a.device != nil && a.flushErr == nil {
		if err := a.device.Sync(); err != nil {
			a.flushErr = fmt.Errorf("%w: %w", ErrDiskFailed, err)
		}
	}
	return a.flushErr
}

// Capture stages a frozen VM's memory diff and what it has written to its disk as layers. There
// is no disk layer if it wrote nothing. For the disk alone, the guest must have stopped writing to it.
func (a *Attachment) Capture(args CaptureArgs) (diskChanged bool, err error) {
	// The VMM has flushed, but Firecracker only logs a failure.
	if err := a.flush(); err != nil {
		return false, err
	}
	args.VM = a.vm
	if err = a.process.call("Capture", args, &diskChanged); errors.Is(err, ErrDied) { // perhaps after it had staged them
		for _, name := range []string{args.MemoryLayer, args.DiskLayer} {
			if name != "" {
				err = errors.Join(err, a.client.Drop(name))
			}
		}
	}
	return diskChanged, err
}

// Abort fails the disk's I/O from now on, so that the VMM can be killed without
// waiting for it.
func (a *Attachment) Abort() error { return a.end("Abort") }

// Close gives everything back. The VMM must have exited.
func (a *Attachment) Close() error { return a.undo.Run() }
