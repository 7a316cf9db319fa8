package layer

import (
	"io/fs"
	"runtime"
	"slices"
	"sync"
	"testing"
)

func TestReplaceWaitsForReadsButDoesNotBlockThem(t *testing.T) {
	l, want := sample()
	old, entered, release := stalled(l)
	var oldClosed, newClosed closeCount
	h := NewHandle(old, &oldClosed)
	var wg sync.WaitGroup
	wg.Go(func() { read(h, 0, 1) })
	<-entered
	wg.Go(func() { check(h.Replace(full(want), &newClosed)) })
	for swapped := false; !swapped; runtime.Gosched() {
		h.mu.RLock()
		swapped = h.current.closer == &newClosed
		h.mu.RUnlock()
	}
	wantBytes(t, h, 0, want)
	if oldClosed.Load() != 0 {
		t.Error("the old backing was closed under a read")
	}
	close(release)
	wg.Wait()
	if !slices.Equal(h.Extents(), full(want).Extents()) {
		t.Error("the extents are not those of the new backing")
	}

	check(h.Close())
	check(h.Close())
	if oldClosed.Load() != 1 || newClosed.Load() != 1 {
		t.Errorf("the backings were closed %d and %d times", oldClosed.Load(), newClosed.Load())
	}
	wantErr(t, errOf(h.ReadAt(make([]byte, 1), 0)), fs.ErrClosed)
}

func TestRefusedReplacementIsClosed(t *testing.T) {
	l, want := sample()
	h := NewHandle(l, nil)
	var refused closeCount
	if h.Replace(NewStack(l.Size()+sectorSize), &refused) == nil {
		t.Fatal("a layer of another size was accepted")
	}
	wantBytes(t, h, 0, want)
	check(h.Close())
	wantErr(t, h.Replace(l, &refused), fs.ErrClosed)
	if refused.Load() != 2 {
		t.Fatalf("%d of 2 refused backings were closed", refused.Load())
	}
}
