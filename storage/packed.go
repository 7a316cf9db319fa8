package storage

import (
	"context"
	"errors"
	"fmt"
	"io"

	"agentenv/layer"
	"agentenv/repo"
	"agentenv/repo/cache"
)

// packedLayers reads and writes the layers that are durable, through the node's cache.
type packedLayers struct {
	repo       *repo.Repo
	registries Registries
	cache      *cache.Cache
}

// put stores l under name.
func (p *packedLayers) put(ctx context.Context, name string, l layer.Layer) (stored Stored, err error) {
	stored.Info, err = p.repo.Put(ctx, repo.Layers, name, func(w io.Writer) (err error) {
		stored.Seal, err = p.cache.Pack(ctx, w, name, l)
		return err
	})
	if err != nil {
		p.evict(name)
		return Stored{}, err
	}
	return stored, nil
}

func (p *packedLayers) fetcher(name string) func(context.Context, []byte, int64) error {
	return func(ctx context.Context, buf []byte, off int64) error {
		return p.repo.ReadAt(ctx, repo.Layers, name, buf, off)
	}
}

// lend answers another node.
func (p *packedLayers) lend(ctx context.Context, w cache.Want) ([]byte, error) {
	return p.cache.Lend(ctx, w, p.fetcher(w.Layer))
}

// open reads a layer's index. Closing it fails the reads that are waiting for the repository.
func (p *packedLayers) open(ctx context.Context, l Layer) (_ layer.Layer, _ io.Closer, err error) {
	object := cache.Object{Name: l.Name, Digest: l.SHA256, Size: l.Size, Seal: l.Seal, Fetch: p.fetcher(l.Name)}
	if l.Foreign() {
		// No part of it can be checked against its digest, so one registry must not speak for another.
		object.Digest = l.Source.Repository + "@" + l.Source.Digest
		if object.Fetch, err = p.registries(l.Source, l.Size); err != nil {
			return nil, nil, err
		}
	}
	opened, err := p.cache.Open(ctx, object)
	if err != nil {
		return nil, nil, err
	}
	if !opened.Checked {
		return nil, nil, errors.Join(fmt.Errorf("%w: its blocks have no checksums", layer.ErrCorrupt), opened.Close())
	}
	return opened.Layer, opened, nil
}

// describe recovers what put returned, when a crash has lost that.
func (p *packedLayers) describe(ctx context.Context, name string) (Stored, error) {
	info, err := p.repo.Digest(ctx, repo.Layers, name)
	if err != nil {
		return Stored{}, err
	}
	seal, err := layer.FindSeal(p.repo.Reader(ctx, repo.Layers, name), info.Size)
	if err != nil {
		return Stored{}, err
	}
	return Stored{Info: info, Seal: seal}, nil
}

// evict frees what the node keeps of a layer that has been deleted.
func (p *packedLayers) evict(name string) { p.cache.Evict(name) }
