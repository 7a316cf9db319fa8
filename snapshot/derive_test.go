package snapshot

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"agentenv/internal/ident"
	"agentenv/repo"
)

// step counts its runs in made.
func (n *node) step(parent *Snapshot, recipe string, made *atomic.Int32) Step {
	return Step{Recipe: recipe, Make: func() (*Snapshot, error) {
		made.Add(1)
		name := ident.New()
		n.layers.set(func() { n.layers.staged[name] = true })
		return n.Borrow(Manifest{Disk: slices.Concat(parent.Disk, []string{name})}), nil
	}}
}

// chain derives a disk from nothing, and says how many of its steps were run.
func (n *node) chain(fresh bool, recipes ...string) (*Snapshot, int32) {
	var made atomic.Int32
	disk := n.Borrow(Manifest{})
	for _, recipe := range recipes {
		step := n.step(disk, recipe, &made)
		step.Fresh = fresh
		next, _, err := n.Derive(n.t.Context(), disk, step)
		must(n.t, err)
		disk.Release()
		disk = next
	}
	return disk, made.Load()
}

func (n *node) wantRuns(want int32, recipes ...string) *Snapshot {
	n.t.Helper()
	disk, made := n.chain(false, recipes...)
	if made != want {
		n.t.Fatalf("%v ran %d steps, want %d", recipes, made, want)
	}
	return disk
}

func TestDerivedLayersAreSharedWhileInUse(t *testing.T) {
	n := newNode(t)
	ab := n.wantRuns(2, "a", "b")
	n.wantRuns(1, "a", "c").Release()
	n.wantRuns(2, "c", "b").Release() // the same step on another disk
	n.wantRuns(1, "a", "c").Release()

	name := func(key string, disk *Snapshot) {
		kept, err := disk.Keep()
		must(t, errors.Join(err, kept.Durability.Wait(t.Context())))
		n.name(key, kept)
		kept.Release()
		disk.Release()
	}
	name("old", ab)
	newer, _ := n.chain(true, "a", "b")
	name("new", newer)
	n.wantRuns(1, "unkept") // still held when the server stops
	n.restart()

	for _, n := range []*node{n, n.peer()} {
		old, err := n.resolve("old")
		must(t, err)
		again := n.wantRuns(0, "a", "b")
		if !slices.Equal(again.Disk, newer.Disk) {
			t.Fatalf("got %v, want the layers made last, %v", again.Disk, newer.Disk)
		}
		again.Release()
		old.Release()
		n.restart()
	}

	n.name("old", nil)
	n.name("new", nil)
	n.awaitOnly()
	n.wantRuns(2, "a", "b").Release()
	if n.gc(); len(n.list(repo.Derived)) > 0 {
		t.Fatalf("%v are left", n.list(repo.Derived))
	}
}

func TestOneCallerDerivesForAllUnlessItFails(t *testing.T) {
	n := newNode(t)
	nothing := n.Borrow(Manifest{})
	var made, tries, failures atomic.Int32
	good := n.step(nothing, "a", &made)
	var callers sync.WaitGroup
	for range 20 {
		callers.Go(func() {
			_, _, err := n.Derive(t.Context(), nothing, Step{Recipe: "a", Make: func() (*Snapshot, error) {
				if tries.Add(1) <= 3 {
					return nil, errors.New("the registry is down")
				}
				return good.Make()
			}})
			if err != nil {
				failures.Add(1)
			}
		})
	}
	callers.Wait()
	if made.Load() != 1 || failures.Load() != 3 {
		t.Fatalf("it was made %d times, and %d callers failed", made.Load(), failures.Load())
	}
}

func TestAFreshStepBeatsOneDatedByAFastClock(t *testing.T) {
	n := newNode(t)
	stale := n.wantRuns(1, "a")
	n.mu.Lock()
	n.Store.layers[stale.Disk[0]].Origin.At = time.Now().Add(time.Hour)
	n.mu.Unlock()
	fresh, _ := n.chain(true, "a")
	if again := n.wantRuns(0, "a"); !slices.Equal(again.Disk, fresh.Disk) {
		t.Fatalf("got %v, want %v", again.Disk, fresh.Disk)
	}
}

func TestFleetingStepsAreCompacted(t *testing.T) {
	n := newNode(t)
	n.layers.absorb = maxLayers
	disk := n.wantRuns(2, "a", "b")
	for range 3 {
		step := n.step(disk, "write out", new(atomic.Int32))
		step.Fleeting = true
		var err error
		disk, _, err = n.Derive(t.Context(), disk, step)
		must(t, err)
	}
	kept, err := disk.Keep()
	must(t, errors.Join(err, kept.Durability.Wait(t.Context())))
	if got := kept.Compacted().Disk; len(got) != 3 {
		t.Fatalf("got the layers %v", got)
	}
}
