// Package files changes a directory so that a crash or a second process never
// sees half a change. A writer locks the directory, prepares in its scratch
// directory and renames the result into place.
package files

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/sleep"
)

const lockPoll = 50 * time.Millisecond

// Dir is a directory that this process alone may change, until Close.
type Dir struct {
	// Path is absolute.
	Path string
	// Scratch starts empty, is private to its owner and goes with Close.
	Scratch string

	lock *os.File
}

// Lock makes the directory if need be and takes its lock, saying so on progress
// if it has to wait. It removes what a writer that was killed left in Scratch.
func Lock(ctx context.Context, path string, progress io.Writer) (*Dir, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(path, 0o755); err != nil {
		return nil, err
	}
	lock, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	d := &Dir{Path: path, Scratch: filepath.Join(path, ".scratch"), lock: lock}
	if err := d.await(ctx, progress); err != nil {
		return nil, errors.Join(fmt.Errorf("lock %s: %w", path, err), lock.Close())
	}
	if err := errors.Join(os.RemoveAll(d.Scratch), os.Mkdir(d.Scratch, 0o700)); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return d, nil
}

func (d *Dir) await(ctx context.Context, progress io.Writer) error {
	for first := true; ; first = false {
		err := unix.Flock(int(d.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if !errors.Is(err, unix.EWOULDBLOCK) {
			return err
		}
		if first {
			fmt.Fprintf(progress, "Waiting for another process to finish with %s\n", d.Path)
		}
		if !sleep.For(ctx, lockPoll) {
			return ctx.Err()
		}
	}
}

// Close removes Scratch and releases the lock.
func (d *Dir) Close() error {
	return errors.Join(os.RemoveAll(d.Scratch), d.lock.Close())
}

// Publish makes a file or tree in Scratch durable and renames it to name. A
// file replaces its predecessor in one step; a tree removes it first.
func (d *Dir) Publish(from, name string) error {
	err := filepath.WalkDir(from, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return syncPath(path)
	})
	if err != nil {
		return err
	}
	to := filepath.Join(d.Path, name)
	if old, err := os.Lstat(to); err == nil && old.IsDir() {
		if err := os.RemoveAll(to); err != nil {
			return err
		}
	}
	if err := os.Rename(from, to); err != nil {
		return err
	}
	return d.lock.Sync()
}

// Write publishes a file that anyone may read, with what fill writes.
func (d *Dir) Write(name string, fill func(io.Writer) error) error {
	draft := filepath.Join(d.Scratch, name)
	if err := Create(draft, 0o644, fill); err != nil {
		return err
	}
	return d.Publish(draft, name)
}

// Create writes a file with exactly the given mode, whatever the umask.
func Create(path string, mode fs.FileMode, fill func(io.Writer) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, mode)
	if err != nil {
		return err
	}
	return errors.Join(fill(f), f.Chmod(mode), f.Close())
}

// From returns a fill function that copies r.
func From(r io.Reader) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := io.Copy(w, r)
		return err
	}
}

// Exists reports whether path leads to anything.
func Exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func syncPath(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}
