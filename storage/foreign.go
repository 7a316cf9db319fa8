package storage

import (
	"context"
	"io"
	"os"

	"agentenv/layer"
)

// Registries gives a way to fill p from a blob of the given size, which tries
// again what may pass. It asks the registry nothing until that is called.
type Registries func(source Source, size int64) (fetch func(ctx context.Context, p []byte, off int64) error, err error)

// openDiskLayer opens someone else's layer file, leaving out what no disk of ours would reach.
func openDiskLayer(f *os.File) (layer.Layer, error) {
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, err
	}
	l, err := layer.Open(f, size)
	if err != nil {
		return nil, err
	}
	return layer.NewStack(DiskSize, l), nil
}
