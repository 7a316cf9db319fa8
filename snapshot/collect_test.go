package snapshot

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"agentenv/internal/sleep"
	"agentenv/repo"
)

// TestNodesShareARepository has three nodes capture, name, take and delete at once, beside constant collections.
func TestNodesShareARepository(t *testing.T) {
	first := newNode(t)
	nodes := []*node{first, first.peer(), first.peer()}
	keys := []string{"a", "b", "c"}
	var working, collecting sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	for seed, n := range nodes {
		n.layers.absorb = seed
		collecting.Go(func() {
			for sleep.For(ctx, 30*time.Millisecond) {
				n.stopLingering()
				n.gc()
			}
		})
		working.Go(func() {
			random := rand.New(rand.NewPCG(uint64(seed), 1))
			held := n.add(nil)
			defer func() { held.Release() }()
			for range 80 {
				next, key := (*Snapshot)(nil), keys[random.IntN(len(keys))]
				switch random.IntN(6) {
				case 0:
					n.name(key, nil)
				case 1, 2:
					n.name(key, held)
				case 3:
					next = n.add(held)
				default:
					var err error
					if next, err = n.resolve(key); err != nil {
						t.Error(err)
					}
				}
				if next != nil {
					if err := n.whole(held); err != nil {
						t.Error(err)
					}
					held.Release()
					held = next
				}
			}
		})
	}
	working.Wait()
	stop()
	collecting.Wait()
	for _, n := range nodes {
		must(t, n.Close())
	}

	last := first.peer()
	var named []*Snapshot
	for _, key := range keys {
		snap, err := last.resolve(key)
		if must(t, err); snap != nil {
			must(t, last.whole(snap))
			named = append(named, snap)
		}
	}
	last.gc()
	last.awaitOnly(named...)
}

// unnamed leaves a snapshot that had a name, and that a collection has yet to find.
func unnamed(t *testing.T) (collector, other *node, snap *Snapshot) {
	maker := newNode(t)
	snap = maker.addDurable(nil)
	maker.name("a", snap)
	snap.Release()
	must(t, maker.Close())
	collector, other = maker.peer(), maker.peer()
	for _, n := range []*node{collector, other} {
		n.stop()
		n.upkeep.Wait()
	}
	must(t, maker.repo.Delete(t.Context(), repo.Templates, "a.json"))
	return collector, other, snap
}

func TestAPinAfterTheSurveyIsHeeded(t *testing.T) {
	collector, other, snap := unnamed(t)
	notice, err := collector.postNotice(t.Context())
	must(t, err)
	found, err := collector.survey(t.Context())
	must(t, err)
	taken, err := other.take(snap.ID)
	must(t, err)

	// It stays pinned while the notice is up, since it might have been given a name that the survey has missed.
	taken.Release()
	other.stopLingering()
	if err := other.trim(t.Context()); !errors.Is(err, errCollecting) {
		t.Fatalf("got %v", err)
	}
	var c Collection
	must(t, errors.Join(collector.sweep(t.Context(), notice, found.objects, &c), notice.withdraw(), other.whole(snap)))
	if len(found.pinned) > 0 || c.Freed.Objects != 0 || c.Held.Objects != 3 {
		t.Fatalf("got %+v after the pins %v", c, found.pinned)
	}
	must(t, other.trim(t.Context()))
	if c := collector.gc(); c.Freed.Objects != 3 {
		t.Fatalf("got %+v", c)
	}
}

func TestWhatIsCondemnedIsNotTaken(t *testing.T) {
	collector, other, snap := unnamed(t)
	notice, err := collector.postNotice(t.Context())
	must(t, errors.Join(err, notice.condemn(t.Context(), snap.units())))
	taken := make(chan error, 1)
	go func() {
		_, err := other.take(snap.ID)
		taken <- err
	}()
	for len(other.list(repo.Pins)) == 0 {
		time.Sleep(time.Millisecond)
	}
	time.Sleep(100 * time.Millisecond)
	must(t, errors.Join(collector.repo.Delete(t.Context(), repo.Layers, snap.Memory[0]), notice.acquit(), notice.withdraw()))
	if err := <-taken; !Gone(err) {
		t.Fatalf("a snapshot that was being deleted gave %v", err)
	}
}

func TestADeletionThatFailedStaysCondemned(t *testing.T) {
	collector, other, snap := unnamed(t)
	notice, err := collector.postNotice(t.Context())
	must(t, err)
	// No name so long is valid, so its deletion fails as one that timed out would.
	garbage := []sized{{object: object{repo.Layers, snap.Memory[0]}}, {object: object{repo.Manifests, strings.Repeat("x", 200)}}}
	if collector.sweep(t.Context(), notice, garbage, new(Collection)) == nil {
		t.Fatal("the sweep succeeded")
	}
	must(t, notice.withdraw())
	collector.gc()
	collector.restart()
	if lists, err := posted(t.Context(), other.repo, true); err != nil || len(lists) != 1 {
		t.Fatalf("got the lists %v, %v", lists, err)
	}
}

func TestCollectionsThatOverlapDoNotKeepPinsForEver(t *testing.T) {
	collector, other, snap := unnamed(t)
	taken, err := other.take(snap.ID)
	must(t, err)
	first, err := collector.postNotice(t.Context())
	must(t, err)
	taken.Release()
	other.stopLingering()
	if err := other.trim(t.Context()); !errors.Is(err, errCollecting) {
		t.Fatalf("got %v", err)
	}
	second, err := collector.postNotice(t.Context())
	must(t, errors.Join(err, first.withdraw(), other.trim(t.Context()), second.withdraw()))
	if pins := other.list(repo.Pins); len(pins) > 0 {
		t.Fatalf("%v are left", pins)
	}
}

func TestANameKeepsItsFallbackThroughARestart(t *testing.T) {
	n := newNode(t)
	old := n.addDurable(nil)
	n.name("a", old)
	n.layers.set(func() { n.layers.down = true })
	n.name("a", n.add(nil))
	n.restart()
	next := n.add(nil)
	n.name("a", next)
	if got, err := n.shelf.Read("a"); err != nil || got.Pointer != (Pointer{next.ID, old.ID}) {
		t.Fatalf("got %+v, %v", got, err)
	}
}

func TestANameKeepsItsLastDurableSnapshot(t *testing.T) {
	n := newNode(t)
	old := n.addDurable(nil)
	n.name("a", old)
	old.Release()
	n.layers.set(func() { n.layers.down = true })
	next := n.add(nil)
	n.name("a", next)
	next.Release()

	other := n.peer()
	other.gc()
	must(t, other.whole(old))
	_, err := other.shelf.Update("a", nil, func(*tag) error { return nil }) // it is still the first node's to finish
	must(t, err)
	arrived := make(chan error, 1)
	go func() {
		snap, err := other.resolve("a")
		if err == nil && snap.ID != next.ID {
			err = fmt.Errorf("got %s", snap.ID)
		}
		arrived <- err
	}()
	time.Sleep(50 * time.Millisecond)
	n.layers.set(func() { n.layers.down = false })
	must(t, <-arrived)
	n.awaitOnly(next)
}

func TestUnreadableNamesStopACollection(t *testing.T) {
	collector, _, snap := unnamed(t)
	for _, kind := range []repo.Kind{repo.Templates, repo.Pins} {
		collector.overwrite(kind, "b.json", "{")
		if _, err := collector.Collect(t.Context(), false); err == nil || !strings.Contains(err.Error(), string(kind)+"/b.json") {
			t.Fatalf("got %v", err)
		}
		must(t, errors.Join(collector.whole(snap), collector.repo.Delete(t.Context(), kind, "b.json")))
	}
}

func TestAStoppedNodeKeepsItsPausesUntilForgotten(t *testing.T) {
	gone := newNode(t)
	other := gone.peer()
	paused := gone.addDurable(nil)
	if err := other.ForgetNode(t.Context(), gone.node); !errors.Is(err, ErrNodeInUse) {
		t.Fatalf("got %v", err)
	}
	must(t, gone.Close())
	c := other.gc()
	usage, err := other.Usage(t.Context())
	must(t, errors.Join(err, other.whole(paused)))
	i := slices.IndexFunc(usage.Nodes, func(n NodeUsage) bool { return n.ID == gone.node })
	if c.Held.Objects != 3 || usage.Held != c.Held || usage.Nodes[i].Held != c.Held || !usage.Nodes[i].Stopped {
		t.Fatalf("got %+v and %+v", c, usage)
	}
	must(t, other.ForgetNode(t.Context(), gone.node))
	other.gc()
	other.awaitOnly()
	if gone.open(); gone.Known() || !errors.Is(other.ForgetNode(t.Context(), gone.node), ErrNoSuchNode) {
		t.Fatal("the node is still known")
	}
}

func TestVerifyNamesTheDamageAndWhatItHarms(t *testing.T) {
	n := newNode(t)
	bottom := n.addDurable(nil)
	named, paused := n.addDurable(bottom), n.addDurable(bottom)
	bottom.Release()
	n.name("a", named)
	n.awaitOnly(named, paused)
	verify := func(only ...Choice) (lines []string) {
		got, err := n.Verify(t.Context(), Scope{Owners: map[string]string{"sandbox": paused.ID}, Only: only})
		must(t, err)
		for _, d := range got.Damage {
			lines = append(lines, fmt.Sprint(d.Object, ": ", d.Problem, d.Harms))
		}
		return lines
	}
	if got := verify(); got != nil {
		t.Fatal(got)
	}
	n.overwrite(repo.Layers, bottom.Memory[0], strings.ToUpper(bottom.Memory[0]))
	must(t, n.repo.Delete(t.Context(), repo.States, named.ID))
	want := []string{
		fmt.Sprintf("layers/%s: its checksum is wrong[sandbox tag of %s]", bottom.Memory[0], named.ID),
		fmt.Sprintf("states/%s: it is missing[tag of %s]", named.ID, named.ID),
	}
	if got := verify(); !slices.Equal(got, want) {
		t.Fatalf("got %q, want %q", got, want)
	}
	if got := verify(Choice{"sandbox", func(title string) bool { return title == "sandbox" }}); len(got) != 1 {
		t.Fatal(got)
	}
	if _, err := n.Verify(t.Context(), Scope{Only: []Choice{{"typo", func(string) bool { return false }}}}); !errors.Is(err, ErrNoMatch) {
		t.Fatalf("a name that matches nothing gave %v", err)
	}
}

func TestAClaimKeepsOtherNodesWaiting(t *testing.T) {
	n := newNode(t)
	other := n.peer()
	release, err := n.Claim(t.Context(), "work")
	must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if _, err := other.Claim(ctx, "work"); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v", err)
	}
	release()
	release, err = other.Claim(t.Context(), "work")
	must(t, err)
	release()
}
