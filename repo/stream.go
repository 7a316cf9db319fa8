package repo

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"io"
)

// Reader returns an object as an io.ReaderAt, which must only be asked for bytes that it has.
func (r *Repo) Reader(ctx context.Context, kind Kind, name string) io.ReaderAt {
	return readerAt(func(p []byte, off int64) error { return r.ReadAt(ctx, kind, name, p, off) })
}

type readerAt func(p []byte, off int64) error

func (read readerAt) ReadAt(p []byte, off int64) (int, error) {
	if err := read(p, off); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Digest reads an object through to find its Info.
func (r *Repo) Digest(ctx context.Context, kind Kind, name string) (Info, error) {
	entry, err := r.Stat(ctx, kind, name)
	if err != nil {
		return Info{}, err
	}
	return Measure(func(w io.Writer) error {
		buf := make([]byte, min(entry.Size+1, 8<<20))
		_, err := io.CopyBuffer(w, io.NewSectionReader(r.Reader(ctx, kind, name), 0, entry.Size), buf)
		return err
	})
}

// measured passes on to w what fill writes, and returns its Info.
func measured(w io.Writer, fill func(io.Writer) error) (Info, error) {
	return Measure(func(m io.Writer) error { return fill(io.MultiWriter(w, m)) })
}

// Measure returns the Info of what fill writes.
func Measure(fill func(io.Writer) error) (Info, error) {
	h, n := sha256.New(), new(counter)
	if err := fill(io.MultiWriter(h, n)); err != nil {
		return Info{}, err
	}
	return Info{SHA256: hex.EncodeToString(h.Sum(nil)), Size: int64(*n)}, nil
}

type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}
