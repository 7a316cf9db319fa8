package repo

import (
	"bufio"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/fsutil"
)

const (
	writePiece = 1 << 20
	// syncEvery keeps each sync well within the timeout, and a large object out of the page cache.
	syncEvery = 32 << 20
)

// draft is an unfinished write: a file among tmp.
type draft struct {
	p    *posix
	ctx  context.Context
	name string
	keep bool // its pages may stay cached

	mu   sync.Mutex // held by each step, since one that was given up may still be running
	f    *os.File
	size int64
	buf  []byte
}

func (d *draft) path() string { return filepath.Join(d.p.dir, string(tmp), d.name) }

func (d *draft) step(op func() error) error {
	_, err := watched(d.ctx, d.p, func(w *watch) (none struct{}, err error) {
		d.mu.Lock()
		defer d.mu.Unlock()
		if err = w.wanted(); err == nil && d.f == nil {
			d.f, err = os.OpenFile(d.path(), os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o600)
		}
		if err == nil {
			err = op()
		}
		if errors.Is(err, unix.ESTALE) { // what was written may be lost, so trying again is no cure
			err = errors.New(err.Error())
		}
		return none, err
	})
	return err
}

// Write is not called again once it has failed.
func (d *draft) Write(p []byte) (int, error) {
	for piece := range slices.Chunk(p, writePiece) {
		d.buf = append(d.buf[:0], piece...)
		err := d.step(func() error {
			if _, err := d.f.Write(d.buf); err != nil {
				return err
			}
			from := d.size
			if d.size += int64(len(d.buf)); d.size/syncEvery > from/syncEvery {
				return d.sync()
			}
			// This only starts the writing early. The next sync reports a failure.
			_ = unix.SyncFileRange(int(d.f.Fd()), from, d.size-from, unix.SYNC_FILE_RANGE_WRITE)
			return nil
		})
		if err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

func (d *draft) sync() error {
	err := d.f.Sync()
	if !d.keep {
		_ = unix.Fadvise(int(d.f.Fd()), 0, 0, unix.FADV_DONTNEED) // only advice
	}
	return err
}

// discard does not wait long for a filesystem that has just failed to answer.
func (d *draft) discard() {
	done := make(chan struct{})
	go func() {
		defer close(done)
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.f != nil {
			d.f.Close()
			_ = os.Remove(d.path()) // or else DiscardPartial will
		}
	}()
	select {
	case <-done:
	case <-time.After(d.p.timeout / 10):
	}
}

// write makes a draft of what fill writes and commits it.
func (p *posix) write(ctx context.Context, k key, old *Version, fill func(io.Writer) error) (info Info, err error) {
	d := &draft{p: p, ctx: ctx, name: p.owner + unique(), keep: k.kind != Layers}
	defer func() {
		if err != nil {
			d.discard()
		}
	}()
	w := bufio.NewWriterSize(d, writePiece/4)
	if info, err = measured(w, fill); err != nil {
		return Info{}, err
	}
	if err := w.Flush(); err != nil {
		return Info{}, err
	}
	if err := d.step(func() error { return errors.Join(d.sync(), d.f.Close()) }); err != nil {
		return Info{}, err
	}
	return info, p.change(ctx, k, old, true, func(v visit) error {
		if _, err := v.dir.Lstat(k.name); !errors.Is(err, fs.ErrNotExist) {
			unlock, err := lock(v.watch, v.id, string(k.kind), unix.F_WRLCK) // see names
			if err != nil {
				return err
			}
			defer unlock()
		}
		if err := v.wanted(); err != nil {
			return err
		}
		return v.root.Rename(key{tmp, d.name}.String(), k.String())
	})
}

// change runs op with the object locked, provided that it is the version old, if that is given.
func (p *posix) change(ctx context.Context, k key, old *Version, durable bool, op func(visit) error) error {
	changed := false // a stale handle while syncing must not repeat op
	locked := func(v visit) error {
		unlock, err := lock(v.watch, v.id, k.String(), unix.F_WRLCK)
		if err != nil {
			return err
		}
		defer unlock()
		// NFS must look at the directory again, now that no other node can change the object.
		if v.dir, err = v.root.OpenRoot(string(k.kind)); err != nil {
			return err
		}
		defer v.dir.Close()
		if old != nil {
			switch data, err := v.read(k.name); {
			case err != nil && !errors.Is(err, errMissing):
				return err
			case err != nil && *old != "", err == nil && *old != versionOf(data):
				return ErrConflict
			}
		}
		return op(v)
	}
	_, err := in(ctx, p, k.kind, os.O_RDWR, func(v visit) (none struct{}, err error) {
		if !changed {
			err = locked(v)
		}
		if changed = err == nil; !changed || !durable {
			return none, err
		}
		dir, err := v.dir.Open(".")
		if err != nil {
			return none, err
		}
		defer dir.Close()
		return none, dir.Sync()
	})
	return err
}

func (p *posix) put(ctx context.Context, k key, fill func(io.Writer) error) (Info, error) {
	return p.write(ctx, k, nil, fill)
}

func (p *posix) swap(ctx context.Context, k key, old Version, data []byte) error {
	if data == nil {
		return p.unlink(ctx, k, &old)
	}
	_, err := p.write(ctx, k, &old, fsutil.Bytes(data))
	return err
}

func (p *posix) unlink(ctx context.Context, k key, old *Version) error {
	durable := old != nil || !slices.Contains([]Kind{Layers, Traces, States, Derived, tmp}, k.kind)
	return p.change(ctx, k, old, durable, func(v visit) error {
		if err := v.wanted(); err != nil {
			return err
		}
		if err := v.dir.Remove(k.name); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	})
}

func (p *posix) remove(ctx context.Context, k key) error { return p.unlink(ctx, k, nil) }

func (p *posix) discard(ctx context.Context, name string) error { return p.remove(ctx, key{tmp, name}) }
