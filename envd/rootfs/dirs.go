package rootfs

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// Owner is whom a file belongs to.
type Owner struct{ UID, GID int }

// MakeDir makes the absolute directory dir. The parts that were missing belong to owner.
func (d Disk) MakeDir(dir string, owner Owner) error {
	return d.enter(func() error {
		_, err := makeDirs(dir, owner)
		return err
	})
}

// makeDirs makes dir and returns its path without links. Unlike os.MkdirAll, it
// makes what a dangling link points at.
func makeDirs(dir string, owner Owner) (string, error) {
	return resolve(dir, func(path string) (unix.Stat_t, error) {
		st, err := lstat(path)
		if errors.Is(err, fs.ErrNotExist) {
			return makeDir(path, 0o755, owner)
		}
		return st, err
	})
}

func makeDir(path string, mode uint32, owner Owner) (unix.Stat_t, error) {
	if err := unix.Mkdir(path, mode); err != nil {
		return unix.Stat_t{}, failed("mkdir", path, err)
	}
	// A setgid parent has passed on its group and that bit.
	if err := cmp.Or(os.Lchown(path, owner.UID, owner.GID), failed("chmod", path, unix.Chmod(path, mode))); err != nil {
		return unix.Stat_t{}, err
	}
	return lstat(path)
}

// maxLinks is how many links the kernel follows in one path.
const maxLinks = 40

// resolve returns the path of the directory dir without links. step is lstat
// for each part of the way, and may make that part first.
func resolve(dir string, step func(path string) (unix.Stat_t, error)) (string, error) {
	at, rest := "/", dir
	for links := 0; rest != ""; {
		var part string
		part, rest, _ = strings.Cut(rest, "/")
		next := path.Join(at, part)
		if len(next) <= len(at) { // the part is empty, . or ..
			at = next
			continue
		}
		switch st, err := step(next); {
		case err != nil:
			return "", err
		case isDir(&st):
			at = next
			continue
		case !isSymlink(&st):
			return "", failed("enter", next, unix.ENOTDIR)
		}
		if links++; links > maxLinks {
			return "", failed("enter", dir, unix.ELOOP)
		}
		target, err := os.Readlink(next)
		if err != nil {
			return "", err
		}
		if rest = target + "/" + rest; path.IsAbs(target) {
			at = "/"
		}
	}
	return at, nil
}

// keepTime calls change, and then gives dir the time that it had before.
func keepTime(dir string, change func() error) error {
	st, err := lstat(dir)
	if err != nil {
		return err
	}
	return cmp.Or(change(), setTime(dir, st.Mtim))
}

func setTime(path string, mtime unix.Timespec) error {
	return failed("set the time of", path, unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{mtime, mtime}, unix.AT_SYMLINK_NOFOLLOW))
}

// inodeSet is a sparse bitmap. ext4 numbers neighbours in a row, so it stays small.
type inodeSet map[uint64]uint64

func (s inodeSet) add(st *unix.Stat_t)      { s[st.Ino/64] |= 1 << (st.Ino % 64) }
func (s inodeSet) has(st *unix.Stat_t) bool { return s[st.Ino/64]&(1<<(st.Ino%64)) != 0 }
