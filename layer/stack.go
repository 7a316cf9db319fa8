package layer

import (
	"errors"
	"sync"
	"sync/atomic"
)

// Stack is several layers seen as one. A read costs one search of a merged
// index, however deep the stack. It owns none of its layers.
type Stack struct {
	size    int64
	layers  []sourced
	spans   []span // src is an index of layers
	extents func() []Extent

	access  Access // of ReadAt
	watcher atomic.Pointer[func(Range)]
}

// NewStack merges layers, given bottom first, into an image of size bytes. What
// a layer maps beyond size is left out. A layer that is itself a Stack lends its
// index, so that putting one more layer on a deep stack is a single merge.
func NewStack(size int64, layers ...Layer) *Stack {
	s := &Stack{size: size}
	indexes := make([][]span, len(layers))
	for i, l := range layers {
		indexes[i] = s.adopt(l)
	}
	s.spans = mergeAll(indexes)
	s.extents = sync.OnceValue(func() []Extent { return extentsOf(s.spans) })
	return s
}

// adopt adds l to the layers and returns what it maps.
func (s *Stack) adopt(l Layer) []span {
	src := int32(len(s.layers))
	var spans []span
	add := func(sp span) {
		if sp.off < s.size {
			spans = append(spans, sp.clip(0, s.size))
		}
	}
	if inner, ok := l.(*Stack); ok {
		s.layers = append(s.layers, inner.layers...)
		spans = make([]span, 0, len(inner.spans))
		for _, sp := range inner.spans {
			sp.src += src
			add(sp)
		}
		return spans
	}
	s.layers = append(s.layers, asSourced(l))
	extents := l.Extents()
	spans = make([]span, 0, len(extents))
	for _, e := range extents {
		add(span{off: e.Offset, end: e.Offset + e.Length, pos: noPos, src: src, zero: e.Zero})
	}
	return spans
}

// mergeAll merges by halves, so that a span is copied once per doubling of the depth.
func mergeAll(indexes [][]span) []span {
	switch len(indexes) {
	case 0:
		return nil
	case 1:
		return indexes[0]
	}
	half := len(indexes) / 2
	return merge(mergeAll(indexes[:half]), mergeAll(indexes[half:]))
}

// merge lays upper over lower. It uses lower as scratch space.
func merge(lower, upper []span) []span {
	out := make([]span, 0, len(lower)+len(upper))
	for _, u := range upper {
		for len(lower) > 0 && lower[0].off < u.end {
			l := &lower[0]
			if l.off < u.off {
				out = append(out, l.clip(l.off, u.off))
			}
			if l.end > u.end {
				l.off = u.end
				break
			}
			lower = lower[1:]
		}
		out = append(out, u)
	}
	return append(out, lower...)
}

// Size is the size that NewStack was given.
func (s *Stack) Size() int64 { return s.size }

// Extents lists the ranges that any layer maps.
func (s *Stack) Extents() []Extent { return s.extents() }

// SetAccess says how ReadAt is to read. It must come before any read.
func (s *Stack) SetAccess(a Access) { s.access = a }

// Watch has each range of stored data that is read from now on passed to see,
// which must be quick. A nil see ends that.
func (s *Stack) Watch(see func(Range)) {
	if see == nil {
		s.watcher.Store(nil)
	} else {
		s.watcher.Store(&see)
	}
}

// Locate visits, in order, the parts of Sources that r is read from.
func (s *Stack) Locate(r Range, visit func(Source, Range)) {
	s.locate(r.Offset, r.Offset+r.Length, visit)
}

func (s *Stack) locate(off, end int64, visit func(Source, Range)) {
	for _, sp := range overlapping(s.spans, off, end) {
		if sp = sp.clip(off, end); !sp.zero {
			s.layers[sp.src].locate(sp.off, sp.end, visit)
		}
	}
}

// ReadAt reads each byte from the highest layer that maps it.
func (s *Stack) ReadAt(p []byte, off int64) (int, error) {
	return readWithin(s.size, p, off, func(p []byte, off int64) error { return s.read(p, off, s.access) })
}

// ReadNear fills p, which must lie within the stack, unless that takes a request to a store.
func (s *Stack) ReadNear(p []byte, off int64) error {
	a := s.access
	a.Reach = ReachDisk
	return s.read(p, off, a)
}

// PassCached is as a Volume's.
func (s *Stack) PassCached(buf []byte, off int64, give func(pieces [][]byte) error) bool {
	return off >= 0 && int64(len(buf)) <= s.size-off && passCached(buf, func(a Access) bool { return s.read(buf, off, a) == nil }, give)
}

// read takes what is at hand. At the first piece that is not, it has all that
// remain fetched at once, and then waits for each.
func (s *Stack) read(p []byte, off int64, a Access) error {
	end := off + int64(len(p))
	done, near := off, a
	near.Reach = max(a.Reach, ReachDisk)
	spans := overlapping(s.spans, off, end)
	if see := s.watcher.Load(); see != nil {
		for _, sp := range spans {
			if sp = sp.clip(off, end); !sp.zero {
				(*see)(Range{sp.off, sp.len()})
			}
		}
	}
	for len(spans) > 0 {
		run := spans[0]
		if spans = spans[1:]; run.zero {
			continue
		}
		// A layer reads its own zeros and gaps, so one call covers all until another shows.
		for ; len(spans) > 0 && spans[0].src == run.src; spans = spans[1:] {
			run.end = spans[0].end
		}
		run = run.clip(off, end)
		clear(p[done-off : run.off-off])
		l, piece := s.layers[run.src], p[run.off-off:run.end-off]
		err := l.read(piece, run.off, near)
		if err != nil && near.Reach != a.Reach && errors.Is(err, ErrOutOfReach) {
			s.start(run.off, end)
			near = a
			err = l.read(piece, run.off, a)
		}
		if err != nil {
			return err
		}
		done = run.end
	}
	clear(p[done-off:])
	return nil
}

func (s *Stack) start(off, end int64) {
	wanted := map[Source][]Range{}
	s.locate(off, end, func(src Source, r Range) { wanted[src] = append(wanted[src], r) })
	for src, ranges := range wanted {
		src.Start(ranges)
	}
}
