// Package pool keeps things made ahead of need, as many as demand has shown to be useful.
//
// Things of one kind are on one shelf. A shelf grows by one for each taker that found
// it empty and that it could have served: a single burst, however large, stocks nothing.
// What has lain untaken for a whole idle period is discarded. An empty pool has no timer.
package pool

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

var (
	takes = promauto.NewCounterVec(prometheus.CounterOpts{
		Name: "aenv_pool_takes_total", Help: "Requests to a pool, by whether it had something.",
	}, []string{"pool", "result"})
	sizes = promauto.NewGaugeVec(prometheus.GaugeOpts{
		Name: "aenv_pool_size", Help: "Things that are ready in a pool.",
	}, []string{"pool"})
)

// Config is how a pool behaves.
type Config[T any] struct {
	Name string
	// Limit bounds the things on all shelves, and Makers those being made at once.
	Limit, Makers int
	Idle          time.Duration
	// Roomy says whether more may be made now.
	Roomy   func() bool
	Discard func(T)
	// Busy is told of background work as it is planned, with 1, and as it ends, with -1.
	Busy func(delta int)
}

// Recipe makes one kind of thing. Release, which may be nil, is called once Make is needed no more.
type Recipe[T any] struct {
	Make    func() (T, error)
	Release func()
}

// Pool is safe for concurrent use.
type Pool[K comparable, T any] struct {
	Config[T]

	mu      sync.Mutex
	closed  bool
	shelves map[K]*shelf[T]
	wanted  int // the sum of the shelves' wants
	making  int
}

type shelf[T any] struct {
	Recipe[T]
	users   int // the pool, while it has the shelf, and each call of Make
	want    int
	items   []*item[T] // oldest first; the last may be unfinished
	armed   bool       // it could have been stocked by now
	due     bool       // it may be restocked
	used    time.Time
	taken   bool // in this idle period
	fewest  int  // items, in this idle period
	cost    time.Duration
	restock *time.Timer
	sweep   *time.Timer
}

type item[T any] struct {
	done    chan struct{}
	thing   T
	err     error
	ready   bool // it is counted in the pool's size
	dropped bool // its maker is to discard it
}

// New returns an empty pool.
func New[K comparable, T any](cfg Config[T]) *Pool[K, T] {
	return &Pool[K, T]{Config: cfg, shelves: map[K]*shelf[T]{}}
}

// Take returns a thing of key's kind, if there is one or one is finished before ctx ends. recipe is called
// only for a kind that is new, under the pool's lock. The caller calls done once the work that it
// needed the thing for is over, so that restocking does not compete with that.
func (p *Pool[K, T]) Take(ctx context.Context, key K, recipe func() Recipe[T]) (thing T, ok bool, done func()) {
	s, it := p.take(key, recipe)
	if it != nil {
		select {
		case <-it.done:
			thing, ok = it.thing, it.err == nil
		case <-ctx.Done():
			p.spawn(func() {
				if <-it.done; it.err == nil {
					p.Discard(it.thing)
				}
			})
		}
	}
	takes.WithLabelValues(p.Name, map[bool]string{true: "hit", false: "miss"}[ok]).Inc()
	start := time.Now()
	return thing, ok, func() { p.restockSoon(key, s, time.Since(start)) }
}

// Has reports whether a thing of key's kind is there, or is being made.
func (p *Pool[K, T]) Has(key K) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.shelves[key] != nil && len(p.shelves[key].items) > 0
}

func (p *Pool[K, T]) take(key K, recipe func() Recipe[T]) (*shelf[T], *item[T]) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || p.Limit == 0 {
		return nil, nil
	}
	s := p.shelves[key]
	if s == nil {
		s = &shelf[T]{Recipe: recipe(), users: 1}
		s.sweep = time.AfterFunc(p.Idle, func() { p.sweep(key, s) })
		p.shelves[key] = s
	} else {
		s.taken = true
	}
	s.used = time.Now()
	if len(s.items) == 0 {
		if s.armed {
			p.growLocked(s)
		}
		return s, nil
	}
	it := s.items[0]
	s.items = slices.Delete(s.items, 0, 1)
	s.fewest = min(s.fewest, len(s.items))
	p.uncountLocked(it)
	return s, it
}

// growLocked takes room from the shelf that was used longest ago, if the pool is full.
func (p *Pool[K, T]) growLocked(s *shelf[T]) {
	if p.wanted == p.Limit {
		var oldest *shelf[T]
		for _, other := range p.shelves {
			if other.want > s.want && (oldest == nil || other.used.Before(oldest.used)) {
				oldest = other
			}
		}
		if oldest == nil {
			return
		}
		p.shrinkLocked(oldest, oldest.want-1)
	}
	s.want++
	p.wanted++
}

func (p *Pool[K, T]) shrinkLocked(s *shelf[T], want int) {
	p.wanted -= s.want - want
	s.want = want
	for len(s.items) > want {
		it := s.items[len(s.items)-1]
		s.items = s.items[:len(s.items)-1]
		if it.dropped = true; it.ready {
			p.uncountLocked(it)
			p.spawn(func() { p.Discard(it.thing) })
		}
	}
}

func (p *Pool[K, T]) uncountLocked(it *item[T]) {
	if it.ready {
		it.ready = false
		sizes.WithLabelValues(p.Name).Dec()
	}
}

func (p *Pool[K, T]) spawn(work func()) {
	p.Busy(1)
	go func() {
		defer p.Busy(-1)
		work()
	}()
}

// restockSoon leaves a taker about as long as a thing takes to make, for its first use of its own.
func (p *Pool[K, T]) restockSoon(key K, s *shelf[T], took time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if s == nil || p.shelves[key] != s || s.restock != nil {
		return
	}
	p.Busy(1)
	s.restock = time.AfterFunc(min(max(s.cost, took), time.Second, p.Idle/4), func() {
		defer p.Busy(-1)
		p.mu.Lock()
		defer p.mu.Unlock()
		s.restock, s.armed, s.due = nil, true, true
		p.restockLocked()
	})
}

// restockLocked starts what makers it may, on the emptiest shelves first.
func (p *Pool[K, T]) restockLocked() {
	for p.making < p.Makers {
		var next *shelf[T]
		for _, s := range p.shelves {
			if s.due = s.due && len(s.items) < s.want; s.due && (next == nil || len(s.items) < len(next.items)) {
				next = s
			}
		}
		if next == nil || !p.Roomy() {
			return
		}
		it := &item[T]{done: make(chan struct{})}
		next.items = append(next.items, it)
		next.users++
		p.making++
		p.spawn(func() { p.make(next, it) })
	}
}

func (p *Pool[K, T]) make(s *shelf[T], it *item[T]) {
	start := time.Now()
	it.thing, it.err = s.Make()
	close(it.done)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.making--
	switch at := slices.Index(s.items, it); {
	case it.err != nil: // a taker will meet the cause, and report it
		if s.due = false; at >= 0 {
			s.items = slices.Delete(s.items, at, at+1)
		}
	case it.dropped:
		p.spawn(func() { p.Discard(it.thing) })
	case at >= 0:
		it.ready, s.cost = true, time.Since(start)
		sizes.WithLabelValues(p.Name).Inc()
	}
	p.releaseLocked(s)
	p.restockLocked()
}

func (p *Pool[K, T]) releaseLocked(s *shelf[T]) {
	if s.users--; s.users == 0 && s.Release != nil {
		p.spawn(s.Release)
	}
}

// sweep ends an idle period.
func (p *Pool[K, T]) sweep(key K, s *shelf[T]) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.shelves[key] != s:
	case !s.taken:
		p.removeLocked(key, s)
	default:
		p.shrinkLocked(s, max(0, s.want-s.fewest))
		s.taken, s.fewest = false, len(s.items)
		s.sweep.Reset(p.Idle)
	}
}

func (p *Pool[K, T]) removeLocked(key K, s *shelf[T]) {
	delete(p.shelves, key)
	s.sweep.Stop()
	if s.restock != nil && s.restock.Stop() {
		p.Busy(-1)
	}
	p.shrinkLocked(s, 0)
	p.releaseLocked(s)
}

// Drop empties the shelves whose keys match, and forgets their demand.
func (p *Pool[K, T]) Drop(match func(K) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for key, s := range p.shelves {
		if match(key) {
			p.removeLocked(key, s)
		}
	}
}

// Drain is Drop for every shelf.
func (p *Pool[K, T]) Drain() { p.Drop(func(K) bool { return true }) }

// Close drains the pool for good.
func (p *Pool[K, T]) Close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.Drain()
}
