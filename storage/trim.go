package storage

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// TrimDisk frees what the host has cached of a VM's own disk, since the guest caches what it
// uses. Dirty pages are only sent on their way, for a later call to free. It may be called at any time.
func (a *Attachment) TrimDisk() error {
	err := uncache(filepath.Join(a.client.dirs.heads(), a.vm))
	if a.device == nil {
		return err
	}
	// Advice takes no writeback error away from the next flush.
	if conn, closed := a.device.SyscallConn(); closed == nil {
		_ = conn.Control(func(fd uintptr) { // fails only once the device has been closed
			err = errors.Join(err, unix.Fadvise(int(fd), 0, 0, unix.FADV_DONTNEED))
		})
	}
	return err
}

// TrimArgs names a VM whose memory file's guests are all idle.
type TrimArgs struct {
	VM string
	// Worked says that they have done more than start.
	Worked bool
}

// TrimMemory frees the cached pages of a VM's memory file that its guests, which
// should all be idle, do not need. It may be called at any time.
func (a *Attachment) TrimMemory(worked bool) error {
	var unmappedToo bool
	if err := a.process.call("TrimMemory", TrimArgs{a.vm, worked}, &unmappedToo); err != nil || !unmappedToo {
		return err
	}
	return uncache(a.Memory) // which the process that serves the file must not open
}

// uncache frees those of a file's pages that are clean and that no process has mapped.
func uncache(path string) error {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		err = errors.Join(unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED), unix.Close(fd))
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("free the cached pages of %s: %w", path, err)
	}
	return nil
}

// TrimMemory empties the cache of a file that has one guest and will have no other. Of a
// file that is kept for further starts it leaves what those read, zeros apart.
func (s *service) TrimMemory(args TrimArgs, unmappedToo *bool) error {
	a, err := s.find(args.VM)
	if err != nil {
		return err
	}
	s.views.mu.Lock()
	guests, kept := a.memory.refs, a.memory.keep
	s.views.mu.Unlock()
	switch name := filepath.Base(a.paths.Memory); {
	case !kept && guests == 1:
		return s.fs.DropAll(name)
	case !kept:
		*unmappedToo = true
	case args.Worked:
		return s.fs.DropZeros(name)
	}
	return nil
}
