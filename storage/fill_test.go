package storage

import (
	"slices"
	"testing"
	"time"

	"agentenv/internal/testenv"
	"agentenv/layer"
)

func TestAWakingSetIsAnAncestorsStartAndTheCapturesOwnPages(t *testing.T) {
	n := newNode(t)
	want := []layer.Range{{Offset: 5 * tracePage, Length: tracePage}, {Offset: 900 * tracePage, Length: 2 * tracePage}, {Offset: 7 << 20, Length: 1 << 20}}
	check := func(when string) {
		t.Helper()
		v := n.mustAcquire(nil)
		if got := n.wakingSet(v); !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", when, got, want)
		}
		testenv.Must(t, n.release(v))
	}
	ancestor := n.start(1, true)
	n.read(ancestor, 901, 5, 900)
	check("while the ancestor is being recorded")
	n.finish(ancestor, "lower", [2]int64{901, 1}, [2]int64{5, 1}, [2]int64{900, 1})
	testenv.Must(t, n.forget("lower"))
	check("once it has been closed")
}

func TestAnExpectedViewIsKeptUntilItIsUsedDroppedOrLate(t *testing.T) {
	n := newNode(t)
	open := func() int {
		n.mu.Lock()
		defer n.mu.Unlock()
		return len(n.views) + int(n.expected.Load())
	}
	for name, end := range map[string]func(*view){
		"used":    func(v *view) { testenv.Must(t, n.release(n.mustAcquire(v))) },
		"dropped": func(*view) { testenv.Must(t, n.forget("upper")) },
		"late":    func(v *view) { n.expect([]*view{v}, time.Millisecond) },
	} {
		v := n.mustAcquire(nil)
		n.expect([]*view{v}, time.Hour)
		testenv.Must(t, n.release(v))
		if open() != 2 {
			t.Fatalf("%s: the view was not kept", name)
		}
		end(v)
		n.await("the closing of a view that is "+name, func() bool { return open() == 0 })
	}
}

// mustAcquire opens the whole stack for one use, and checks that it is the view want, if that is given.
func (n *node) mustAcquire(want *view) *view {
	v, err := n.acquire(Stack{Size: 8 << 20, Layers: n.stack}, false, false, nil)
	testenv.Must(n.T, err)
	if want != nil && v != want {
		n.Fatal("the view was opened again")
	}
	return v
}
