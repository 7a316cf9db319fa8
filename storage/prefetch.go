package storage

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/format"
	"agentenv/internal/fsutil"
	"agentenv/layer"
	"agentenv/repo"
)

const (
	// A start is recorded for leastWindow, and then until it has read nothing new for quietEnds.
	// Only the time in which a VM has the view counts.
	leastWindow = 15 * time.Second
	quietEnds   = 5 * time.Second
	mostWindow  = 2 * time.Minute

	// staleAfter is how long a view must have been idle for the cache to be asked again for its trace.
	staleAfter = time.Minute
	// borrowDepth is how far down a stack with no trace of its own looks for one.
	borrowDepth = 8
)

// prefetcher fetches ahead what the last start on a view's stack read, and records what
// this one reads. Only the start that opens a view shows all of that: later ones find
// its pages in the kernel. Nothing waits for a prefetcher, and its failures harm no read.
type prefetcher struct {
	packed *packedLayers
	layers []Layer
	record *recorder // nil unless the stack is likely to be started again

	stack  chan *layer.Stack
	idle   atomic.Pointer[time.Time] // since when no VM has had the view
	left   chan struct{}
	wanted chan struct{} // a VM has come to a view that was long idle
	stop   func()        // returns once nothing is reading the stack
}

// startPrefetcher looks for a trace while the layers are being opened. It returns nil if
// there is nothing to do, as for a capture that this node has lately made for one use.
func (t *viewTable) startPrefetcher(s Stack, progress *atomic.Int64) *prefetcher {
	if len(s.Layers) == 0 {
		return nil
	}
	p := &prefetcher{
		packed: t.layers.packed, layers: s.Layers,
		stack: make(chan *layer.Stack, 1), left: make(chan struct{}, 1), wanted: make(chan struct{}, 1),
	}
	if s.Traced {
		p.record = newRecorder(progress)
	} else if top := p.top(); !top.Durable() || p.packed.cache.Has(top.Name) {
		return nil
	}
	ctx, cancel := context.WithCancel(t.layers.ctx)
	done := make(chan struct{})
	record := p.record
	if record != nil {
		t.tracing.Store(p.top().Name, record)
	}
	p.stop = func() {
		t.tracing.CompareAndDelete(p.top().Name, record)
		cancel()
		<-done
	}
	t.prefetching.Go(func() {
		defer close(done)
		p.run(ctx)
	})
	return p
}

func (p *prefetcher) top() Layer { return p.layers[len(p.layers)-1] }

// opened must come before the first read of stack.
func (p *prefetcher) opened(stack *layer.Stack) {
	if p.record != nil {
		stack.Watch(p.record.see)
	}
	p.stack <- stack
}

// leave says that the view's last VM has gone, and enter that another has come.
func (p *prefetcher) leave() {
	p.idle.Store(new(time.Now()))
	notify(p.left)
}

func (p *prefetcher) enter() {
	if since := p.idle.Swap(nil); since != nil && time.Since(*since) > staleAfter {
		notify(p.wanted)
	}
}

func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (p *prefetcher) run(ctx context.Context) {
	own, err := p.load(ctx, p.top().Name)
	hint := own
	if errors.Is(err, fs.ErrNotExist) {
		hint = p.borrow(ctx)
	}
	var stack *layer.Stack
	select {
	case stack = <-p.stack:
	case <-ctx.Done():
		return
	}
	p.packed.cache.Prefetch(ctx, stack, hint.ranges())
	if errors.Is(err, format.ErrNewer) { // which ours must not replace
		stack.Watch(nil)
		return
	}
	if p.record == nil {
		return
	}
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for w := (window{}); ; {
		select {
		case <-p.wanted:
			p.packed.cache.Prefetch(ctx, stack, own.ranges())
		case <-p.left:
			own = p.save(ctx, own)
		case <-tick.C:
			if p.idle.Load() == nil && w.closesAfter(time.Second, p.record.progress.Load()) {
				tick.Stop()
				stack.Watch(nil)
				own, p.record = p.save(ctx, own), nil
			}
		case <-ctx.Done():
			return
		}
	}
}

// window is how long a recording has run.
type window struct {
	age, quiet time.Duration
	pages      int64
}

func (w *window) closesAfter(passed time.Duration, pages int64) bool {
	if w.age, w.quiet = w.age+passed, w.quiet+passed; pages != w.pages {
		w.pages, w.quiet = pages, 0
	}
	return w.age >= mostWindow || w.age >= leastWindow && w.quiet >= quietEnds
}

func (p *prefetcher) load(ctx context.Context, name string) (t trace, err error) {
	data, err := p.packed.repo.Read(ctx, repo.Traces, name)
	if err == nil {
		t, err = parseTrace(data)
	}
	if err != nil && ctx.Err() == nil && !errors.Is(err, fs.ErrNotExist) {
		slog.Warn("could not read a trace, so a start goes without it", "layer", name, "error", err)
	}
	return t, err
}

// borrow returns the trace of the nearest layer below that has one. A guest wakes much as its ancestor did.
func (p *prefetcher) borrow(ctx context.Context) trace {
	below := p.layers[max(0, len(p.layers)-1-borrowDepth) : len(p.layers)-1]
	traces := make([]trace, len(below))
	var loading sync.WaitGroup
	for i, l := range below {
		loading.Go(func() { traces[i], _ = p.load(ctx, l.Name) })
	}
	loading.Wait()
	for _, t := range slices.Backward(traces) {
		if len(t.Runs) > 0 {
			return t
		}
	}
	return trace{}
}

// save returns the trace that the repository now has.
func (p *prefetcher) save(ctx context.Context, stored trace) trace {
	if p.record == nil {
		return stored
	}
	t, better := p.record.improve(stored)
	if !better {
		return stored
	}
	data, err := format.Seal(t)
	if err == nil {
		_, err = p.packed.repo.Put(ctx, repo.Traces, p.top().Name, fsutil.Bytes(data))
	}
	if err != nil {
		if ctx.Err() == nil {
			slog.Warn("could not store a trace", "layer", p.top().Name, "error", err)
		}
		return stored
	}
	return t
}
