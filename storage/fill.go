package storage

import (
	"cmp"
	"context"
	"log/slog"
	"path/filepath"
	"slices"
	"time"

	"agentenv/internal/undo"
	"agentenv/layer"
)

// A capture's memory is a new file, of which the kernel has no page. Filling in those that a
// guest needs as it wakes costs a small part of what its faults on them would.
const (
	// wakingBytes is how much of the start of an ancestor's trace is filled in.
	wakingBytes = 24 << 20
	// The pages of the latest captures are those in use. As many captures are filled in as fit changedBytes.
	changedBytes = 24 << 20
	// fillBatch is how much of a trace is put in order of address, to make longer runs.
	fillBatch = 4 << 20
	fillPiece = 256 << 10

	// maxExpected bounds the views that are kept for restores that may not come. Each has one or two of its own.
	maxExpected = 128
)

// ExpectArgs announces a restore that is likely to come.
type ExpectArgs struct {
	AttachArgs
	Within time.Duration
}

// Expect opens the views that a restore will need, and keeps them for a while. It gives
// the memory's path, or nothing if too many restores are expected already.
func (s *service) Expect(args ExpectArgs, memory *string) error {
	if s.views.expected.Load() >= maxExpected {
		return nil
	}
	var held undo.Stack
	views, err := s.views.acquireAll(args.AttachArgs, &held)
	if err == nil {
		*memory = views[0].path
		s.views.expect(views[:], args.Within)
	}
	return cmp.Or(err, held.Run())
}

// ExpectNone closes the views that Expect kept.
func (s *service) ExpectNone(_ Empty, _ *Empty) error {
	return s.views.closeAfter(func() {
		for _, v := range s.views.views {
			s.views.unexpectLocked(v)
		}
	})
}

// Fill caches the pages of an exported memory that a guest needs as it wakes. The caller
// must have looked up its path. Only the first call for a file does anything.
func (s *service) Fill(memory Stack, _ *Empty) error {
	v := s.views.share(keyOf(memory, true))
	if v == nil {
		return nil
	}
	if len(v.layers) > 1 && v.filled.CompareAndSwap(false, true) {
		if err := s.views.fill(v); err != nil {
			slog.Debug("could not fill a memory file, so it is read on demand", "error", err)
		}
	}
	return s.views.release(v)
}

func (t *viewTable) expect(views []*view, within time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, v := range views {
		if v.keep {
			continue
		}
		t.unexpectLocked(v)
		t.expected.Add(1)
		var timer *time.Timer
		timer = time.AfterFunc(within, func() {
			err := t.closeAfter(func() {
				if v.expected == timer {
					t.unexpectLocked(v)
				}
			})
			if err != nil {
				slog.Warn("could not close an idle view", "error", err)
			}
		})
		v.expected = timer
	}
}

func (t *viewTable) unexpectLocked(v *view) {
	if v.expected != nil {
		v.expected.Stop()
		v.expected = nil
		t.expected.Add(-1)
	}
}

// fill stops at the first page that is not on this node: the prefetcher and the guest's faults fetch those.
func (t *viewTable) fill(v *view) error {
	buf := make([]byte, fillPiece)
	for _, r := range t.wakingSet(v) {
		for off, end := r.Offset, min(r.Offset+r.Length, v.stack.Size()); off < end; off += fillPiece {
			p := buf[:min(fillPiece, end-off)]
			if err := v.stack.ReadNear(p, off); err != nil {
				return err
			}
			if known, err := t.fs.Fill(filepath.Base(v.path), off, p); !known || t.alone(v) {
				return err
			}
		}
	}
	return nil
}

// alone reports whether only its filling still wants a view.
func (t *viewTable) alone(v *view) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return v.refs == 1 && v.expected == nil
}

// wakingSet lists a memory's ranges that are worth filling, the soonest needed first.
func (t *viewTable) wakingSet(v *view) (ranges []layer.Range) {
	seen := pageSet{}
	var batch []int64
	add := func(first, count int64) {
		for page := first; page < first+count; page++ {
			if seen.add(page) {
				batch = append(batch, page)
			}
		}
	}
	flush := func() {
		slices.Sort(batch)
		for i, page := range batch {
			if i > 0 && batch[i-1] == page-1 {
				ranges[len(ranges)-1].Length += tracePage
			} else {
				ranges = append(ranges, layer.Range{Offset: page * tracePage, Length: tracePage})
			}
		}
		batch = batch[:0]
	}
	room := int64(wakingBytes / tracePage)
	for _, run := range t.ancestorsTrace(v.layers).Runs {
		add(run[0], min(run[1], room))
		if len(batch) >= fillBatch/tracePage {
			flush()
		}
		if room -= run[1]; room <= 0 {
			break
		}
	}
	room = changedBytes
	for _, l := range slices.Backward(v.parts[1:]) {
		for _, e := range l.Extents() {
			room -= e.Length
		}
		if room < 0 {
			break
		}
		for _, e := range l.Extents() {
			add(e.Offset/tracePage, e.Length/tracePage)
		}
	}
	flush()
	return ranges
}

// ancestorsTrace is that of the nearest layer that has one, on this node or else in the repository.
func (t *viewTable) ancestorsTrace(layers []Layer) trace {
	for _, l := range slices.Backward(layers[:len(layers)-1]) {
		if r, ok := t.tracing.Load(l.Name); ok {
			return r.(*recorder).soFar()
		}
	}
	ctx, cancel := context.WithTimeout(t.layers.ctx, time.Second)
	defer cancel()
	return (&prefetcher{packed: t.layers.packed, layers: layers}).borrow(ctx)
}
