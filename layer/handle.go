package layer

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync"
)

var errHandleClosed = fmt.Errorf("layer: %w", fs.ErrClosed)

// Handle is a Layer whose backing can be swapped for an equal one while it is
// being read, such as a staged layer for its packed copy.
type Handle struct {
	size int64

	swapping sync.Mutex // held until the old backing is closed, so that Close outlasts a Replace

	mu      sync.RWMutex // never held across a read
	current *backing     // nil once closed
	extents []Extent
}

type backing struct {
	layer  Layer
	closer io.Closer
	reads  sync.WaitGroup
}

// NewHandle returns a handle that reads l and owns c, which may be nil.
func NewHandle(l Layer, c io.Closer) *Handle {
	return &Handle{size: l.Size(), extents: l.Extents(), current: &backing{layer: l, closer: c}}
}

// Size is that of the first backing.
func (h *Handle) Size() int64 { return h.size }

// Extents are those of the latest backing.
func (h *Handle) Extents() []Extent {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.extents
}

// ReadAt reads the current backing. After Close its error wraps fs.ErrClosed.
func (h *Handle) ReadAt(p []byte, off int64) (int, error) {
	b := h.enter()
	if b == nil {
		return 0, errHandleClosed
	}
	defer b.reads.Done()
	return b.layer.ReadAt(p, off)
}

// enter returns the backing, if there is one, for a read that must end with reads.Done.
func (h *Handle) enter() *backing {
	h.mu.RLock()
	defer h.mu.RUnlock()
	if h.current != nil {
		h.current.reads.Add(1)
	}
	return h.current
}

func (h *Handle) read(p []byte, off int64, a Access) error {
	b := h.enter()
	if b == nil {
		return errHandleClosed
	}
	defer b.reads.Done()
	return asSourced(b.layer).read(p, off, a)
}

func (h *Handle) locate(off, end int64, visit func(Source, Range)) {
	if b := h.enter(); b != nil {
		defer b.reads.Done()
		asSourced(b.layer).locate(off, end, visit)
	}
}

// Replace sends new reads to l, which must hold the same bytes and may add those
// of layers below, then waits for the reads of the old backing and closes it.
// It owns c, which may be nil,
// whatever happens: if the handle is closed or l has another size, it closes c.
func (h *Handle) Replace(l Layer, c io.Closer) error {
	h.swapping.Lock()
	defer h.swapping.Unlock()
	next := &backing{layer: l, closer: c}
	if h.current == nil {
		return errors.Join(errHandleClosed, next.retire())
	}
	if l.Size() != h.size {
		return errors.Join(fmt.Errorf("replace a layer of %d bytes with one of %d", h.size, l.Size()), next.retire())
	}
	return h.swap(next).retire()
}

// Close waits for reads in flight and closes the backing. Closing again does nothing.
func (h *Handle) Close() error {
	h.swapping.Lock()
	defer h.swapping.Unlock()
	if h.current == nil {
		return nil
	}
	return h.swap(nil).retire()
}

func (h *Handle) swap(next *backing) (old *backing) {
	var extents []Extent
	if next != nil {
		extents = next.layer.Extents()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if old, h.current = h.current, next; next != nil {
		h.extents = extents
	}
	return old
}

func (b *backing) retire() error {
	b.reads.Wait()
	if b.closer == nil {
		return nil
	}
	return b.closer.Close()
}
