// Package pagecache exports layers as the files of one FUSE mount, and decides
// what the host's page cache holds of them. A shared file is immutable and
// cached, so its clean pages exist once however many VMs map it. A disk is
// writable and not cached at all.
//
// Invariants:
//   - A name has one inode from Share or Disk until Remove, and no inode number is used twice.
//   - A read returns all the bytes asked for or EIO, never zeros in their place.
//   - Once Remove or Close returns, the layer or volume is not touched again.
//   - Only the mount's owner can look into the directory. Others get to a file
//     through a bind mount of it, which is all the permission they need.
//
// The kernel lets whoever has a shared file open for writing change its cached
// pages: it asks the server afterwards, or with MAP_SHARED much later. Refused
// writes are undone, but only a read-only bind mount keeps a hostile process out.
//
// The serving process must never map or read the files. A page fault there can
// wait for a goroutine that is in turn waiting for the faulting thread.
//
// Lock order: FS.naming, then table.mu. Requests take only table.mu, which is never
// held across I/O or a call to the kernel, so the kernel can always be answered.
package pagecache

import (
	"errors"
	"fmt"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"agentenv/layer"
)

// FS is a mounted export. It is safe for concurrent use.
type FS struct {
	dir     string
	server  *fuse.Server
	files   *table
	running sync.WaitGroup // the server's loop and what its requests start
	close   func() error

	// naming keeps a name from being used again until the kernel has forgotten it.
	naming sync.Mutex
}

// Share exports src as an immutable file, for VMs to map privately. The file can
// be opened for writing, as QEMU insists on doing, but writes and truncation
// fail, and punching whole pages out of it succeeds and changes nothing.
//
// The error wraps fs.ErrExist if the name is taken.
func (fs *FS) Share(name string, src layer.Layer) error {
	return fs.add(&file{name: name, size: src.Size(), source: src, shared: src})
}

// Disk exports v as a file that is read and written without caching. A write
// over the quota fails with ENOSPC. Syncing or closing the file reports v.Err,
// and makes nothing durable.
//
// The error wraps fs.ErrExist if the name is taken.
func (fs *FS) Disk(name string, v *layer.Volume) error {
	return fs.add(&file{name: name, size: v.Size(), source: v, volume: v})
}

func (fs *FS) add(f *file) error {
	fs.naming.Lock()
	defer fs.naming.Unlock()
	if err := fs.files.add(f); err != nil {
		return fmt.Errorf("export %q: %w", f.name, err)
	}
	return nil
}

// Remove takes the name away at once, waits for the file's I/O in flight and
// frees its cached pages. Whoever still has it open gets EIO, or SIGBUS from a
// page they have no private copy of.
//
// The error wraps fs.ErrNotExist if there is no such name.
func (fs *FS) Remove(name string) error {
	f, err := fs.unlink(name)
	if f != nil {
		f.busy.Wait()
		err = errors.Join(err, fs.dropPages(f.inode, 0, 0))
	}
	if err != nil {
		return fmt.Errorf("remove export %q: %w", name, err)
	}
	return nil
}

func (fs *FS) unlink(name string) (*file, error) {
	fs.naming.Lock()
	defer fs.naming.Unlock()
	f, err := fs.files.remove(name)
	if err != nil {
		return nil, err
	}
	return f, notified(fs.server.EntryNotify(fuse.FUSE_ROOT_ID, name))
}

// dropPages frees n bytes of an inode's cache, or with n of zero all from off on.
// It waits for reads of those pages, so a request must not call it.
func (fs *FS) dropPages(inode uint64, off, n int64) error {
	return notified(fs.server.InodeNotify(inode, off, n))
}

// notified interprets the kernel's answer to a notice that it should forget
// something. It may never have heard of it, or the mount may be gone.
func notified(status fuse.Status) error {
	switch status {
	case fuse.OK, fuse.ENOENT, fuse.ENODEV, fuse.EBADF:
		return nil
	}
	return fmt.Errorf("invalidate the kernel's cache: %w", syscall.Errno(status))
}
