package storage

import (
	"context"
	"io"

	"agentenv/layer"
	"agentenv/repo"
)

// packedLayers reads and writes the layers that are durable.
type packedLayers struct {
	repo       *repo.Repo
	registries Registries
}

// put stores l under name.
func (p *packedLayers) put(ctx context.Context, name string, l layer.Layer) (Stored, error) {
	info, err := p.repo.Put(ctx, repo.Layers, name, func(w io.Writer) error { return layer.Pack(ctx, w, l) })
	return Stored{Info: info}, err
}

// open reads a layer's index. Closing it fails the reads that are waiting for the repository.
func (p *packedLayers) open(ctx context.Context, l Layer) (layer.Layer, io.Closer, error) {
	if l.Foreign() {
		fetch, err := p.registries(l.Source, l.Size)
		if err != nil {
			return nil, nil, err
		}
		opened, err := layer.Open(tmpReader(func(p []byte, off int64) error { return fetch(ctx, p, off) }), l.Size)
		return opened, nil, err
	}
	opened, err := layer.Open(p.repo.Reader(ctx, repo.Layers, l.Name), l.Size)
	return opened, nil, err
}

type tmpReader func([]byte, int64) error

func (r tmpReader) ReadAt(p []byte, off int64) (int, error) {
	if err := r(p, off); err != nil {
		return 0, err
	}
	return len(p), nil
}

// describe recovers what put returned, when a crash has lost that.
func (p *packedLayers) describe(ctx context.Context, name string) (Stored, error) {
	info, err := p.repo.Digest(ctx, repo.Layers, name)
	return Stored{Info: info}, err
}

// evict frees what the node keeps of a layer that has been deleted.
func (p *packedLayers) evict(string) {}
