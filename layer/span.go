package layer

import (
	"sort"

	"github.com/google/btree"
)

// noPos is the position of a span that has no place in a file.
const noPos = -1

// span is an entry of any index: the virtual range [off, end) and where its
// bytes are. It holds no pointer, so the collector never scans an index.
type span struct {
	off, end int64
	pos      int64 // of the first byte in the file, or noPos
	src      int32 // which layer, in an index over several
	zero     bool
}

func (s span) len() int64 { return s.end - s.off }

// clip returns the part of s within [off, end), which must overlap it.
func (s span) clip(off, end int64) span {
	if off > s.off {
		if s.pos != noPos {
			s.pos += off - s.off
		}
		s.off = off
	}
	s.end = min(s.end, end)
	return s
}

// joins reports whether next carries on exactly where s stops.
func (s span) joins(next span) bool {
	if s.end != next.off || s.src != next.src || s.zero != next.zero {
		return false
	}
	if s.pos == noPos {
		return next.pos == noPos
	}
	return s.pos+s.len() == next.pos
}

// appendSpan adds s to an ascending list, as part of the last entry if it can.
func appendSpan(spans []span, s span) []span {
	if n := len(spans); n > 0 && spans[n-1].joins(s) {
		spans[n-1].end = s.end
		return spans
	}
	return append(spans, s)
}

// overlapping returns the entries of an ascending list that touch [off, end).
func overlapping(spans []span, off, end int64) []span {
	spans = spans[sort.Search(len(spans), func(i int) bool { return spans[i].end > off }):]
	n := 0
	for n < len(spans) && spans[n].off < end {
		n++
	}
	return spans[:n]
}

// extentsOf describes spans without saying where their bytes are.
func extentsOf(spans []span) []Extent {
	extents := make([]Extent, 0, len(spans))
	for _, s := range spans {
		if n := len(extents); n > 0 {
			if last := &extents[n-1]; last.Offset+last.Length == s.off && last.Zero == s.zero {
				last.Length += s.len()
				continue
			}
		}
		extents = append(extents, Extent{Offset: s.off, Length: s.len(), Zero: s.zero})
	}
	return extents
}

// spanTree is an index that changes. Its spans are disjoint and keyed by their end.
type spanTree struct{ *btree.BTreeG[span] }

func newSpanTree() spanTree {
	const degree = 16
	return spanTree{btree.NewG(degree, func(a, b span) bool { return a.end < b.end })}
}

// next returns the first span that ends after off.
func (t spanTree) next(off int64) (s span, ok bool) {
	t.AscendGreaterOrEqual(span{end: off + 1}, func(found span) bool {
		s, ok = found, true
		return false
	})
	return s, ok
}

// at returns the longest start of [off, end) that is one span, or one gap.
func (t spanTree) at(off, end int64) (s span, mapped bool) {
	s, ok := t.next(off)
	if ok && s.off <= off {
		return s.clip(off, end), true
	}
	if ok {
		end = min(end, s.off)
	}
	return span{off: off, end: end, pos: noPos}, false
}

// set puts s in place of whatever it overlaps.
func (t spanTree) set(s span) {
	for old, ok := t.next(s.off); ok && old.off < s.end; old, ok = t.next(s.off) {
		t.Delete(old)
		if old.off < s.off {
			t.ReplaceOrInsert(old.clip(old.off, s.off))
		}
		if old.end > s.end {
			t.ReplaceOrInsert(old.clip(s.end, old.end))
		}
	}
	if before, ok := t.Get(span{end: s.off}); ok && before.joins(s) {
		t.Delete(before)
		s.off, s.pos = before.off, before.pos
	}
	if after, ok := t.next(s.end); ok && s.joins(after) {
		s.end = after.end // the same key, so s replaces it
	}
	t.ReplaceOrInsert(s)
}
