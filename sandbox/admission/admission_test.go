package admission

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"agentenv/internal/hostmem"
	"agentenv/sandbox/machine"
	"agentenv/vmm"
)

const mib = 1 << 20

var shape = vmm.Shape{CPUs: 1, MemoryMB: 1024} // whose allowance is 48 MiB

// node is a model of 4000 MiB with a reserve of 100, in a bubble whose clock is fake.
type node struct {
	*Controller
	t       *testing.T
	joined  chan struct{}
	notices chan struct{}
	stop    func()

	mu     sync.Mutex
	other  int64 // used by anything but guests
	mapped int64 // of that
	spare  int64 // of that, what reclaiming frees
	staged int64 // of that, what commits will
	guests []*guest
	reads  int
	least  int64 // that was ever left
	events []string
}

// guest grows at rate, in bytes a second, until it has wants.
type guest struct {
	n                      *node
	name                   string
	has, wants, rate       int64
	at                     time.Time
	cpu                    time.Duration
	held, open, busy, hung bool
	pausable               bool
	cause                  error
	done                   chan struct{}
}

func onNode(t *testing.T, test func(*node)) {
	synctest.Test(t, func(t *testing.T) {
		n := &node{t: t, joined: make(chan struct{}, 1), notices: make(chan struct{}), least: 4000 * mib}
		var err error
		n.Controller, err = New(Config{
			Read: n.read, Notices: n.notices, Joined: n.joined, Guests: n.list, Pausable: n.pausable, Reserve: 100 * mib, QueueTimeout: 30 * time.Second,
			Staged: func() int64 { return get(n, &n.staged) },
			Reclaim: func(context.Context) {
				n.do(func() { n.other, n.spare = n.other-n.spare, 0 })
				n.note("reclaim")
			},
		})
		if err != nil {
			t.Fatal(err)
		}
		n.growth = 4 << 30
		n.Serve()
		ctx, cancel := context.WithCancel(n.t.Context())
		var watching sync.WaitGroup
		watching.Go(func() { n.Watch(ctx) })
		n.stop = func() { cancel(); watching.Wait() }
		defer n.stop()
		test(n)
		if least := get(n, &n.least); least < 0 {
			t.Errorf("the OOM killer would have acted: %d MiB were left; %v", least/mib, get(n, &n.events))
		}
	})
}

// do runs change once the model has caught up with the clock.
func (n *node) do(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, g := range n.guests {
		if elapsed := time.Since(g.at); !g.held && g.cause == nil {
			g.has = min(g.wants, g.has+int64(elapsed.Seconds()*float64(g.rate)))
			if g.busy || g.has < g.wants {
				g.cpu += elapsed
			}
		}
		g.at = time.Now()
	}
	n.least = min(n.least, n.left()+n.mapped)
	change()
}

func get[T any](n *node, field *T) (value T) {
	n.do(func() { value = *field })
	return value
}

func (n *node) left() int64 {
	left := 4000*mib - n.other
	for _, g := range n.guests {
		left -= g.has
	}
	return left
}

// leave has others use all but so many MiB.
func (n *node) leave(mebibytes int64) {
	n.do(func() { n.other += n.left() - mebibytes*mib })
	_ = n.measure() // nothing real is that fast
}

func (n *node) read() (r hostmem.Reading, _ error) {
	n.do(func() {
		n.reads++
		r = hostmem.Reading{Total: 4000 * mib, Available: n.left(), Obtainable: n.left() + n.mapped/2}
	})
	return r, nil
}

func (n *node) list() (guests []Guest) {
	n.do(func() {
		for _, g := range n.guests {
			guests = append(guests, g)
		}
	})
	return guests
}

func (n *node) pausable() map[Guest]Pause {
	pauses := map[Guest]Pause{}
	n.do(func() {
		for _, g := range n.guests {
			if g.pausable {
				pauses[g] = g.pause
			}
		}
	})
	return pauses
}

// note leaves out what has happened before.
func (n *node) note(event string) {
	n.do(func() {
		if !slices.Contains(n.events, event) {
			n.events = append(n.events, event)
		}
	})
}

func (n *node) want(events string) {
	n.t.Helper()
	synctest.Wait()
	if got := strings.Join(get(n, &n.events), ", "); got != events {
		n.t.Fatalf("got %q, want %q", got, events)
	}
}

// add takes sizes in MiB.
func (n *node) add(g guest) *guest {
	g.n, g.at, g.done = n, time.Now(), make(chan struct{})
	g.has, g.wants, g.rate = g.has*mib, max(g.has, g.wants)*mib, g.rate*mib
	n.do(func() { n.guests = append(n.guests, &g) })
	select {
	case n.joined <- struct{}{}:
	default:
	}
	return &g
}

// start notes what becomes of a start.
func (n *node) start(ctx context.Context, name string) {
	go func() {
		started, err := n.Admit(ctx, shape)
		switch {
		case err == nil:
			n.add(guest{name: name, has: 40})
			n.note("start " + name)
			started()
		case errors.Is(err, machine.ErrNoMemory):
			n.note("refuse " + name)
		default:
			n.note("drop " + name)
		}
	}()
	synctest.Wait()
}

func (g *guest) Footprint() (p hostmem.Process, _ error) {
	g.n.do(func() { p = hostmem.Process{Private: g.has, Written: g.has, CPU: g.cpu} })
	return p, nil
}

func (g *guest) Traffic() int64           { return 0 }
func (g *guest) InUse() (bool, time.Time) { return get(g.n, &g.open), time.Time{} }
func (g *guest) Held() bool               { return get(g.n, &g.held) }
func (g *guest) LetGo()                   { g.n.do(func() { g.held = false }) }
func (g *guest) Done() <-chan struct{}    { return g.done }

func (g *guest) Hold() bool {
	g.n.do(func() { g.held = true })
	g.n.note("hold " + g.name)
	return true
}

func (g *guest) End(cause error) {
	g.n.do(func() { g.cause = cause })
	g.n.note("kill " + g.name)
	if !g.hung {
		time.AfterFunc(200*time.Millisecond, g.exit)
	}
}

func (g *guest) exit() {
	g.n.do(func() {
		if i := slices.Index(g.n.guests, g); i >= 0 {
			g.n.guests = slices.Delete(g.n.guests, i, i+1)
			close(g.done)
		}
	})
}

// pause needs the guest's memory twice, and then once until it is durable.
func (g *guest) pause(ctx context.Context, _ time.Time) error {
	g.n.note("pause " + g.name)
	if g.hung {
		<-ctx.Done()
		return ErrNotIdle
	}
	has := get(g.n, &g.has)
	copied, err := g.n.AdmitCapture(ctx, has)
	if err != nil {
		return err
	}
	time.Sleep(100 * time.Millisecond)
	g.n.do(func() { g.n.other += has })
	copied()
	g.exit()
	select {
	case <-time.After(time.Second):
	case <-ctx.Done():
	}
	g.n.do(func() { g.n.other -= has })
	return nil
}

func TestTheLadder(t *testing.T) {
	onNode(t, func(n *node) {
		n.add(guest{name: "old", has: 2000})
		time.Sleep(time.Hour)
		n.add(guest{name: "idle", has: 30, pausable: true})
		n.add(guest{name: "streaming", has: 30, pausable: true, open: true})
		n.add(guest{name: "computing", has: 30, pausable: true, busy: true})
		n.add(guest{name: "too large to pause", has: 400, pausable: true})
		grower := n.add(guest{name: "grower", wants: 1200, rate: 500})
		time.Sleep(10 * time.Second)
		n.want("reclaim")
		if n.Roomy() {
			t.Error("a node that is reclaiming is roomy")
		}
		n.cfg.QueueTimeout = 3 * time.Second
		n.start(n.t.Context(), "late")
		time.Sleep(4 * time.Second)
		n.want("reclaim, refuse late")
		n.do(func() { grower.wants += 150 * mib })
		time.Sleep(20 * time.Second)
		n.want("reclaim, refuse late, pause idle")
		n.do(func() { grower.wants, grower.rate = 4000*mib, 3000*mib })
		time.Sleep(30 * time.Second)
		n.want("reclaim, refuse late, pause idle, hold grower, kill grower")
		if cause := get(n, &grower.cause); !errors.Is(cause, ErrKilled) || !strings.Contains(cause.Error(), "of its 4000 MiB left") ||
			!strings.Contains(cause.Error(), fmt.Sprintf("grown the most: it held %d MiB", grower.has/mib)) {
			t.Errorf("the cause is %v", cause)
		}
		if !n.Roomy() {
			t.Error("the node is not roomy again")
		}
	})
}

func TestReclaimingIsEnough(t *testing.T) {
	onNode(t, func(n *node) {
		n.leave(200)
		n.do(func() { n.spare = 1000 * mib })
		n.start(n.t.Context(), "a")
		time.Sleep(time.Second)
		n.want("reclaim, start a")
	})
}

func TestTheQueueIsInOrder(t *testing.T) {
	onNode(t, func(n *node) {
		n.leave(310)
		gone, leave := context.WithCancel(n.t.Context())
		n.start(n.t.Context(), "a")
		n.start(gone, "b")
		n.start(n.t.Context(), "c")
		time.Sleep(10 * time.Second)
		n.start(n.t.Context(), "d")
		leave()
		n.want("reclaim, drop b")
		for range 2 {
			n.leave(360)
			time.Sleep(5 * time.Second)
		}
		time.Sleep(19 * time.Second)
		n.want("reclaim, drop b, start a, start c")
		time.Sleep(2 * time.Second)
		n.want("reclaim, drop b, start a, start c, refuse d")

		n.start(n.t.Context(), "e")
		n.StopServing()
		synctest.Wait()
		n.start(n.t.Context(), "f")
		n.want("reclaim, drop b, start a, start c, refuse d, refuse e, refuse f")
	})
}

func TestBursts(t *testing.T) {
	// Each start is slow, so that the burst outlasts the queue's timeout.
	for _, c := range []struct{ takes, admitted int64 }{{10, 200}, {40, 92}} {
		onNode(t, func(n *node) {
			var all sync.WaitGroup
			for range 200 {
				all.Go(func() {
					if started, err := n.Admit(n.t.Context(), shape); err == nil {
						time.Sleep(20 * time.Second)
						n.add(guest{wants: c.takes, rate: 40})
						started()
					}
				})
			}
			all.Wait()
			time.Sleep(time.Minute)
			if got, least := int64(len(n.list())), get(n, &n.least)/mib; got != c.admitted || least < 300 {
				t.Errorf("%d guests of %d MiB were admitted, not %d, and left %d MiB", got, c.takes, c.admitted, least)
			}
		})
	}
}

func TestIdleSandboxesMakeWayForTheQueue(t *testing.T) {
	onNode(t, func(n *node) {
		first := n.add(guest{name: "used last", has: 60, pausable: true, open: true})
		n.add(guest{name: "used first", has: 60, pausable: true})
		n.leave(295)
		time.Sleep(time.Minute)
		n.do(func() { first.open = false })
		time.Sleep(time.Minute)
		n.start(n.t.Context(), "a")
		time.Sleep(patience - time.Second)
		n.want("reclaim")
		time.Sleep(time.Minute)
		n.want("reclaim, pause used first, start a")
	})
}

func TestAPauseSparesTheGrower(t *testing.T) {
	onNode(t, func(n *node) {
		for range 10 {
			n.add(guest{name: "idle", has: 15, pausable: true})
		}
		time.Sleep(time.Minute)
		n.leave(1000)
		grower := n.add(guest{name: "grower", wants: 980, rate: 2000})
		time.Sleep(time.Minute)
		n.want("reclaim, hold grower, pause idle")
		if grower.Held() || get(n, &grower.has) != 980*mib {
			t.Error("the grower was not let finish")
		}
	})
}

func TestWhatHangsDoesNotStopTheWatcher(t *testing.T) {
	onNode(t, func(n *node) {
		n.add(guest{name: "stuck", has: 10, pausable: true, hung: true})
		time.Sleep(time.Minute)
		n.add(guest{name: "undying", wants: 4000, rate: 2000, hung: true})
		n.add(guest{name: "next", wants: 4000, rate: 500})
		time.Sleep(maxHold + deathTime + 5*time.Second)
		if got := strings.Join(get(n, &n.events), ", "); !strings.HasSuffix(got, "pause stuck, kill undying, kill next") {
			t.Fatal(got)
		}
	})
}

func TestNoKillWithoutNeed(t *testing.T) {
	onNode(t, func(n *node) {
		n.add(guest{name: "small", has: 10})
		n.add(guest{name: "large", has: 500})
		time.Sleep(time.Hour)
		n.leave(0)
		n.do(func() { n.mapped = 1000 * mib }) // which the kernel can evict
		time.Sleep(time.Minute)
		n.leave(50) // low, but no guest wants more
		n.do(func() { n.mapped = 0 })
		time.Sleep(time.Minute)
		n.want("reclaim")
		n.leave(10)
		time.Sleep(time.Minute)
		n.want("reclaim, kill large")
	})
}

func TestNoKillForWhatStagingWillGiveBack(t *testing.T) {
	onNode(t, func(n *node) {
		n.add(guest{name: "large", has: 500})
		time.Sleep(time.Hour)
		n.do(func() { n.staged = 500 * mib })
		n.leave(90)
		n.add(guest{name: "slow", wants: 10, rate: 1})
		time.Sleep(time.Minute)
		n.want("reclaim, hold slow")
	})
}

func TestACaptureIsNotCountedTwice(t *testing.T) {
	onNode(t, func(n *node) {
		n.leave(1000)
		copied, err := n.AdmitCapture(t.Context(), 800*mib)
		if err != nil {
			t.Fatal(err)
		}
		n.leave(200)
		copied()
		if w := (watcher{Controller: n.Controller}); w.demand().waiting || w.seen.Obtainable != 200*mib || n.CaptureFits(100*mib) {
			t.Errorf("the watcher sees %+v", w.seen)
		}
	})
}

func TestGuestsAreLetGoWhenWatchingEnds(t *testing.T) {
	onNode(t, func(n *node) {
		g := n.add(guest{name: "grower", wants: 3990, rate: 2000})
		time.Sleep(3 * time.Second)
		n.want("reclaim, hold grower")
		if n.stop(); g.Held() {
			t.Error("it is still held")
		}
	})
}

func TestCapturesWaitForMemory(t *testing.T) {
	onNode(t, func(n *node) {
		capture := func(mebibytes int64) (func(), time.Duration, error) {
			ctx, cancel := context.WithTimeout(n.t.Context(), 45*time.Second)
			defer cancel()
			began := time.Now()
			copied, err := n.AdmitCapture(ctx, mebibytes*mib)
			return copied, time.Since(began).Round(time.Second), err
		}
		n.leave(1000)
		copied, took, err := capture(600)
		if err != nil || took > 0 {
			t.Fatalf("the first took %v: %v", took, err)
		}
		if _, took, err := capture(600); !errors.Is(err, machine.ErrNoMemory) || took != 45*time.Second {
			t.Fatalf("one that did not fit beside it took %v: %v", took, err)
		}
		if _, took, err := capture(2100); !errors.Is(err, machine.ErrNoMemory) || took > 0 {
			t.Fatalf("one that could never fit took %v: %v", took, err)
		}
		synctest.Wait() // for the watcher's reading of this instant, which would pass for a later one
		n.leave(400)
		copied()
		time.AfterFunc(5*time.Second, func() { n.leave(1000) })
		if _, took, err := capture(600); err != nil || took != 5*time.Second {
			t.Fatalf("one that waited for the first to be durable took %v: %v", took, err)
		}
	})
}

func TestLooksFollowTheHeadroom(t *testing.T) {
	onNode(t, func(n *node) {
		readsIn := func(d time.Duration, do func()) int {
			synctest.Wait()
			before := get(n, &n.reads)
			do()
			time.Sleep(d)
			synctest.Wait()
			return get(n, &n.reads) - before
		}
		for _, c := range []struct {
			name        string
			over        time.Duration
			do          func()
			least, most int
		}{
			{"starts with room", 0, func() {
				for range 20 {
					started, _ := n.Admit(n.t.Context(), shape)
					started()
				}
			}, 0, 0},
			{"no guest", time.Hour, func() {}, 0, 0},
			{"a guest and room", time.Minute, func() { n.add(guest{}) }, 50, 70},
			{"a notice", 0, func() { n.notices <- struct{}{} }, 1, 1},
			{"a tenth of the room", time.Minute, func() { n.leave(445) }, 500, 700},
			{"the guest goes", time.Minute, func() { n.guests[0].exit() }, 1, 350},
			{"no guest again", time.Hour, func() {}, 0, 0},
		} {
			if got := readsIn(c.over, c.do); got < c.least || got > c.most {
				t.Errorf("%s: %d readings, want %d to %d", c.name, got, c.least, c.most)
			}
		}
	})
}

// Whatever guests do within the rate that is allowed for, memory never runs out and none stays held.
func TestRandomGrowth(t *testing.T) {
	for seed := range uint64(20) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			onNode(t, func(n *node) {
				random := rand.New(rand.NewPCG(seed, 0))
				for i := range 16 {
					if started, err := n.Admit(n.t.Context(), shape); err == nil {
						n.add(guest{name: fmt.Sprint(i), wants: 10 << random.IntN(9), rate: 1 + random.Int64N(250), pausable: random.IntN(2) == 0})
						started()
					}
					time.Sleep(time.Duration(random.IntN(3000)) * time.Millisecond)
				}
				time.Sleep(5 * time.Minute)
				for _, g := range n.list() {
					if g.Held() {
						t.Errorf("%s is still held", g.(*guest).name)
					}
				}
			})
		})
	}
}

func BenchmarkAdmit(b *testing.B) {
	c, err := New(Config{Read: func() (hostmem.Reading, error) { return hostmem.Reading{Available: 1 << 61, Obtainable: 1 << 61}, nil }})
	for err == nil && b.Loop() {
		var started func()
		if started, err = c.Admit(b.Context(), shape); err == nil {
			started()
		}
	}
	if err != nil {
		b.Fatal(err)
	}
}
