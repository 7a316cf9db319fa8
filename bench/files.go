package bench

import (
	"context"
	"errors"
	"io"
	"os"

	"agentenv/layer"
	"agentenv/repo"
)

// flatten writes a stack of committed layers as one sparse file.
func flatten(r *repo.Repo, names []string, size int64, path string) error {
	stack, err := openStack(r, names, size)
	if err != nil {
		return err
	}
	return writeSparse(stack, path)
}

// openStack reads committed layers straight from the repository.
func openStack(r *repo.Repo, names []string, size int64) (*layer.Stack, error) {
	layers := make([]layer.Layer, len(names))
	for i, name := range names {
		ctx := context.Background()
		object, err := r.Stat(ctx, repo.Layers, name)
		if err != nil {
			return nil, err
		}
		if layers[i], err = layer.Open(r.Reader(ctx, repo.Layers, name), object.Size); err != nil {
			return nil, err
		}
	}
	return layer.NewStack(size, layers...), nil
}

func copySparse(from, to string) error {
	f, err := os.Open(from)
	if err != nil {
		return err
	}
	defer f.Close()
	l, err := layer.OpenSparse(f)
	if err != nil {
		return err
	}
	return writeSparse(l, to)
}

// writeSparse makes a file that any uid may use. Its directory keeps others out.
func writeSparse(l layer.Layer, path string) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	err = errors.Join(f.Chmod(0o666), f.Truncate(l.Size()))
	buf := make([]byte, 1<<20)
	for _, e := range l.Extents() {
		if err == nil && !e.Zero {
			_, err = io.CopyBuffer(io.NewOffsetWriter(f, e.Offset), io.NewSectionReader(l, e.Offset, e.Length), buf)
		}
	}
	return errors.Join(err, f.Close())
}
