package cache

import (
	"bytes"
	"context"
	"io/fs"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"agentenv/internal/testenv"
	"agentenv/layer"
)

var must = testenv.Must

// image is a layer that maps all of its bytes.
type image struct{ *bytes.Reader }

func (i image) Extents() []layer.Extent { return []layer.Extent{{Length: i.Size()}} }

// noise is half as long when it is compressed.
func noise(seed uint64, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(data)
	for i := 0; i < n; i += 512 {
		copy(data[i+256:i+512], data[i:])
	}
	return data
}

// fault may change a reply, or give an error in its place.
type fault func(ctx context.Context, p []byte, off int64) error

// remote is a packed layer in a store that can be made to misbehave.
type remote struct {
	Object
	want, file []byte
	fault      atomic.Pointer[fault]
}

func newRemote(t testing.TB, name string, want []byte) *remote {
	var file bytes.Buffer
	packed, err := layer.PackAndKeep(t.Context(), &file, image{bytes.NewReader(want)}, nil)
	must(t, err)
	r := serving(name, file.Bytes())
	r.want, r.Seal = want, packed.Seal
	return r
}

func serving(name string, file []byte) *remote {
	r := &remote{file: file}
	r.Object = Object{Name: name, Digest: name, Size: int64(len(file)), Fetch: func(ctx context.Context, p []byte, off int64) error {
		if _, err := bytes.NewReader(r.file).ReadAt(p, off); err != nil {
			return err
		}
		if f := r.fault.Load(); f != nil && *f != nil {
			return (*f)(ctx, p, off)
		}
		return nil
	}}
	return r
}

func (r *remote) set(f fault) { r.fault.Store(&f) }

// stall has requests announce themselves, and then wait for resume.
func (r *remote) stall() (entered chan struct{}, resume func()) {
	entered, resumed := make(chan struct{}, 1000), make(chan struct{})
	r.set(func(ctx context.Context, _ []byte, _ int64) error {
		entered <- struct{}{}
		select {
		case <-resumed:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	return entered, sync.OnceFunc(func() { r.set(nil); close(resumed) })
}

func newCache(t testing.TB, dir string, limit int64) *Cache {
	c := New(Config{Dir: dir, Limit: limit})
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

// reader is a remote as a guest would read it.
type reader struct {
	*layer.Stack
	*remote
	opened *Opened
}

func open(t testing.TB, c *Cache, r *remote) reader {
	t.Helper()
	opened, err := c.Open(t.Context(), r.Object)
	must(t, err)
	t.Cleanup(func() { must(t, opened.Close()) })
	return reader{layer.NewStack(opened.Layer.Size(), opened.Layer), r, opened}
}

// try fails the test if the read gives wrong bytes, and returns its error.
func (r reader) try(t testing.TB, off, n int) error {
	t.Helper()
	p := bytes.Repeat([]byte{0xee}, n)
	_, err := r.ReadAt(p, int64(off))
	if err == nil && !bytes.Equal(p, r.want[off:off+n]) {
		t.Errorf("the %d bytes at %d of %s are wrong", n, off, r.Name)
	}
	return err
}

func (r reader) scan(t testing.TB, step int) {
	t.Helper()
	for off := 0; off < len(r.want); off += step {
		must(t, r.try(t, off, min(step, len(r.want)-off)))
	}
}

// settle waits for what is being read ahead.
func (r reader) settle() {
	r.Locate(layer.Range{Length: 1}, func(src layer.Source, _ layer.Range) {
		for f, busy := src.(*chunks), true; busy; time.Sleep(time.Millisecond) {
			f.mu.Lock()
			busy = len(f.flights) > 0
			f.mu.Unlock()
		}
	})
}

// cost returns what the store was asked for during work.
func cost(c *Cache, work func()) (requests, fetched int64) {
	before := c.Stats()
	work()
	after := c.Stats()
	return after.Requests - before.Requests, after.FetchedBytes - before.FetchedBytes
}

func wantRequests(t testing.TB, c *Cache, want int64, what string, work func()) {
	t.Helper()
	if got, _ := cost(c, work); got != want {
		t.Errorf("%s took %d requests, not %d", what, got, want)
	}
}

// onDisk is what du would say.
func onDisk(t testing.TB, dir string) (n int64) {
	must(t, filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			n += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
		return err
	}))
	return n
}

func within[T any](t testing.TB, c <-chan T, what string) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(time.Minute):
		t.Fatalf("still waiting for %s", what)
		panic("unreachable")
	}
}

func background(work func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	return done
}
