package cache

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"agentenv/layer"
)

var errStore = errors.New("the store failed")

// unreliable fails a twentieth of the requests, and damages as many.
func unreliable(seed uint64) fault {
	var mu sync.Mutex
	random := rand.New(rand.NewPCG(seed, 1))
	return func(_ context.Context, p []byte, _ int64) error {
		mu.Lock()
		defer mu.Unlock()
		switch random.IntN(20) {
		case 0:
			return errStore
		case 1:
			p[random.IntN(len(p))] ^= 1 << random.IntN(8)
		}
		return nil
	}
}

func TestNeighbouringMissesAreOneRequest(t *testing.T) {
	c := newCache(t, t.TempDir(), 64<<20)
	r := open(t, c, newRemote(t, "a", noise(1, 4<<20)))
	if requests, fetched := cost(c, func() { must(t, r.try(t, 3<<20, 4096)) }); requests != 1 || fetched > chunkSize {
		t.Errorf("a page took %d requests and %d bytes", requests, fetched)
	}
	wantRequests(t, c, 1, "a read of seven chunks", func() { must(t, r.try(t, 1<<20, 200<<10)) })
}

func TestReadersShareARequest(t *testing.T) {
	c := newCache(t, t.TempDir(), 4<<20)
	r := open(t, c, newRemote(t, "a", noise(1, 1<<20)))
	entered, resume := r.stall()
	wantRequests(t, c, 1, "eight reads of one page", func() {
		var reads []<-chan error
		for range 8 {
			reads = append(reads, background(func() error { return r.try(t, 0, 4096) }))
		}
		within(t, entered, "the request")
		resume()
		for _, done := range reads {
			must(t, within(t, done, "a read"))
		}
	})
}

// stripe shows every fourth 64 KiB of an image.
type stripe struct {
	image
	first int64
}

func (s stripe) Extents() (extents []layer.Extent) {
	for off := s.first << 16; off < s.Size(); off += 4 << 16 {
		extents = append(extents, layer.Extent{Offset: off, Length: 1 << 16})
	}
	return extents
}

func TestAReadAsksAllItsLayersAtOnce(t *testing.T) {
	c, want := newCache(t, t.TempDir(), 16<<20), noise(1, 1<<20)
	var layers []layer.Layer
	var asked []chan struct{}
	var resumes []func()
	for i := range int64(4) {
		var file bytes.Buffer
		packed, err := layer.PackAndKeep(t.Context(), &file, stripe{image{bytes.NewReader(want)}, i}, nil)
		must(t, err)
		r := serving(fmt.Sprint(i), file.Bytes())
		r.Seal = packed.Seal
		layers = append(layers, layer.NewHandle(open(t, c, r).opened.Layer, nil))
		entered, resume := r.stall()
		asked, resumes = append(asked, entered), append(resumes, resume)
	}
	whole := reader{Stack: layer.NewStack(1<<20, layers...), remote: &remote{want: want}}
	wantRequests(t, c, 4, "a read of sixteen pieces of four layers", func() {
		done := background(func() error { return whole.try(t, 0, 1<<20) })
		for _, entered := range asked {
			within(t, entered, "a layer's request")
		}
		for _, resume := range resumes {
			resume()
		}
		must(t, within(t, done, "the read"))
	})
}

func TestOnlyAStreamIsReadAhead(t *testing.T) {
	const size = 16 << 20
	c := newCache(t, t.TempDir(), 1<<30)
	r := open(t, c, newRemote(t, "a", noise(1, size)))
	wantRequests(t, c, 16, "sixteen scattered pages", func() {
		for i := range 16 {
			must(t, r.try(t, i*7%16<<20, 4096))
		}
		r.settle()
	})
	c.Evict("a")
	if _, fetched := cost(c, func() { must(t, r.try(t, 0, 2<<20)); r.settle() }); fetched > r.Object.Size*9/32 {
		t.Errorf("reading an eighth fetched %d bytes of %d", fetched, r.Object.Size)
	}
	c.Evict("a")
	r = open(t, c, r.remote)
	if requests, fetched := cost(c, func() { r.scan(t, 4096) }); requests > size/chunkSize/10 || fetched > r.Object.Size {
		t.Errorf("a scan took %d requests and %d bytes of %d", requests, fetched, r.Object.Size)
	}
}

func TestPrefetchAsksAtOnceAndLeavesNothingToFetch(t *testing.T) {
	c := newCache(t, t.TempDir(), 64<<20)
	r := open(t, c, newRemote(t, "a", noise(1, 8<<20)))
	var ranges []layer.Range
	for i := range int64(16) { // each pair is near enough to be one request
		ranges = append(ranges, layer.Range{Offset: i/2*3%8<<20 + i%2*2*chunkSize, Length: 4096})
	}
	entered, resume := r.stall()
	wantRequests(t, c, 8, "prefetching and reading", func() {
		done := background(func() error { c.Prefetch(t.Context(), r.Stack, ranges); return nil })
		for range 8 {
			within(t, entered, "a request")
		}
		resume()
		must(t, within(t, done, "the prefetch"))
		for _, at := range ranges {
			must(t, r.try(t, int(at.Offset), int(at.Length)))
		}
	})
}

func TestADamagedReplyIsFetchedAgain(t *testing.T) {
	for _, sealed := range []bool{true, false} {
		c, r := newCache(t, t.TempDir(), 4<<20), newRemote(t, "a", noise(1, 1<<20))
		if !sealed {
			r.Seal = layer.Seal{}
		}
		var bad atomic.Int64
		r.set(func(_ context.Context, p []byte, _ int64) error {
			if bad.Add(-1) >= 0 {
				clear(p[len(p)/2:])
			}
			return nil
		})
		bad.Store(attempts - 1)
		opened := open(t, c, r)
		bad.Store(attempts - 1)
		wantRequests(t, c, attempts, "the read", func() { must(t, opened.try(t, 200<<10, 100<<10)) })
	}
}

func TestABadObjectIsAnErrorUntilItIsMended(t *testing.T) {
	good, other := newRemote(t, "a", noise(1, 1<<20)), newRemote(t, "a", noise(2, 1<<20))
	for name, bad := range map[string]struct {
		fault fault
		want  error
	}{
		"missing": {func(context.Context, []byte, int64) error { return fs.ErrNotExist }, fs.ErrNotExist},
		"short":   {func(context.Context, []byte, int64) error { return io.ErrUnexpectedEOF }, io.ErrUnexpectedEOF},
		"zeros":   {func(_ context.Context, p []byte, _ int64) error { clear(p); return nil }, layer.ErrCorrupt},
		"one bit": {func(_ context.Context, p []byte, _ int64) error { p[len(p)/2] ^= 4; return nil }, layer.ErrCorrupt},
		// Its blocks lie where the good one's do, and have the right CRCs.
		"another layer": {func(_ context.Context, p []byte, off int64) error { copy(p, other.file[off:]); return nil }, layer.ErrCorrupt},
	} {
		c := newCache(t, t.TempDir(), 4<<20)
		good.set(bad.fault)
		if _, err := c.Open(t.Context(), good.Object); !errors.Is(err, bad.want) {
			t.Errorf("%s: opening gave %v", name, err)
		}
		good.set(nil)
		r := open(t, c, good)
		good.set(bad.fault)
		if err := r.try(t, 0, 4096); !errors.Is(err, bad.want) {
			t.Errorf("%s: reading gave %v", name, err)
		}
		good.set(nil)
		r.scan(t, 64<<10)
	}
}

func TestAStalledStoreHoldsUpOnlyThoseWhoNeedIt(t *testing.T) {
	c := newCache(t, t.TempDir(), 16<<20)
	stuck, free := open(t, c, newRemote(t, "stuck", noise(1, 8<<20))), open(t, c, newRemote(t, "free", noise(2, 1<<20)))
	must(t, stuck.try(t, 0, 4096))
	entered, resume := stuck.stall()
	defer resume()
	volume, err := layer.NewVolume(stuck.Stack, filepath.Join(t.TempDir(), "head"), 0)
	must(t, err)
	defer volume.Close()
	guest := background(func() error { _, err := volume.ReadAt(make([]byte, 4096), 1<<20); return err })
	within(t, entered, "the guest's request")
	sibling := background(func() error { return stuck.try(t, 1<<20, 4096) })
	ctx, cancel := context.WithCancel(t.Context())
	prefetch := background(func() error { c.Prefetch(ctx, stuck.Stack, []layer.Range{{Length: 8 << 20}}); return nil })
	within(t, entered, "the prefetch's request")

	free.scan(t, 4096)
	must(t, stuck.try(t, 0, 4096))
	cancel()
	must(t, within(t, prefetch, "a cancelled prefetch"))
	volume.Abort()
	if err := within(t, guest, "an aborted read"); !errors.Is(err, layer.ErrAborted) {
		t.Errorf("an aborted read gave %v", err)
	}
	resume()
	must(t, within(t, sibling, "a read that shared the aborted one's request"))

	entered, _ = stuck.stall()
	last := background(func() error { return stuck.try(t, 7<<20, 4096) })
	within(t, entered, "the last request")
	must(t, stuck.opened.Close())
	if err := within(t, last, "a read of a closed layer"); !errors.Is(err, fs.ErrClosed) {
		t.Errorf("a read of a closed layer gave %v", err)
	}
}

func TestAFalseDescriptionAllocatesLittle(t *testing.T) {
	c := newCache(t, t.TempDir(), 4<<20)
	zeros := func(_ context.Context, p []byte, _ int64) error { clear(p); return nil }
	for _, o := range []Object{
		{Size: 1 << 30, Seal: layer.Seal{TailAt: 512}},
		{Size: 1 << 62, Seal: layer.Seal{TailAt: 512}},
		{Size: 1 << 20, Seal: layer.Seal{TailAt: -1}},
		{Size: 1 << 20, Seal: layer.Seal{TailAt: 2 << 20}},
		{Size: 1 << 30},
		{Size: 1 << 62},
		{Size: -1},
	} {
		o.Fetch = zeros
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := c.Open(t.Context(), o)
		runtime.ReadMemStats(&after)
		if n := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, layer.ErrCorrupt) || n > 64<<20 {
			t.Errorf("%d bytes and %+v: %v, after allocating %d", o.Size, o.Seal, err, n)
		}
	}
}

// FuzzLoad gives a cache any index file.
func FuzzLoad(f *testing.F) {
	dir, r := f.TempDir(), newRemote(f, "a", noise(1, 128<<10))
	first := newCache(f, dir, 1<<20)
	open(f, first, r).scan(f, 64<<10)
	must(f, first.Close())
	index, err := os.ReadFile(dir + "/index")
	must(f, err)
	f.Add(index)
	f.Add(append(index[entrySize:len(index):len(index)], index...))
	f.Fuzz(func(t *testing.T, index []byte) {
		must(t, os.WriteFile(dir+"/index", index, 0o600))
		open(t, newCache(t, dir, 1<<20), r).scan(t, 20<<10)
	})
}
