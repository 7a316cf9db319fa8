package storage

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"agentenv/internal/fsutil"
	"agentenv/layer"
)

// layerTable opens each layer once, wherever it is, for all who read it.
type layerTable struct {
	ctx    context.Context
	dirs   Dirs
	packed *packedLayers
	// committed has the Stored of each recent commit, by name.
	committed sync.Map
	// tried has, by name, the layers that the put of a staged one absorbed.
	tried sync.Map

	mu      sync.Mutex
	entries map[string]*layerEntry
}

type layerEntry struct {
	name   string
	refs   int                        // guarded by layerTable.mu
	commit sync.Mutex                 // held while the layer is packed or dropped
	owner  atomic.Pointer[attachment] // whose volume it was cut from, and reads it

	open   sync.Mutex
	handle *layer.Handle
}

func (t *layerTable) hold(name string) *layerEntry {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entries[name]
	if e == nil {
		e = &layerEntry{name: name}
		t.entries[name] = e
	}
	e.refs++
	return e
}

func (t *layerTable) release(e *layerEntry) {
	t.mu.Lock()
	e.refs--
	last := e.refs == 0
	if last {
		delete(t.entries, e.name)
	}
	t.mu.Unlock()
	if last && e.handle != nil {
		_ = e.handle.Close() // nothing was written through it
	}
}

// read returns a held entry's layer.
func (t *layerTable) read(e *layerEntry, stored Stored) (*layer.Handle, error) {
	e.open.Lock()
	defer e.open.Unlock()
	if e.handle != nil {
		return e.handle, nil
	}
	var err error
	openPacked := func(name string) (layer.Layer, io.Closer, error) { return t.openPacked(Layer{name, stored}) }
	places := []func(string) (layer.Layer, io.Closer, error){t.openPages, t.openCut, openPacked}
	if stored.Durable() { // a staged copy would lack what the layer has absorbed
		places = places[2:]
	}
	for _, open := range places {
		var l layer.Layer
		var c io.Closer
		if l, c, err = open(e.name); err == nil {
			e.handle = layer.NewHandle(l, c)
			return e.handle, nil
		}
		if !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return nil, fmt.Errorf("open layer %s: %w", e.name, err)
}

func (t *layerTable) pagesPath(name string) string { return filepath.Join(t.dirs.pages(), name) }
func (t *layerTable) cutPath(name string) string   { return filepath.Join(t.dirs.cuts(), name) }

func (t *layerTable) openPages(name string) (layer.Layer, io.Closer, error) {
	f, err := os.OpenFile(t.pagesPath(name), os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, nil, err
	}
	l, err := layer.OpenSparse(f)
	return withCloser(l, f, err)
}

func (t *layerTable) openCut(name string) (layer.Layer, io.Closer, error) {
	f, err := os.Open(t.cutPath(name))
	if err != nil {
		return nil, nil, err
	}
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return withCloser(nil, f, err)
	}
	l, err := layer.Open(f, size)
	return withCloser(l, f, err)
}

func (t *layerTable) openPacked(l Layer) (_ layer.Layer, _ io.Closer, err error) {
	if !l.Durable() {
		l.Stored = t.remembered(l.Name)
	}
	if !l.Durable() {
		if l.Stored, err = t.packed.describe(t.ctx, l.Name); err != nil {
			return nil, nil, err
		}
	}
	return t.packed.open(t.ctx, l)
}

func withCloser(l layer.Layer, c io.Closer, err error) (layer.Layer, io.Closer, error) {
	if err != nil {
		return nil, nil, errors.Join(err, c.Close())
	}
	return l, c, nil
}

func (t *layerTable) isStaged(name string) bool {
	_, pagesErr := os.Lstat(t.pagesPath(name))
	_, cutErr := os.Lstat(t.cutPath(name))
	return !errors.Is(pagesErr, fs.ErrNotExist) || !errors.Is(cutErr, fs.ErrNotExist)
}

func (t *layerTable) unstage(name string) error {
	t.tried.Delete(name)
	return errors.Join(fsutil.Remove(t.pagesPath(name)), fsutil.Remove(t.cutPath(name)))
}

// drop frees all that the node has of a layer that is being deleted.
func (t *layerTable) drop(name string) error {
	e := t.hold(name)
	defer t.release(e)
	e.commit.Lock()
	defer e.commit.Unlock()
	t.committed.Delete(name)
	t.packed.evict(name)
	return t.unstage(name)
}

// staged lists the layers that are staged.
func (t *layerTable) staged() (names []string, err error) {
	for _, dir := range []string{t.dirs.pages(), t.dirs.cuts()} {
		entries, dirErr := os.ReadDir(dir)
		err = errors.Join(err, dirErr)
		for _, e := range entries {
			names = append(names, e.Name())
		}
	}
	return names, err
}
