package snapshot

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"agentenv/internal/ident"
	"agentenv/repo"
)

// pins tells collectors which units this node holds. Those that are needed
// together are written as one batch, which only ever shrinks.
type pins struct {
	repo *repo.Repo
	node string
	// loose says that trim has work.
	loose chan struct{}

	trimming sync.Mutex
	awaited  []string // the collections that the leaving pins wait for; guarded by trimming

	mu    sync.Mutex
	all   map[unit]*pin
	idle  map[unit]bool   // written, and no longer held
	dirty map[*batch]bool // to be written again, or deleted
}

type pin struct {
	holds   int
	batch   *batch // nil until it is written
	leaving bool   // it has been idle since before trim last looked for collectors
	doubted bool   // it may be garbage once it is unpinned
}

type batch struct {
	name    string
	units   map[unit]bool // guarded by pins.mu
	written chan struct{}
	err     error // set before written is closed
}

type storedBatch struct {
	Version int    `json:"version"`
	Units   []unit `json:"units"`
}

// readPins passes each batch whose name has this prefix to visit, one at a time.
func readPins(ctx context.Context, r *repo.Repo, prefix string, visit func(name string, units []unit)) error {
	entries, err := r.List(ctx, repo.Pins, prefix)
	if err != nil {
		return err
	}
	var mu sync.Mutex
	return forEach(ctx, entries, func(e repo.Entry) error {
		var stored storedBatch
		if err := read(ctx, r, repo.Pins, e.Name, &stored); err != nil {
			return unlessMissing(err)
		}
		mu.Lock()
		defer mu.Unlock()
		visit(e.Name, stored.Units)
		return nil
	})
}

// openPins finds what an earlier server pinned. What is not held again by the first trim goes.
func openPins(ctx context.Context, r *repo.Repo, node string) (*pins, error) {
	p := &pins{
		repo: r, node: node, loose: make(chan struct{}, 1),
		all: map[unit]*pin{}, idle: map[unit]bool{}, dirty: map[*batch]bool{},
	}
	return p, readPins(ctx, r, node+".", func(name string, units []unit) {
		b := &batch{name: name, units: map[unit]bool{}, written: make(chan struct{})}
		close(b.written)
		for _, u := range units {
			if p.all[u] != nil {
				p.dirty[b] = true
				continue
			}
			p.all[u], p.idle[u], b.units[u] = &pin{batch: b, doubted: true}, true, true
		}
	})
}

// hold keeps units pinned once they have been written.
func (p *pins) hold(units ...unit) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, u := range units {
		if p.all[u] == nil {
			p.all[u] = &pin{}
		}
		p.all[u].holds++
		p.all[u].leaving = false
		delete(p.idle, u)
	}
}

func (p *pins) release(units ...unit) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, u := range units {
		pin := p.all[u]
		switch pin.holds--; {
		case pin.holds > 0:
		case pin.batch == nil:
			delete(p.all, u)
		default:
			p.idle[u] = true
			signal(p.loose)
		}
	}
}

// doubt says whether units may be garbage once they are unpinned.
func (p *pins) doubt(doubted bool, units ...unit) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, u := range units {
		if pin := p.all[u]; pin != nil {
			pin.doubted = doubted
		}
	}
}

// written reports whether a held unit has been pinned, without which it cannot be in the repository.
func (p *pins) written(u unit) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.all[u].batch != nil
}

func (p *pins) units() []unit {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.all))
}

// write returns once held units are pinned in the repository.
func (p *pins) write(units ...unit) error {
	mine := &batch{name: p.node + "." + ident.New(), units: map[unit]bool{}, written: make(chan struct{})}
	needed := map[*batch]bool{}
	p.mu.Lock()
	for _, u := range units {
		pin := p.all[u]
		if pin.batch == nil {
			pin.batch, mine.units[u] = mine, true
		}
		needed[pin.batch] = true
	}
	p.mu.Unlock()
	if needed[mine] {
		if mine.err = p.store(context.Background(), mine); mine.err != nil {
			p.withdraw(mine)
		}
		close(mine.written)
	}
	for b := range needed {
		if <-b.written; b.err != nil {
			return b.err
		}
	}
	return nil
}

// withdraw forgets a batch whose write failed, and yet may have happened.
func (p *pins) withdraw(b *batch) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for u := range b.units {
		p.all[u].batch = nil
	}
	clear(b.units)
	p.dirty[b] = true
	signal(p.loose)
}

func (p *pins) store(ctx context.Context, b *batch) error {
	p.mu.Lock()
	units := slices.Sorted(maps.Keys(b.units))
	p.mu.Unlock()
	if len(units) == 0 {
		return p.repo.Delete(ctx, repo.Pins, b.name)
	}
	return write(ctx, p.repo, repo.Pins, b.name, storedBatch{formatVersion, units})
}

var errCollecting = errors.New("a collection is under way")

// trim unpins what is no longer held, and reports whether any of it may be garbage.
func (p *pins) trim(ctx context.Context) (doubted bool, err error) {
	p.trimming.Lock()
	defer p.trimming.Unlock()
	if len(p.awaited) > 0 {
		if doubted, err = p.unpinLeaving(ctx); err != nil {
			return doubted, err
		}
	}
	p.mu.Lock()
	for u := range p.idle {
		p.all[u].leaving = true
	}
	work := len(p.idle) + len(p.dirty)
	p.mu.Unlock()
	if work == 0 {
		return doubted, nil
	}
	more, err := p.unpinLeaving(ctx)
	return doubted || more, err
}

// unpinLeaving heeds only the collections of its first look, or in a busy fleet it would wait for ever.
func (p *pins) unpinLeaving(ctx context.Context) (doubted bool, err error) {
	running, err := liveCollectors(ctx, p.repo)
	if err != nil {
		return false, err
	}
	if len(p.awaited) > 0 {
		running = slices.DeleteFunc(running, func(name string) bool { return !slices.Contains(p.awaited, name) })
	}
	if p.awaited = running; len(running) > 0 {
		return false, errCollecting
	}

	p.mu.Lock()
	for u := range p.idle {
		if pin := p.all[u]; pin.leaving {
			doubted, p.dirty[pin.batch] = doubted || pin.doubted, true
			delete(pin.batch.units, u)
			delete(p.idle, u)
			delete(p.all, u)
		}
	}
	dirty := slices.Collect(maps.Keys(p.dirty))
	p.mu.Unlock()
	return doubted, forEach(ctx, dirty, func(b *batch) error {
		if err := p.store(ctx, b); err != nil {
			return err
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.dirty, b)
		return nil
	})
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
