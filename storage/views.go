package storage

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/ident"
	"agentenv/internal/undo"
	"agentenv/layer"
	"agentenv/pagecache"
)

// maxIdleViews bounds the views kept open for templates that nothing is running.
const maxIdleViews = 64

// openers is how many of a view's layers are opened at once.
const openers = 64

// A view is an open stack, shared by every VM that asks for the same layers: they
// have one index between them and, if it is exported, one copy of each clean page.
type view struct {
	key    viewKey
	layers []Layer
	refs   int  // guarded by viewTable.mu
	keep   bool // likewise
	// expected, likewise, keeps it open for a restore that is likely to come.
	expected *time.Timer
	filled   atomic.Bool

	open  sync.Once
	err   error
	stack *layer.Stack
	parts []layer.Layer // of stack
	built atomic.Bool
	path  string      // of the exported file
	ahead *prefetcher // may be nil
	undo  undo.Stack
}

type viewKey [sha256.Size]byte

// keyOf goes by names alone, since a layer reads the same before and after its commit. A traced
// disk has a view of its own, so that it records no build's reads.
func keyOf(s Stack, export bool) viewKey {
	text := fmt.Append(nil, s.Size, export, s.Traced && !export)
	for _, l := range s.Layers {
		text = fmt.Appendf(text, " %s", l.Name)
	}
	return sha256.Sum256(text)
}

type viewTable struct {
	layers *layerTable
	fs     *pagecache.FS
	// prefetching ends with the layers' context.
	prefetching sync.WaitGroup
	// tracing has the recorders of traced views, by their top layer.
	tracing  sync.Map
	expected atomic.Int64 // how many views are

	mu    sync.Mutex
	views map[viewKey]*view
	idle  []*view // oldest first
}

// acquireAll opens a VM's memory, tools and disk at once, and adds their release to u.
func (t *viewTable) acquireAll(args AttachArgs, u *undo.Stack) (views [3]*view, err error) {
	var opening errgroup.Group
	var progress atomic.Int64
	for i, s := range [...]Stack{args.Memory, args.Tools, args.Disk} {
		opening.Go(func() (err error) {
			views[i], err = t.acquire(s, i < 2, args.Keep, &progress)
			return err
		})
	}
	err = opening.Wait()
	for _, v := range views {
		if v != nil {
			u.Push(func() error { return t.release(v) })
		}
	}
	return views, err
}

func (t *viewTable) acquire(s Stack, export, keep bool, progress *atomic.Int64) (*view, error) {
	key := keyOf(s, export)
	t.mu.Lock()
	v := t.views[key]
	if v == nil {
		v = &view{key: key, layers: s.Layers}
		t.views[key] = v
	}
	t.unexpectLocked(v)
	t.holdLocked(v)
	v.keep = v.keep || keep
	t.mu.Unlock()

	v.open.Do(func() {
		v.ahead = t.startPrefetcher(s, progress)
		v.err = t.build(v, s.Size, export)
		v.built.Store(v.err == nil)
	})
	if v.err != nil {
		return nil, errors.Join(v.err, t.release(v))
	}
	return v, nil
}

func (t *viewTable) holdLocked(v *view) {
	if v.refs++; v.refs == 1 && v.built.Load() {
		t.idle = slices.DeleteFunc(t.idle, func(idle *view) bool { return idle == v })
		if v.ahead != nil {
			v.ahead.enter()
		}
	}
}

// share holds a view that is open already, and returns nil for any other.
func (t *viewTable) share(key viewKey) *view {
	t.mu.Lock()
	defer t.mu.Unlock()
	v := t.views[key]
	if v == nil || !v.built.Load() {
		return nil
	}
	t.holdLocked(v)
	return v
}

func (t *viewTable) build(v *view, size int64, export bool) error {
	layers := make([]layer.Layer, len(v.layers))
	var opening errgroup.Group
	opening.SetLimit(openers)
	for i, l := range v.layers {
		e := t.layers.hold(l.Name)
		v.undo.Do(func() { t.layers.release(e) })
		opening.Go(func() (err error) {
			layers[i], err = t.layers.read(e, l.Stored)
			return err
		})
	}
	if v.ahead != nil {
		v.undo.Do(v.ahead.stop)
	}
	if err := opening.Wait(); err != nil {
		return err
	}
	v.stack, v.parts = layer.NewStack(size, layers...), layers
	if v.ahead != nil {
		v.ahead.opened(v.stack)
	}
	if !export {
		return nil
	}
	// The kernel keeps the pages of an exported file.
	closing := make(chan struct{})
	v.stack.SetAccess(layer.Access{Once: true, Abort: closing})
	name := "shared-" + ident.New()
	if err := t.fs.Share(name, v.stack); err != nil {
		return err
	}
	v.undo.Push(func() error { return t.fs.Remove(name) })
	v.undo.Do(func() { close(closing) })
	v.path = filepath.Join(t.layers.dirs.fuse(), name)
	return nil
}

func (t *viewTable) release(v *view) error {
	return t.closeAfter(func() {
		if v.refs--; v.refs == 0 {
			t.idle = append(t.idle, v)
			if v.ahead != nil {
				v.ahead.leave()
			}
		}
	})
}

// forget stops keeping the views that use a layer.
func (t *viewTable) forget(name string) error {
	return t.closeAfter(func() {
		for _, v := range t.views {
			if slices.ContainsFunc(v.layers, func(l Layer) bool { return l.Name == name }) {
				v.keep = false
				t.unexpectLocked(v)
			}
		}
	})
}

// closeAfter makes a change under the table's lock, and then closes the idle views that are not to be kept.
func (t *viewTable) closeAfter(change func()) error {
	var closing undo.Stack
	t.mu.Lock()
	change()
	kept := 0
	for _, v := range t.idle {
		if v.keep {
			kept++
		}
	}
	t.idle = slices.DeleteFunc(t.idle, func(v *view) bool {
		stays := v.expected != nil
		if v.keep {
			stays = stays || kept <= maxIdleViews && v.err == nil
			kept--
		}
		if !stays {
			delete(t.views, v.key)
			closing.Push(v.undo.Run)
		}
		return !stays
	})
	t.mu.Unlock()
	return closing.Run()
}
