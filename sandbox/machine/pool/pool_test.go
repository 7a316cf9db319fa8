package pool

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const (
	makeTime = 10 * time.Millisecond
	idle     = time.Minute
)

type thing struct {
	kind string
	gone atomic.Bool
}

type rig struct {
	*Pool[string, *thing]
	t                       *testing.T
	alive, made, held, busy atomic.Int64
	tight, broken           atomic.Bool
}

// run gives test a pool on a simulated clock, and then checks that the pool leaves nothing.
func run(t *testing.T, limit int, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t}
		r.Pool = New[string](Config[*thing]{
			Name: "test", Limit: limit, Makers: 2, Idle: idle, Discard: r.end,
			Roomy: func() bool { return !r.tight.Load() }, Busy: func(delta int) { r.busy.Add(int64(delta)) },
		})
		test(r)
		time.Sleep(2*idle + time.Second)
		r.expect("things left", r.alive.Load(), 0)
		r.expect("recipes held", r.held.Load(), 0)
		r.expect("work under way", r.busy.Load(), 0)
		r.expect("shelves, each with a timer", int64(len(r.shelves)+r.wanted), 0)
	})
}

func (r *rig) expect(what string, got, want int64) {
	r.t.Helper()
	if got != want {
		r.t.Fatalf("%s: got %d, want %d", what, got, want)
	}
}

func (r *rig) end(it *thing) {
	if it.gone.Swap(true) {
		r.t.Error("a thing had two owners")
	}
	r.alive.Add(-1)
}

// burst has count takers come at once, and returns how many the pool served.
func (r *rig) burst(kind string, count int) int64 {
	var hits atomic.Int64
	var takers sync.WaitGroup
	for range count {
		takers.Go(func() {
			ctx, cancel := context.WithTimeout(r.t.Context(), makeTime/2)
			defer cancel()
			it, ok, done := r.Take(ctx, kind, func() Recipe[*thing] { return r.recipe(kind) })
			defer done()
			if !ok {
				time.Sleep(makeTime)
				return
			}
			if it.kind != kind {
				r.t.Errorf("asked for %s and got %s", kind, it.kind)
			}
			r.end(it)
			hits.Add(1)
		})
	}
	takers.Wait()
	return hits.Load()
}

func (r *rig) recipe(kind string) Recipe[*thing] {
	var released atomic.Bool
	r.held.Add(1)
	return Recipe[*thing]{
		Release: func() { released.Store(true); r.held.Add(-1) },
		Make: func() (*thing, error) {
			time.Sleep(makeTime)
			if released.Load() {
				r.t.Error("a recipe was released while it was in use")
			}
			if r.made.Add(1); r.broken.Load() {
				return nil, errors.New("broken")
			}
			r.alive.Add(1)
			return &thing{kind: kind}, nil
		},
	}
}

// rested is burst, and then time for restocking.
func (r *rig) rested(kind string, count int) int64 {
	defer time.Sleep(time.Second)
	return r.burst(kind, count)
}

func TestFollowsDemand(t *testing.T) {
	run(t, 8, func(r *rig) {
		r.rested("a", 16)
		r.expect("made for one burst", r.made.Load(), 0)
		r.rested("a", 5)
		r.expect("stock after a second", r.alive.Load(), 5)
		r.expect("hits", r.rested("a", 20), 5)
		r.expect("stock at the limit", r.alive.Load(), 8)
		for range 30 {
			r.expect("hits of a trickle", r.burst("a", 1), 1)
			time.Sleep(5 * time.Second)
		}
		r.expect("stock for a trickle", r.alive.Load(), 1)
	})
}

func TestKindsShareTheLimit(t *testing.T) {
	run(t, 8, func(r *rig) {
		for _, kind := range []string{"a", "a", "b", "b"} {
			r.rested(kind, 8)
		}
		r.expect("stock", r.alive.Load(), 8)
		r.expect("hits of the newer kind", r.burst("b", 4), 4)
		r.Drop(func(kind string) bool { return kind == "b" })
		time.Sleep(time.Second)
		r.expect("stock of the other", r.alive.Load(), 4)
	})
}

func TestMakesNothingInVain(t *testing.T) {
	run(t, 8, func(r *rig) {
		r.tight.Store(true)
		r.rested("a", 1)
		r.rested("a", 8)
		r.expect("made without room", r.made.Load(), 0)
		r.tight.Store(false)
		r.broken.Store(true)
		r.expect("hits", r.rested("a", 1), 0)
		r.expect("tries of a recipe that fails", r.made.Load(), int64(r.Makers))
	})
	run(t, 0, func(r *rig) {
		for range 3 {
			r.rested("a", 2)
		}
		r.expect("made with no limit to fill", r.made.Load(), 0)
	})
}

func TestEachThingHasOneOwner(t *testing.T) {
	for seed := range uint64(50) {
		run(t, 6, func(r *rig) {
			random := rand.New(rand.NewPCG(seed, 0))
			var bursts sync.WaitGroup
			for range 200 {
				kind, count := string(rune('a'+random.IntN(3))), 1+random.IntN(4)
				switch random.IntN(20) {
				case 0:
					r.Drop(func(k string) bool { return k == kind })
				case 1:
					r.broken.Store(random.IntN(3) == 0)
				default:
					bursts.Go(func() { r.burst(kind, count) })
				}
				time.Sleep(time.Duration(random.Int64N(int64(3 * makeTime))))
				if synctest.Wait(); r.alive.Load() > 6 {
					t.Fatalf("seed %d: %d things are kept", seed, r.alive.Load())
				}
			}
			if seed%2 == 0 {
				r.Close()
			}
			bursts.Wait()
		})
	}
}
