package storage

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"time"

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
func (t *layerTable) putCompacted(ctx context.Context, staged layer.Layer, args CommitArgs) (stored Stored, absorbed []Below, err error) {
	var opened undo.Stack
	defer func() { err = errors.Join(err, opened.Run()) }()
	merged, n, err := compact(staged, args.Below, func(l Layer) (layer.Layer, error) {
		e := t.hold(l.Name)
		opened.Do(func() { t.release(e) })
		return t.read(e, l.Stored)
	})
	if n > 0 {
		if stored, err = t.packed.put(ctx, args.Name, merged); err == nil {
			if stored.Over = args.Floor; n < len(args.Below) {
				stored.Over = args.Below[n].Name
			}
			return stored, args.Below[:n], nil
		}
	}
	if err != nil {
		slog.Warn("could not compact a layer, so it is stored alone", "layer", args.Name, "error", err)
	}
	stored, err = t.packed.put(ctx, args.Name, staged)
	return stored, nil, err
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
