package layer

import (
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
)

var errVolumeClosed = fmt.Errorf("volume: %w", fs.ErrClosed)

// Volume is a writable image: a head that takes the writes, over the layers cut
// from it so far, over a Stack. It is safe for concurrent use.
type Volume struct {
	lower   *Stack
	failure atomic.Pointer[error] // the first failed write
	aborted chan struct{}
	abort   func() // closes aborted

	// writing is held over the sectors that a write touches.
	writing *rangeLock

	// gate is shared by whole writes and by reads of the head's file. Cut and Close
	// take it alone, and only they assign the fields below it.
	gate sync.RWMutex
	head *head // nil once closed
	cuts []*Handle

	// mu guards owners, the entries of cuts and the fields of head, among those who share gate.
	mu sync.RWMutex
	// owners says which cut holds each range ever written; the head is the one
	// after the last. Writes keep it current, which leaves Cut nothing to merge.
	owners spanTree
}

// NewVolume returns a volume of lower's size whose head is a new file at path.
// The head may hold quota bytes of data, or any amount if quota is zero. Each
// cut starts the count again.
func NewVolume(lower *Stack, path string, quota int64) (*Volume, error) {
	if size := lower.Size(); size <= 0 || size > maxVirtualSize || size%sectorSize != 0 {
		return nil, fmt.Errorf("volume size %d is out of range or not whole %d-byte sectors", size, sectorSize)
	}
	if quota < 0 {
		return nil, fmt.Errorf("volume quota %d is negative", quota)
	}
	h := newHead(path, quota)
	if err := h.create(); err != nil {
		return nil, fmt.Errorf("create writable layer: %w", err)
	}
	v := &Volume{lower: lower, aborted: make(chan struct{}), writing: newRangeLock(), head: h, owners: newSpanTree()}
	v.abort = sync.OnceFunc(func() { close(v.aborted) })
	return v, nil
}

// Size is the virtual size in bytes.
func (v *Volume) Size() int64 { return v.lower.size }

// Err returns the first failure of a write, for good: whoever wrote may never
// have seen it, and the contents are no longer what they believe. A write that
// was refused as out of range, or after Close, does not count.
func (v *Volume) Err() error {
	if err := v.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// ReadAt reads the latest contents.
func (v *Volume) ReadAt(p []byte, off int64) (int, error) {
	return readWithin(v.Size(), p, off, v.fill)
}

// PassCached gives the len(buf) bytes at off to give, in pieces, if that takes no wait for
// a disk, a store or a cut. Pieces that are not in buf are mapped from a file, and may fault.
// If it reports false, give got anything, and ReadAt will give the bytes or the error.
func (v *Volume) PassCached(buf []byte, off int64, give func(pieces [][]byte) error) bool {
	return passCached(buf, func(a Access) bool { return v.readCached(buf, off, a) }, give)
}

func (v *Volume) readCached(p []byte, off int64, at Access) bool {
	if off < 0 || int64(len(p)) > v.Size()-off || !v.gate.TryRLock() {
		return false
	}
	defer v.gate.RUnlock()
	for v.head != nil && len(p) > 0 {
		n, below, err := v.readHeadLocked(p, off, at)
		if err != nil || below != nil && below.read(p[:n], off, at) != nil {
			return false
		}
		p, off = p[n:], off+n
	}
	return v.head != nil
}

// Abort fails the reads that wait for a store, now or later.
func (v *Volume) Abort() { v.abort() }

func (v *Volume) fill(p []byte, off int64) error {
	for len(p) > 0 {
		n, below, err := v.readHead(p, off)
		if below != nil {
			if err = below.read(p[:n], off, Access{Abort: v.aborted}); err != nil && v.moved(off, below) {
				continue
			}
		}
		if err != nil {
			return err
		}
		p, off = p[n:], off+n
	}
	return nil
}

// moved reports whether the byte at off is no longer read from l, which may then have been closed.
func (v *Volume) moved(off int64, l sourced) bool {
	v.gate.RLock()
	defer v.gate.RUnlock()
	if v.head == nil {
		return false
	}
	_, now := v.locate(off, off+1)
	return now != l
}

// Absorb reads from the cut into, from now on, what was read from the earlier cut old.
// into must by now hold all that shows of old, which the caller may then close.
func (v *Volume) Absorb(into, old *Handle) {
	v.gate.RLock()
	defer v.gate.RUnlock()
	v.mu.Lock()
	defer v.mu.Unlock()
	for i, cut := range v.cuts {
		if cut == old {
			v.cuts[i] = into
		}
	}
}

// readHead fills the first n bytes of p, or names the layer below that has them.
func (v *Volume) readHead(p []byte, off int64) (n int64, below sourced, err error) {
	v.gate.RLock()
	defer v.gate.RUnlock()
	if v.head == nil {
		return 0, nil, errVolumeClosed
	}
	return v.readHeadLocked(p, off, Access{})
}

func (v *Volume) readHeadLocked(p []byte, off int64, a Access) (n int64, below sourced, err error) {
	s, below := v.locate(off, off+int64(len(p)))
	switch {
	case below != nil:
	case s.zero:
		clear(p[:s.len()])
	default:
		err = plain{v.head.file}.read(p[:s.len()], s.pos, a)
	}
	return s.len(), below, err
}

// locate finds the start of [off, end): in the head, or else in the layer below.
func (v *Volume) locate(off, end int64) (s span, below sourced) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	s, written := v.owners.at(off, end)
	switch {
	case !written:
		return s, v.lower
	case int(s.src) < len(v.cuts):
		return s, v.cuts[s.src]
	}
	s, _ = v.head.index.at(s.off, s.end)
	return s, nil
}

// Cut seals the head as a layer file at sealedPath, which must be a new name on
// the same filesystem, and starts an empty head. It copies no data and syncs
// nothing. Each write is wholly in the layer or wholly out of it.
//
// The caller owns the handle, and must keep it open for as long as the volume,
// which reads through it. The handle is nil if nothing was written since the
// last cut. After an error the volume is as it was.
func (v *Volume) Cut(sealedPath string) (*Handle, error) {
	v.gate.Lock()
	defer v.gate.Unlock()
	if v.head == nil {
		return nil, errVolumeClosed
	}
	if err := v.Err(); err != nil {
		return nil, fmt.Errorf("cut volume after a failed write: %w", err)
	}
	if v.head.index.Len() == 0 {
		return nil, nil
	}
	sealed, err := v.head.seal(sealedPath, v.Size())
	if err != nil {
		return nil, fmt.Errorf("cut volume: %w", err)
	}
	h := NewHandle(sealed, v.head.file)
	v.cuts = append(v.cuts, h)
	// The next write creates the file, so nothing can fail once the rename is done.
	v.head = newHead(v.head.path, v.head.quota)
	return h, nil
}

// Close discards what was written since the last cut and removes the head's
// file. It closes no other layer. Later calls fail with fs.ErrClosed, except Close.
func (v *Volume) Close() error {
	v.abort()
	v.gate.Lock()
	defer v.gate.Unlock()
	h := v.head
	if h == nil {
		return nil
	}
	v.head, v.cuts, v.owners = nil, nil, spanTree{}
	return h.remove()
}
