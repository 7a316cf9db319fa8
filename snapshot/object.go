package snapshot

import (
	"context"
	"errors"
	"io/fs"
	"strings"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/format"
	"agentenv/internal/fsutil"
	"agentenv/repo"
)

// object is a thing in the repository.
type object struct {
	kind repo.Kind
	name string
}

func (o object) String() string { return string(o.kind) + "/" + o.name }

// A unit is what is kept or deleted as one: a layer with its trace, or a snapshot's manifest with its state.
type unit string

func layerUnit(name string) unit  { return unit("layers/" + name) }
func snapshotUnit(id string) unit { return unit("snapshots/" + id) }

func (o object) unit() unit {
	switch o.kind {
	case repo.Layers, repo.Traces:
		return layerUnit(o.name)
	case repo.Manifests, repo.States:
		return snapshotUnit(strings.TrimSuffix(o.name, ".json"))
	}
	return unit(o.String())
}

func (m *Manifest) units() []unit {
	units := []unit{snapshotUnit(m.ID)}
	for _, name := range m.layers() {
		units = append(units, layerUnit(name))
	}
	return units
}

func write(ctx context.Context, r *repo.Repo, kind repo.Kind, name string, v any) error {
	data, err := format.Seal(v)
	if err == nil {
		_, err = r.Put(ctx, kind, name, fsutil.Bytes(data))
	}
	return err
}

func missing(err error) bool { return errors.Is(err, fs.ErrNotExist) }

func unlessMissing(err error) error {
	if missing(err) {
		return nil
	}
	return err
}

// requests is how many one task has under way, since each waits far longer than it works.
const requests = 32

// forEach calls fn on several items at once, and starts no more after an error.
func forEach[T any](ctx context.Context, items []T, fn func(T) error) error {
	group, failed := errgroup.WithContext(ctx)
	group.SetLimit(requests)
	for _, item := range items {
		if failed.Err() != nil {
			break
		}
		group.Go(func() error { return fn(item) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return context.Cause(ctx)
}
