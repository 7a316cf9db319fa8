package repo

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"agentenv/internal/buffer"
)

const (
	block     = 4096    // what direct I/O is aligned to
	readPiece = 8 << 20 // each counts as progress
)

func (p *posix) readAt(ctx context.Context, k key, dst []byte, off int64) error {
	skip := int(off % block)
	need := skip + len(dst)
	size := (need + block - 1) / block * block
	// The kernel gets a buffer of ours, which it may still fill after the call has been given up.
	buf := buffer.Get(int64(size))
	read := func(w *watch, dir int, path string) (struct{}, error) {
		// The node's cache holds layers decoded, so their pages would only take its room.
		err := pread(w, dir, path, (*buf)[:size], off-int64(skip), need, k.kind == Layers)
		if errors.Is(err, unix.EINVAL) { // the filesystem has no direct I/O
			err = pread(w, dir, path, (*buf)[:size], off-int64(skip), need, false)
		}
		return struct{}{}, err
	}
	_, err := watched(ctx, p, func(w *watch) (struct{}, error) { return read(w, unix.AT_FDCWD, p.dir+"/"+k.String()) })
	if errors.Is(err, fs.ErrNotExist) { // the object, or the whole repository
		_, err = in(ctx, p, k.kind, os.O_RDONLY, func(v visit) (none struct{}, err error) {
			dir, err := v.dir.Open(".")
			if err != nil {
				return none, err
			}
			defer dir.Close()
			_, err = read(v.watch, int(dir.Fd()), k.name)
			return none, missing(err)
		})
	}
	if err != nil {
		return err
	}
	copy(dst, (*buf)[skip:])
	buffer.Put(buf)
	return nil
}

// pread reads at least need bytes into buf, and leaves none of them in the page cache.
func pread(w *watch, dir int, path string, buf []byte, off int64, need int, direct bool) error {
	flags := unix.O_RDONLY | unix.O_CLOEXEC
	if direct {
		flags |= unix.O_DIRECT
	}
	fd, err := unix.Openat(dir, path, flags, 0)
	for errors.Is(err, unix.EINTR) {
		fd, err = unix.Openat(dir, path, flags, 0)
	}
	if err != nil {
		return &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	if !direct {
		// Both are only advice. The first stops readahead.
		_ = unix.Fadvise(fd, 0, 0, unix.FADV_RANDOM)
		defer func() { _ = unix.Fadvise(fd, off, int64(len(buf)), unix.FADV_DONTNEED) }()
	}
	for got := 0; got < need; {
		n, err := unix.Pread(fd, buf[got:min(len(buf), got+readPiece)], off+int64(got))
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return &fs.PathError{Op: "read", Path: path, Err: err}
		case n == 0:
			return errShort
		}
		got += n
		if err := w.progress(); err != nil {
			return err
		}
	}
	return nil
}
