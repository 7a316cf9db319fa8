package layer

import "sync"

// Stack is several layers seen as one. A read costs one search of a merged
// index, however deep the stack. It owns none of its layers.
type Stack struct {
	size    int64
	layers  []Layer
	spans   []span // src is an index of layers
	extents func() []Extent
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
	s.layers = append(s.layers, l)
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

// ReadAt reads each byte from the highest layer that maps it.
func (s *Stack) ReadAt(p []byte, off int64) (int, error) {
	return readWithin(s.size, p, off, s.fill)
}

func (s *Stack) fill(p []byte, off int64) error {
	end := off + int64(len(p))
	done := off
	for spans := overlapping(s.spans, off, end); len(spans) > 0; {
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
		if err := readFull(s.layers[run.src], p[run.off-off:run.end-off], run.off); err != nil {
			return err
		}
		done = run.end
	}
	clear(p[done-off:])
	return nil
}
