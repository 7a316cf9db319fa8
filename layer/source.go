package layer

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"agentenv/internal/fsutil"
)

// Range is a number of bytes at an offset.
type Range struct{ Offset, Length int64 }

// Reach is how far a read may go for its bytes.
type Reach uint8

// The places where bytes may be, furthest first.
const (
	ReachStore Reach = iota
	ReachDisk
	ReachMemory // such a read does not wait, unless the kernel has only just taken a page away
)

// Access says how a read is to be served. The zero value is a plain read.
type Access struct {
	Reach Reach
	// Once says that the reader keeps what it gets, so that nothing below need keep it in memory.
	Once bool
	// Abort ends a wait for a store when it is closed.
	Abort <-chan struct{}
	// Loan, unless it is nil, may be given bytes in place of the buffer.
	Loan *Loan
}

// ErrOutOfReach is the failure of a read that would have had to go further than it may.
var ErrOutOfReach = errors.New("the bytes are not at hand")

// ErrAborted is the failure of a read whose Abort was closed.
var ErrAborted = fmt.Errorf("read given up: %w", fs.ErrClosed)

// Source has a layer's LSMT bytes, some of which it may have to fetch. It is only
// asked for bytes that exist, and must be comparable.
type Source interface {
	// Read fills p. It returns ErrOutOfReach as it is.
	Read(p []byte, off int64, a Access) error
	// Start begins to fetch the ranges, which are about to be read.
	Start(ranges []Range)
}

// sourced is a layer that may have Sources under it. It is only asked for bytes within its size.
type sourced interface {
	read(p []byte, off int64, a Access) error
	// locate visits the parts of Sources that [off, end) is read from.
	locate(off, end int64, visit func(Source, Range))
}

// plain is a layer with no Source. It is taken to be on a disk.
type plain struct{ io.ReaderAt }

func (l plain) read(p []byte, off int64, a Access) error {
	if a.Reach != ReachMemory {
		return readFull(l.ReaderAt, p, off)
	}
	if f, ok := l.ReaderAt.(*os.File); ok && fsutil.Peek(f.Fd(), p, off) {
		return nil
	}
	return ErrOutOfReach
}

func (plain) locate(_, _ int64, _ func(Source, Range)) {}

func asSourced(l Layer) sourced {
	// By type, since a layer that embeds one of these has its methods but may read otherwise.
	switch l := l.(type) {
	case *indexed:
		return l
	case *Handle:
		return l
	case *Stack:
		return l
	}
	return plain{l}
}
