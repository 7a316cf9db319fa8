package storage

import (
	"context"
	"errors"
	"fmt"
	"net/rpc"
	"os"
	"path/filepath"
	"time"

	"agentenv/internal/undo"
	"agentenv/repo"
	"agentenv/repo/cache"
)

// Client is the daemon's handle on its storage process. It is safe for
// concurrent use. Calls have no deadline: a caller that gave up could not know
// whether the call had taken effect.
type Client struct {
	dirs    Dirs
	repo    *repo.Repo
	rpc     *rpc.Client
	status  Status
	space   *space
	process *os.Process
	exited  chan struct{}
	exitErr error // set before exited is closed
}

func (c *Client) call(method string, args, reply any) error {
	if err := c.rpc.Call("Storage."+method, args, reply); err != nil {
		return fmt.Errorf("storage: %w", err)
	}
	return nil
}

// Dirs says where the data is.
func (c *Client) Dirs() Dirs { return c.dirs }

// Repo is the repository that layers are committed to.
func (c *Client) Repo() *repo.Repo { return c.repo }

// Status says how disks are served.
func (c *Client) Status() Status { return c.status }

// Exited is closed when the storage process has ended.
func (c *Client) Exited() <-chan struct{} { return c.exited }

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

// Attachment is one VM's disk, tools drive, memory and directory.
type Attachment struct {
	Paths
	Dir string // the VM's own, on the staging tmpfs

	client   *Client
	vm       string
	device   *os.File // nil unless the disk is a block device
	flushErr error
	undo     undo.Stack
}

// NewAttachment makes what a VM can have before its layers are known: its
// directory and, with ublk, a device of size bytes.
func (c *Client) NewAttachment(vm string, size int64) (_ *Attachment, err error) {
	a := &Attachment{client: c, vm: vm, Dir: filepath.Join(c.dirs.vms(), vm)}
	defer a.undo.OnError(&err)
	if err := os.Mkdir(a.Dir, 0o700); err != nil {
		return nil, err
	}
	a.undo.Push(func() error {
		defer c.space.wake(0)
		return os.RemoveAll(a.Dir)
	})
	a.undo.Push(func() error { return c.call("Detach", vm, &Empty{}) })
	if c.status.Frontend != FrontendUblk {
		return a, nil
	}
	var path string
	if err := c.call("AddDevice", DeviceArgs{vm, size}, &path); err != nil {
		return nil, err
	}
	// A descriptor hears only of the writeback errors that follow its opening.
	if a.device, err = os.Open(path); err != nil {
		return nil, err
	}
	a.undo.Push(a.device.Close)
	return a, nil
}

// Attach gives the VM its layers. After an error the attachment is good only for Close.
func (a *Attachment) Attach(args AttachArgs) error {
	args.VM = a.vm
	return a.client.call("Attach", args, &a.Paths)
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
	if err := a.client.call("Failure", a.vm, &why); err != nil || why == "" {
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

// Capture stages a frozen VM's memory diff and what it has written to its disk
// as layers. There is no disk layer if it wrote nothing.
func (a *Attachment) Capture(diff, memoryLayer, diskLayer string) (diskChanged bool, err error) {
	// The VMM has flushed, but Firecracker only logs a failure.
	if err := a.flush(); err != nil {
		return false, err
	}
	args := CaptureArgs{VM: a.vm, Diff: diff, MemoryLayer: memoryLayer, DiskLayer: diskLayer}
	err = a.client.call("Capture", args, &diskChanged)
	return diskChanged, err
}

// Cut is Capture for the disk alone, to which the guest must have stopped writing.
func (a *Attachment) Cut(diskLayer string) (diskChanged bool, err error) {
	return a.Capture("", "", diskLayer)
}

// Abort fails the disk's I/O from now on, so that the VMM can be killed without
// waiting for it.
func (a *Attachment) Abort() error { return a.client.call("Abort", a.vm, &Empty{}) }

// Close gives everything back. The VMM must have exited.
func (a *Attachment) Close() error { return a.undo.Run() }
