package cache

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/layer"
)

const (
	// prefetchers is how many requests one Prefetch has out. No read queues behind them.
	prefetchers = 48
	// prefetchRun keeps short the wait of a read that joins one.
	prefetchRun = 1 << 20 / chunkSize
)

// errand is a request of a prefetch. It is due when the first of its chunks is.
type errand struct {
	span
	source *chunks
	due    int
}

// Prefetch brings in what the ranges of a stack are read from, roughly in their
// order, and returns when that is done or ctx ends. It gives up at the first failure.
func (c *Cache) Prefetch(ctx context.Context, stack *layer.Stack, ranges []layer.Range) {
	s := c.intact()
	if c.resting.Load() {
		return
	}
	missing := map[*chunks]map[int64]int{}
	var kept []uint32
	// More than this would evict its own beginning.
	room := c.cfg.Limit / chunkSize / 4
	for due, r := range ranges {
		if ctx.Err() != nil {
			return
		}
		stack.Locate(r, func(src layer.Source, r layer.Range) {
			f, ours := src.(*chunks)
			for at := spanOf(r); ours && room > 0 && at.first < at.end; at.first++ {
				if s != nil {
					if r, _, ok := s.find(f.key(at.first)); ok {
						if epochOf(s.states[r.slot()].Load()) != c.epoch.Load() {
							kept = append(kept, r.slot())
						}
						continue
					}
				}
				if missing[f] == nil {
					missing[f] = map[int64]int{}
				}
				if _, ok := missing[f][at.first]; !ok {
					missing[f][at.first] = due
					room--
				}
			}
		})
	}
	if s != nil {
		slices.Sort(kept)
		s.advise(slices.Compact(kept), unix.FADV_WILLNEED)
	}
	run(ctx, plan(missing))
}

// plan merges neighbours, across a gap of one chunk too, since a request costs more than that.
func plan(missing map[*chunks]map[int64]int) (errands []errand) {
	for f, due := range missing {
		for i, n := range slices.Sorted(maps.Keys(due)) {
			if i > 0 {
				if last := &errands[len(errands)-1]; n <= last.end+1 && n-last.first < prefetchRun {
					last.end, last.due = n+1, min(last.due, due[n])
					continue
				}
			}
			errands = append(errands, errand{span{n, n + 1}, f, due[n]})
		}
	}
	slices.SortFunc(errands, func(a, b errand) int { return cmp.Or(a.due-b.due, cmp.Compare(a.first, b.first)) })
	return errands
}

func run(ctx context.Context, errands []errand) {
	var group errgroup.Group
	group.SetLimit(prefetchers)
	var failed atomic.Bool
	for _, e := range errands {
		if ctx.Err() != nil || failed.Load() || e.source.cache.resting.Load() {
			break
		}
		group.Go(func() error {
			for n, fl := range e.source.fetch(e.all(), true) {
				if _, err := e.source.await(fl, n, ctx.Done()); err != nil {
					failed.Store(true)
				}
			}
			return nil
		})
	}
	_ = group.Wait() // a read will meet the failure, if it matters
}
