package storage

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"agentenv/internal/failpoint"
	"agentenv/internal/undo"
	"agentenv/layer"
)

// rememberFor is how long a commit's answer may take to reach everyone in the daemon who opens the layer.
const rememberFor = time.Minute

// commit makes a layer durable. It may be repeated.
func (t *layerTable) commit(ctx context.Context, args CommitArgs) (Committed, error) {
	e := t.hold(args.Name)
	defer t.release(e)
	e.commit.Lock()
	defer e.commit.Unlock()
	if stored := t.remembered(e.name); stored.Durable() {
		return Committed{Stored: stored}, t.unstage(e.name)
	}
	if !t.isStaged(e.name) {
		stored, err := t.packed.describe(ctx, e.name)
		if errors.Is(err, fs.ErrNotExist) {
			return Committed{Missing: true}, nil
		}
		return Committed{Stored: stored}, err
	}
	staged, err := t.read(e, Stored{})
	if err != nil {
		return Committed{}, err
	}
	stored, absorbed, err := t.putCompacted(ctx, staged, args)
	if err == nil {
		err = failpoint.LayerPut.Check()
	}
	if err != nil {
		return Committed{}, err
	}
	packed, closer, err := t.packed.open(t.ctx, Layer{e.name, stored})
	if err != nil {
		return Committed{}, err
	}
	if err := staged.Replace(packed, closer); err != nil {
		return Committed{}, err
	}
	if owner := e.owner.Load(); owner != nil {
		owner.absorb(staged, absorbed)
	}
	t.committed.Store(e.name, stored)
	failpoint.LayerReplaced.Pass()
	if err := t.unstage(e.name); err != nil {
		return Committed{}, err
	}
	time.AfterFunc(rememberFor, func() { t.committed.Delete(e.name) })
	return Committed{Stored: stored}, nil
}

func (t *layerTable) remembered(name string) Stored {
	stored, _ := t.committed.Load(name)
	known, _ := stored.(Stored)
	return known
}

// putCompacted stores a staged layer with those that it absorbs, or alone if they cannot be read.
// A put that has failed may yet arrive, so every later one must be of the same bytes.
func (t *layerTable) putCompacted(ctx context.Context, staged layer.Layer, args CommitArgs) (stored Stored, absorbed []Below, err error) {
	var opened undo.Stack
	defer func() { err = errors.Join(err, opened.Run()) }()
	open := func(l Layer) (layer.Layer, error) {
		e := t.hold(l.Name)
		opened.Do(func() { t.release(e) })
		return t.read(e, l.Stored)
	}
	put := func(l layer.Layer, absorbed []Below) (Stored, []Below, error) {
		t.tried.Store(args.Name, absorbed)
		stored, err := t.packed.put(ctx, args.Name, l)
		if n := len(absorbed); n > 0 {
			if stored.Over = args.Floor; n < len(args.Below) {
				stored.Over = args.Below[n].Name
			}
		}
		return stored, absorbed, err
	}

	if earlier, tried := t.tried.Load(args.Name); tried {
		absorbed := earlier.([]Below)
		for _, b := range absorbed {
			lower, err := open(b.Layer)
			if err != nil {
				return Stored{}, nil, err
			}
			staged = layer.NewStack(staged.Size(), lower, staged)
		}
		return put(staged, absorbed)
	}
	merged, n, err := compact(staged, args.Below, open)
	if n > 0 {
		source := &watched{Layer: merged}
		if stored, absorbed, err = put(source, args.Below[:n]); err == nil || !source.failed.Load() {
			return stored, absorbed, err
		}
	}
	if err != nil {
		slog.Warn("could not compact a layer, so it is stored alone", "layer", args.Name, "error", err)
	}
	return put(staged, nil)
}

// watched notes whether a read has failed, in which case no whole copy can have been sent.
type watched struct {
	layer.Layer
	failed atomic.Bool
}

func (w *watched) ReadAt(p []byte, off int64) (int, error) {
	n, err := w.Layer.ReadAt(p, off)
	if n < len(p) {
		w.failed.Store(true)
	}
	return n, err
}

// importImage stores a sparse image or a layer file.
func (t *layerTable) importImage(ctx context.Context, args ImportArgs) (Stored, error) {
	f, err := os.Open(args.Path)
	if err != nil {
		return Stored{}, err
	}
	defer f.Close()
	open := layer.OpenSparse
	if args.Overlaybd {
		open = openDiskLayer
	}
	l, err := open(f)
	if err != nil {
		return Stored{}, err
	}
	return t.packed.put(ctx, args.Layer, l)
}
