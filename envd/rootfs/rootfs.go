// Package rootfs changes a guest's disk for images and builds: it lays layers
// over it, copies files in and out, and adds what an image lacks.
//
// Invariants:
//   - Every path resolves inside the disk, because the kernel does it: the work
//     runs on a thread whose root is the disk, without what is mounted over it.
//   - A tar is streamed. What is remembered of it is a bit for each inode.
//   - An error that is the input's fault has the code InvalidArgument, and a full
//     disk ResourceExhausted. After either, the disk is half changed.
//
// There are no locks: the host makes one call at a time.
package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"agentenv/envd/wire"
	"agentenv/internal/osthread"
)

// Disk is a mounted root filesystem.
type Disk struct {
	// Dir is where it is mounted.
	Dir string
	// DropCaches makes the kernel forget the files that it has written back. It
	// is called with the disk as root, so it must open nothing.
	DropCaches func() error
}

// enter calls do with the disk as root and no umask. do must start no goroutine
// that uses a path.
func (d Disk) enter(do func() error) error {
	return classify(osthread.Run(func() (err error) {
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		unix.Umask(0)
		outside, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
		if err != nil {
			return os.NewSyscallError("open /", err)
		}
		defer unix.Close(outside)
		tree, err := unix.OpenTree(unix.AT_FDCWD, d.Dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err != nil {
			return os.NewSyscallError("open_tree", err)
		}
		defer unix.Close(tree)
		// The thread ends some time after Run returns, and must not hold the disk until then.
		defer func() { err = errors.Join(err, setRoot(outside)) }()
		if err := setRoot(tree); err != nil {
			return err
		}
		return do()
	}))
}

func setRoot(dir int) error {
	if err := unix.Fchdir(dir); err != nil {
		return os.NewSyscallError("fchdir", err)
	}
	return os.NewSyscallError("chroot", unix.Chroot("."))
}

// inputError is a failure that the same input would cause on any disk.
type inputError struct{ error }

func invalid(format string, args ...any) error { return inputError{fmt.Errorf(format, args...)} }

// inputErrnos are what root gets only for asking the impossible.
var inputErrnos = []error{
	unix.ENOENT, unix.EEXIST, unix.ENOTDIR, unix.EISDIR, unix.EINVAL, unix.ENAMETOOLONG, unix.ELOOP,
	unix.EPERM, unix.EMLINK, unix.EFBIG, unix.E2BIG, unix.ERANGE, unix.EBUSY,
}

func classify(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.ENOSPC):
		return wire.Errorf(connect.CodeResourceExhausted, "the disk is full: %w", err)
	case errors.As(err, new(inputError)):
		return connect.NewError(connect.CodeInvalidArgument, err)
	}
	for _, errno := range inputErrnos {
		if errors.Is(err, errno) {
			return connect.NewError(connect.CodeInvalidArgument, err)
		}
	}
	return err
}

// failed names the call and the path in an error from package unix.
func failed(op, path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: path, Err: err}
}

func lstat(path string) (st unix.Stat_t, err error) {
	err = unix.Lstat(path, &st)
	return st, failed("lstat", path, err)
}

func isDir(st *unix.Stat_t) bool     { return st.Mode&unix.S_IFMT == unix.S_IFDIR }
func isSymlink(st *unix.Stat_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFLNK }

// exists is true of a dangling link too.
func exists(path string) bool {
	_, err := lstat(path)
	return err == nil
}

func leadsToDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
