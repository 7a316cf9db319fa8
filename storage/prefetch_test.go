package storage

import (
	"bytes"
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"agentenv/internal/format"
	"agentenv/internal/fsutil"
	"agentenv/internal/testenv"
	"agentenv/layer"
	"agentenv/repo"
)

// node has views, and a repository with two layers. The upper shows only in the last MiB.
type node struct {
	*testing.T
	*viewTable
	store  *repo.Repo
	stack  []Layer
	stored []byte
}

type part struct {
	*bytes.Reader
	layer.Extent
}

func (p part) Extents() []layer.Extent { return []layer.Extent{p.Extent} }

func newNode(t *testing.T) *node {
	table, store := newTable(t)
	n := &node{T: t, viewTable: &viewTable{layers: table, views: map[viewKey]*view{}}, store: store, stored: make([]byte, 8<<20)}
	t.Cleanup(n.prefetching.Wait)
	_, _ = rand.NewChaCha8([32]byte{}).Read(n.stored)
	for i, e := range []layer.Extent{{Length: 7 << 20}, {Offset: 7 << 20, Length: 1 << 20}} {
		name := []string{"lower", "upper"}[i]
		stored, err := table.packed.put(t.Context(), name, part{bytes.NewReader(n.stored), e})
		testenv.Must(t, err)
		if described, err := table.packed.describe(t.Context(), name); err != nil || described != stored {
			t.Fatalf("%+v is described as %+v: %v", stored, described, err)
		}
		n.stack = append(n.stack, Layer{name, stored})
	}
	return n
}

// start opens a stack as a node would that has nothing of it.
func (n *node) start(depth int, traced bool) *view {
	for _, l := range n.stack {
		testenv.Must(n.T, n.forget(l.Name))
		n.layers.packed.evict(l.Name)
	}
	v, err := n.acquire(Stack{Size: 8 << 20, Layers: n.stack[:depth], Traced: traced}, false, true, new(atomic.Int64))
	testenv.Must(n.T, err)
	return v
}

func (n *node) read(v *view, pages ...int64) {
	for _, page := range pages {
		p := make([]byte, tracePage)
		if _, err := v.stack.ReadAt(p, page*tracePage); err != nil || !bytes.Equal(p, n.stored[page*tracePage:][:tracePage]) {
			n.Fatalf("page %d is wrong: %v", page, err)
		}
	}
}

func (n *node) await(what string, done func() bool) {
	n.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			n.Fatalf("still waiting for %s", what)
		}
	}
}

func (n *node) finish(v *view, name string, want ...[2]int64) {
	n.Helper()
	testenv.Must(n.T, n.release(v))
	n.await("the trace", func() bool {
		data, _ := n.store.Read(n.Context(), repo.Traces, name)
		t, _ := parseTrace(data)
		return slices.Equal(t.Runs, want)
	})
}

// awaitCached waits for pages that nothing has read.
func (n *node) awaitCached(v *view, pages ...int64) {
	n.Helper()
	for _, page := range pages {
		v.stack.Locate(layer.Range{Offset: page * tracePage, Length: tracePage}, func(src layer.Source, r layer.Range) {
			n.await("a prefetch", func() bool {
				return src.Read(make([]byte, r.Length), r.Offset, layer.Access{Reach: layer.ReachDisk}) == nil
			})
		})
	}
}

func TestAStartIsRecordedAndFetchedAheadOfTheNext(t *testing.T) {
	n := newNode(t)
	v := n.start(1, true)
	n.read(v, 900, 901, 5, 900, 400)
	n.finish(v, "lower", [2]int64{900, 2}, [2]int64{5, 1}, [2]int64{400, 1})

	before := n.layers.packed.cache.Stats()
	v = n.start(1, true)
	n.awaitCached(v, 900, 901, 5, 400)
	if fetched := n.layers.packed.cache.Stats().FetchedBytes - before.FetchedBytes; fetched > 5*layer.ChunkSize {
		t.Errorf("%d bytes were fetched for four pages", fetched)
	}
	n.read(v, 5, 700)
	n.finish(v, "lower", [2]int64{5, 1}, [2]int64{700, 1})

	v = n.start(2, true)
	n.awaitCached(v, 5, 700)
	n.read(v, 2000)
	n.finish(v, "upper", [2]int64{2000, 1})
}

func TestAPrivateCaptureBorrowsATraceOnlyWhenItIsCold(t *testing.T) {
	n := newNode(t)
	v := n.start(1, true)
	n.read(v, 900)
	n.finish(v, "lower", [2]int64{900, 1})

	v = n.start(2, false)
	n.awaitCached(v, 900)
	n.read(v, 2000)
	testenv.Must(t, n.release(v))
	n.prefetching.Wait() // for ever, if it were recording
	if _, err := n.store.Stat(t.Context(), repo.Traces, "upper"); err == nil {
		t.Error("it left a trace")
	}
	if n.startPrefetcher(Stack{Layers: n.stack}, nil) != nil {
		t.Error("it looks for a trace though it is cached")
	}
}

func TestADamagedTraceIsReplaced(t *testing.T) {
	n := newNode(t)
	_, err := n.store.Put(t.Context(), repo.Traces, "lower", fsutil.Bytes([]byte(`{"version":1,"runs":[[3,`)))
	testenv.Must(t, err)
	v := n.start(1, true)
	n.read(v, 3)
	n.finish(v, "lower", [2]int64{3, 1})
}

func TestANewerTraceIsKept(t *testing.T) {
	n, newer := newNode(t), format.Mark(traceVersion+1)
	_, err := n.store.Put(t.Context(), repo.Traces, "lower", fsutil.Bytes(newer))
	testenv.Must(t, err)
	v := n.start(1, true)
	n.read(v, 3)
	testenv.Must(t, n.release(v))
	n.prefetching.Wait() // for ever, if it were recording
	if data, err := n.store.Read(t.Context(), repo.Traces, "lower"); string(data) != string(newer) {
		t.Fatalf("it holds %q, %v", data, err)
	}
}

func TestAViewClosesWhileItsPrefetchIsStalled(t *testing.T) {
	n := newNode(t)
	v := n.start(1, true)
	n.read(v, 900)
	n.finish(v, "lower", [2]int64{900, 1})

	stalled := make(chan struct{})
	n.stack[0].Source = Source{Repository: "elsewhere"}
	n.layers.packed.registries = func(Source, int64) (func(context.Context, []byte, int64) error, error) {
		return func(ctx context.Context, p []byte, off int64) error {
			if off >= n.stack[0].Seal.TailAt {
				return n.store.ReadAt(ctx, repo.Layers, "lower", p, off)
			}
			close(stalled)
			<-ctx.Done()
			return ctx.Err()
		}, nil
	}
	v = n.start(1, true)
	<-stalled
	testenv.Must(t, n.release(v))
	testenv.Must(t, n.forget("lower"))
	if len(n.layers.entries) != 0 {
		t.Error("the layer is still open")
	}
}

func TestAShortStartLeavesALongOnesTrace(t *testing.T) {
	old, r := trace{Runs: [][2]int64{{0, 1000}}}, newRecorder(new(atomic.Int64))
	r.see(layer.Range{Offset: 900 * tracePage, Length: 150 * tracePage})
	if _, better := r.improve(old); better {
		t.Error("50 new pages replace 1000")
	}
	r.see(layer.Range{Offset: 900 * tracePage, Length: 200 * tracePage})
	if _, better := r.improve(old); !better {
		t.Error("100 new pages are not worth recording")
	}
}

func TestTheLargestTracesCanBeRead(t *testing.T) {
	for _, length := range []int64{tracePage, 2 * tracePage, 1 << 20} {
		r := newRecorder(new(atomic.Int64))
		for off := DiskSize - length; off > DiskSize-2<<30; off -= 2 * length {
			r.see(layer.Range{Offset: off, Length: length})
		}
		recorded, _ := r.improve(trace{})
		data, err := format.Seal(recorded)
		testenv.Must(t, err)
		if got, err := parseTrace(data); err != nil || len(got.Runs) != maxTraceRuns && r.count != maxTracePages {
			t.Errorf("reads of %d bytes make %d runs of %d pages: %v", length, len(got.Runs), r.count, err)
		}
	}
}

func TestARecordingEnds(t *testing.T) {
	for busy, want := range map[time.Duration]time.Duration{0: leastWindow, time.Minute: time.Minute + quietEnds, time.Hour: mostWindow} {
		var w window
		for !w.closesAfter(time.Second, int64(min(w.age+time.Second, busy)/time.Second)) {
			continue
		}
		if w.age != want {
			t.Errorf("a guest that reads for %v is recorded for %v", busy, w.age)
		}
	}
}

func FuzzParseTrace(f *testing.F) {
	f.Add(int64(3), int64(4), uint16(1))
	f.Add(int64(-1), int64(1), uint16(1))
	f.Add(int64(1<<62), int64(1), uint16(1))
	f.Add(int64(0), int64(1<<62), uint16(2))
	f.Add(int64(0), int64(1), uint16(maxTraceRuns+1))
	f.Fuzz(func(t *testing.T, first, pages int64, runs uint16) {
		data, err := format.Seal(trace{traceVersion, slices.Repeat([][2]int64{{first, pages}}, int(runs))})
		testenv.Must(t, err)
		parsed, err := parseTrace(data)
		if err != nil && !strings.Contains(err.Error(), "out of range") && len(data) <= maxTraceBytes {
			t.Fatal(err)
		}
		var total int64
		for i, r := range parsed.ranges() {
			if total += r.Length; i == maxTraceRuns || r.Offset < 0 || r.Length <= 0 || r.Offset+r.Length < 0 || total > maxTracePages*tracePage {
				t.Fatalf("it accepts %+v as run %d", r, i)
			}
		}
	})
}
