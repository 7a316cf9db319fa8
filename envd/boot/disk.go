package boot

import (
	"cmp"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// quietOptions stop ext4 from zeroing inode tables and reading every block
// bitmap in the background, which each restored guest would repeat.
const quietOptions = "noinit_itable,no_prefetch_block_bitmaps"

// mountDisk mounts the writable disk on newRoot, as it is now.
func (m *Machine) mountDisk(options string) error {
	if err := flushDevice(m.rootDisk, false); err != nil {
		return err
	}
	return mount(m.rootDisk, newRoot, "ext4", unix.MS_NOATIME, options)
}

// flushDevice forgets the blocks that the kernel has cached, such as the zeros
// that it read from the blank disk. If they were written, it flushes the device too.
func flushDevice(disk string, written bool) error {
	f, err := os.Open(disk)
	if err != nil {
		return err
	}
	defer f.Close()
	if written {
		err = f.Sync()
	}
	return cmp.Or(err, os.NewSyscallError("BLKFLSBUF", unix.IoctlSetInt(int(f.Fd()), unix.BLKFLSBUF, 0)))
}

// WithDisk mounts the writable disk while use runs, and leaves it clean and flushed.
func (m *Machine) WithDisk(use func(dir string) error) error {
	m.root.Lock()
	defer m.root.Unlock()
	if m.root.entered {
		return errors.New("the disk is already the guest's root")
	}
	// The host throws away a disk that was not finished, so a journal would only
	// put a second copy of all metadata in the layer.
	if err := m.mountDisk(quietOptions + ",noload"); err != nil {
		return err
	}
	// Unmounting does not report a failed write.
	return cmp.Or(use(newRoot), syncFilesystem(newRoot),
		os.NewSyscallError("umount", unix.Unmount(newRoot, 0)), flushDevice(m.rootDisk, true))
}

// Sync writes back the root filesystem. Unlike sync(2) it reports a failed
// write, and a user's hung FUSE mount cannot stall it.
func (*Machine) Sync() error { return syncFilesystem("/") }

func syncFilesystem(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer f.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(f.Fd())))
}

// FIFREEZE and FITHAW, from linux/fs.h.
const (
	ioctlFreeze = 0xc0045877
	ioctlThaw   = 0xc0045878
)

// Freeze leaves the root filesystem clean on its disk, and stops writes until thaw.
func (*Machine) Freeze() (thaw func() error, err error) { return freeze("/") }

func freeze(dir string) (thaw func() error, err error) {
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.IoctlSetInt(int(f.Fd()), ioctlFreeze, 0); err != nil {
		f.Close()
		return nil, os.NewSyscallError("freeze the disk", err)
	}
	return func() error {
		defer f.Close()
		return os.NewSyscallError("thaw the disk", unix.IoctlSetInt(int(f.Fd()), ioctlThaw, 0))
	}, nil
}

// DropCaches frees the pages, inodes and names that are cached and clean. It opens nothing.
func (m *Machine) DropCaches() error {
	_, err := unix.Pwrite(m.dropCaches, []byte("3"), 0)
	return os.NewSyscallError("drop the caches", err)
}
