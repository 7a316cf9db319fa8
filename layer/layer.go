// Package layer stores disks and guest memory as overlaybd layers: sparse
// images that stack, the highest layer that maps a byte supplying it.
//
// A layer file nests three formats, outside in: an optional tar, an optional
// ZFile (blocks compressed one by one, with checksums) and LSMT (data and an
// index). [Pack] writes LSMT in a ZFile. [Volume.Cut] writes bare LSMT, which
// has no checksums and is not synced, so it is no use after a loss of power.
//
// Invariants:
//   - A Layer never changes, so any number of goroutines may read it.
//   - A read returns the bytes that were stored or an error, never a guess.
//   - Zeros that were written stay mapped: a gap would show the layer below.
//   - Open accepts whatever Pack or Cut wrote.
//   - A Volume that has failed a write is never cut again.
//
// Lock order: Volume.writing, then Volume.gate, then Volume.mu. Neither gate nor
// mu is held while a lower layer is waited for, so a slow one cannot delay a cut.
// Handle.swapping comes before Handle.mu.
package layer

import (
	"errors"
	"fmt"
	"io"
)

const (
	sectorSize = 512
	pageSize   = 4096
)

// Extent is a mapped range of a layer, in bytes. Both numbers are multiples of 512.
type Extent struct {
	Offset, Length int64
	Zero           bool // reads as zeros, hides lower layers and stores nothing
}

// Layer is an immutable sparse image. It is safe for concurrent use.
type Layer interface {
	// Size is the virtual size in bytes.
	Size() int64
	// Extents lists the mapped ranges, ascending and disjoint. The slice is
	// shared: do not modify it.
	Extents() []Extent
	// ReadAt takes virtual offsets. What is not mapped reads as zeros.
	io.ReaderAt
}

// ErrCorrupt is wrapped by every error that blames the contents of a layer file.
var ErrCorrupt = errors.New("corrupt layer")

func corrupt(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrCorrupt, fmt.Sprintf(format, args...))
}

// readFull fills p. Its callers know that the bytes should exist, so it never
// returns io.EOF, which would pass for the end of the layer.
func readFull(r io.ReaderAt, p []byte, off int64) error {
	n, err := r.ReadAt(p, off)
	if n == len(p) && (err == nil || errors.Is(err, io.EOF)) {
		return nil
	}
	if err == nil || errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return fmt.Errorf("read %d bytes at %d: %w", len(p), off, err)
}

// readWithin gives fill, which must only be asked for bytes below size, the
// behaviour of io.ReaderAt at the edges.
func readWithin(size int64, p []byte, off int64, fill func(p []byte, off int64) error) (int, error) {
	if off < 0 {
		return 0, fmt.Errorf("read at negative offset %d", off)
	}
	if off >= size {
		return 0, io.EOF
	}
	n := int(min(int64(len(p)), size-off))
	if err := fill(p[:n], off); err != nil {
		return 0, err
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

func roundDown(n, unit int64) int64 { return n - n%unit }
func roundUp(n, unit int64) int64   { return roundDown(n+unit-1, unit) }
func divUp(n, unit int64) int64     { return (n + unit - 1) / unit }
