package cache

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync"

	"agentenv/layer"
)

// MaxWant is the most bytes that a Want stands for.
const MaxWant = stripeRun * chunkSize

// Want is what one node asks of another: chunks of a layer, from First on. It has all that
// is needed to fetch them, so an owner holds no index for the layers that only others read.
type Want struct {
	Layer string `json:"layer"`
	First int64  `json:"first"`
	// One of these is set.
	Piece *layer.Piece `json:"piece,omitempty"`
	Tail  *TailWant    `json:"tail,omitempty"`
}

// TailWant asks for a stripe of a layer's index.
type TailWant struct {
	Seal layer.Seal `json:"seal"`
	Size int64      `json:"size"` // of the layer
	// Afresh has it read from the store again.
	Afresh bool `json:"afresh,omitempty"`
}

var errWant = errors.New("no layer has such chunks")

// Length is that of the bytes which are wanted. It fails if w makes no sense.
func (w Want) Length() (n int64, err error) {
	switch {
	case w.First < 0 || w.First > math.MaxUint32-stripeRun || (w.Piece == nil) == (w.Tail == nil):
	case w.Piece != nil:
		n = w.Piece.Length
	case w.Tail.Seal.Check(w.Tail.Size) == nil:
		n = min(w.Tail.Size-w.Tail.Seal.TailAt-w.First*chunkSize, MaxWant)
	}
	if n <= 0 || n > MaxWant {
		return 0, errWant
	}
	return n, nil
}

// Lend answers a peer from the cache, or else with what fetch reads of the layer in the store.
// It never asks another peer, and leaves no chunk looking more used than it was.
func (c *Cache) Lend(ctx context.Context, w Want, fetch func(ctx context.Context, p []byte, off int64) error) ([]byte, error) {
	length, err := w.Length()
	if err != nil {
		return nil, err
	}
	fl := &flight{span: span{w.First, w.First + chunksIn(length)}}
	f := &chunks{cache: c, object: Object{Name: w.Layer, Fetch: fetch}, name: hashOf(w.Layer)}
	if t := w.Tail; t != nil {
		f.digest, f.format = hashOf(tailDigest(t.Seal)), verbatim{t.Seal.TailAt, t.Size}
		if t.Afresh {
			f.forget(fl.span)
		}
	} else {
		x, err := w.Piece.Index()
		if err != nil {
			return nil, err
		}
		f.format = shifted{x, w.First}
	}
	f.length = f.format.Length()
	f.supply(ctx, fl, forPeer)
	return fl.data, cmp.Or(fl.errs...)
}

// shifted is the format of a piece that starts at the chunk first.
type shifted struct {
	x     *layer.Index
	first int64
}

func (s shifted) Length() int64                       { return s.first*chunkSize + s.x.Length() }
func (s shifted) Stored(first, end int64) layer.Range { return s.x.Stored(first-s.first, end-s.first) }
func (s shifted) Sum(n int64) []byte                  { return s.x.Sum(n - s.first) }
func (s shifted) Matches(n int64, data []byte) bool   { return s.x.Matches(n-s.first, data) }

func (s shifted) Decode(dst []byte, n int64, stored []byte, at int64) error {
	return s.x.Decode(dst, n-s.first, stored, at)
}

// supplies is the requests to the store that this node's readers and its peers' share.
type supplies struct {
	mu      sync.Mutex
	flights map[key]*flight
}

// supply fills a flight from the cache and the store. A chunk is fetched once, however many ask for it.
func (f *chunks) supply(ctx context.Context, fl *flight, why purpose) {
	f.allocate(fl)
	for missing := fl.all(); len(missing) > 0; {
		var absent []int64
		for _, n := range missing {
			if !f.copyKept(n, fl.chunk(n)) {
				absent = append(absent, n)
			}
		}
		set, started := f.claim(absent)
		var fetching sync.WaitGroup
		mine := map[*flight]bool{}
		for _, from := range started {
			mine[from] = true
			fetching.Go(func() { f.fetchClaimed(ctx, from, why) })
		}
		fetching.Wait()
		missing = nil
		for _, n := range absent {
			from := set[n]
			if from != nil && !mine[from] {
				select {
				case <-from.done:
				case <-ctx.Done():
					fl.errs[n-fl.first] = context.Cause(ctx)
					continue
				}
			}
			switch {
			case mine[from]:
				if fl.errs[n-fl.first] = from.errs[n-from.first]; fl.errs[n-fl.first] == nil {
					copy(fl.chunk(n), from.chunk(n))
				}
			case from != nil && from.errs[n-from.first] == nil && len(from.chunk(n)) == len(fl.chunk(n)):
				copy(fl.chunk(n), from.chunk(n))
			default: // it has just been kept, or whoever was fetching it has failed or given up
				missing = append(missing, n)
			}
		}
	}
}

// claim finds or makes a flight for each chunk that is not kept. The caller must fetch those that are started.
func (f *chunks) claim(wanted []int64) (set flightSet, started []*flight) {
	all, s := &f.cache.supplies, f.cache.slab.Load()
	set = flightSet{}
	var last *flight
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, n := range wanted {
		k := f.key(n)
		if fl := all.flights[k]; fl != nil {
			set[n] = fl
			continue
		}
		if s != nil {
			if _, _, kept := s.find(k); kept {
				continue
			}
		}
		if last == nil || last.end != n {
			last = &flight{span: span{first: n}, done: make(chan struct{})}
			started = append(started, last)
		}
		last.end, all.flights[k], set[n] = n+1, last, last
	}
	return set, started
}

func (f *chunks) fetchClaimed(ctx context.Context, fl *flight, why purpose) {
	f.download(ctx, fl)
	f.keep(fl, why)
	all := &f.cache.supplies
	all.mu.Lock()
	for n := fl.first; n < fl.end; n++ {
		delete(all.flights, f.key(n))
	}
	all.mu.Unlock()
	close(fl.done)
}

// copyKept reads a whole chunk from its slot and verifies it, and does not count that as a use.
func (f *chunks) copyKept(n int64, data []byte) bool {
	s := f.cache.slab.Load()
	if s == nil {
		return false
	}
	r, e, ok := s.find(f.key(n))
	if !ok || !f.readSlot(s, r, e, n, data, layer.ReachDisk) {
		return false
	}
	if state, ok := s.stateOf(r); ok && !verifiedLately(state, f.cache.epoch.Load(), false) {
		s.readOnce(r)
	}
	return true
}
