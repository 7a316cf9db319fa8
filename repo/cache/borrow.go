package cache

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"agentenv/layer"
)

const (
	// stripeRun is how many neighbouring chunks have one owner. Fewer would make requests
	// small, and more would leave a template that every node wants with few owners.
	stripeRun = 1 << 20 / chunkSize
	// tailAskers is how many stripes of one index are asked for at once.
	tailAskers = tailStep / chunkSize / stripeRun
)

// Peers is the other nodes' caches.
type Peers interface {
	// Owner returns who fetches a stripe for all, or nil if that is this node.
	Owner(layer string, stripe int64) Peer
}

// Peer is another node's cache.
type Peer interface {
	// Ask fills p with what Lend gives there, and returns when ctx ends. It calls
	// slow if the store had better be asked as well.
	Ask(ctx context.Context, w Want, p []byte, slow func()) error
	// Blame says that the bytes were wrong.
	Blame()
}

// ErrOutrun is the cause that ends an Ask if the store has answered first.
var ErrOutrun = errors.New("the store answered first")

// SetPeers has sealed layers fetched from their owners before the store, or with nil no longer.
// Other layers have no hash by which to check a peer.
func (c *Cache) SetPeers(p Peers) { c.peers.Store(&p) }

func (c *Cache) currentPeers() Peers {
	if p := c.peers.Load(); p != nil {
		return *p
	}
	return nil
}

// peers is nil unless the chunks can be checked one by one.
func (f *chunks) peers() Peers {
	if x, ok := f.format.(*layer.Index); ok && x.Divisible() {
		return f.cache.currentPeers()
	}
	return nil
}

// borrow is download and keep for a flight that lies within a stripe.
func (f *chunks) borrow(fl *flight, peers Peers) {
	owner := peers.Owner(f.object.Name, fl.first/stripeRun)
	if owner == nil {
		f.supply(f.ctx, fl, forSelf)
		return
	}
	piece := f.format.(*layer.Index).Piece(fl.first, fl.end)
	if f.ask(owner, Want{Layer: f.object.Name, First: fl.first, Piece: &piece}, fl) {
		f.keep(fl, forSelf)
	}
}

// ask fills a flight from its owner, or else from the store, and reports whether it was the owner.
func (f *chunks) ask(owner Peer, w Want, fl *flight) bool {
	ctx, cancel := context.WithCancelCause(f.ctx)
	defer cancel(nil)
	direct := &flight{span: fl.span, done: make(chan struct{})}
	hedge := sync.OnceFunc(func() {
		go func() { // it ends with ctx
			defer close(direct.done)
			f.supply(ctx, direct, forSelf)
			cancel(cmp.Or(cmp.Or(direct.errs...), ErrOutrun))
		}()
	})
	f.allocate(fl)
	if owner.Ask(ctx, w, fl.data, hedge) == nil {
		if !slices.ContainsFunc(fl.all(), func(n int64) bool { return !f.format.Matches(n, fl.chunk(n)) }) {
			return true
		}
		owner.Blame()
	}
	hedge()
	<-direct.done
	fl.data, fl.errs = direct.data, direct.errs
	return false
}

// loan is a stripe of an index, and the peer that it came from, if any.
type loan struct {
	*flight
	lender Peer
}

// borrowTail reads an index from its owners. Only the whole has a hash, so nothing of theirs is
// kept until that is seen to match, and who sent bad bytes shows only beside the right ones.
func (f *chunks) borrowTail(peers Peers, tail []byte) (*layer.Index, error) {
	first, err := f.gatherTail(peers, tail, false)
	if err != nil {
		return nil, err
	}
	last := first
	x, err := layer.ReadTail(tail, f.object.Seal)
	if err != nil { // an owner cannot check its stripeRun either, and may have had it damaged from the store
		if last, err = f.gatherTail(peers, tail, true); err != nil {
			return nil, err
		}
		x, err = layer.ReadTail(tail, f.object.Seal)
	}
	if err != nil {
		if x, err = f.readTail(tail); err != nil {
			return nil, err
		}
	}
	for _, l := range slices.Concat(first, last) {
		if l.lender != nil && !bytes.HasPrefix(tail[l.first*chunkSize:], l.data) {
			l.lender.Blame()
		}
	}
	for _, l := range last {
		if l.lender != nil && bytes.HasPrefix(tail[l.first*chunkSize:], l.data) {
			f.keep(l.flight, forSelf)
		}
	}
	return x, nil
}

func (f *chunks) gatherTail(peers Peers, tail []byte, afresh bool) ([]loan, error) {
	end := chunksIn(f.length)
	loans := make([]loan, (end+stripeRun-1)/stripeRun)
	var asking errgroup.Group
	asking.SetLimit(tailAskers)
	for i := range int64(len(loans)) {
		asking.Go(func() error {
			fl := &flight{span: span{i * stripeRun, min((i+1)*stripeRun, end)}}
			if loans[i].flight = fl; afresh {
				f.forget(fl.span)
			}
			w := Want{Layer: f.object.Name, First: fl.first, Tail: &TailWant{f.object.Seal, f.object.Size, afresh}}
			if owner := peers.Owner(f.object.Name, -1-i); owner == nil || f.allKept(fl.span) {
				f.supply(f.ctx, fl, forSelf)
			} else if f.ask(owner, w, fl) {
				loans[i].lender = owner
			}
			copy(tail[fl.first*chunkSize:], fl.data)
			return f.failure(cmp.Or(fl.errs...))
		})
	}
	return loans, asking.Wait()
}

func (f *chunks) forget(all span) {
	if s := f.cache.slab.Load(); s != nil {
		for _, n := range all.all() {
			if r, _, ok := s.find(f.key(n)); ok {
				s.discard(r)
			}
		}
	}
}
