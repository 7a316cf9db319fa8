package placer

import (
	"context"
	"sync"
	"time"

	"agentenv/cluster"
	"agentenv/cluster/link"
)

const (
	maxBatch = 256
	// askTimeout is far more than a scheduler needs, since it answers from memory.
	askTimeout = 5 * time.Second
)

// batches has one call under way to each scheduler. What is asked meanwhile goes in the next, since
// a call costs both sides far more than a placement does.
type batches struct {
	mu sync.Mutex
	// waiting has an entry, which may be empty, for as long as a goroutine is calling that scheduler.
	waiting map[link.Peer][]question
}

type question struct {
	cluster.PlaceRequest
	answer chan cluster.Placement // closed if there is none
}

func (b *batches) ask(ctx context.Context, links *link.Links, scheduler link.Peer, request cluster.PlaceRequest) (placement cluster.Placement, ok bool) {
	q := question{request, make(chan cluster.Placement, 1)}
	b.mu.Lock()
	if b.waiting == nil {
		b.waiting = map[link.Peer][]question{}
	}
	before, calling := b.waiting[scheduler]
	b.waiting[scheduler] = append(before, q)
	b.mu.Unlock()
	if !calling {
		go b.call(links, scheduler)
	}
	select {
	case placement, ok = <-q.answer:
	case <-ctx.Done():
	}
	return placement, ok
}

// call outlives a caller that gives up, since the others have not.
func (b *batches) call(links *link.Links, scheduler link.Peer) {
	for {
		batch := b.take(scheduler)
		if len(batch) == 0 {
			return
		}
		requests, placements := make([]cluster.PlaceRequest, len(batch)), make([]cluster.Placement, 0, len(batch))
		for i, q := range batch {
			requests[i] = q.PlaceRequest
		}
		ctx, cancel := context.WithTimeout(context.Background(), askTimeout)
		err := links.To(scheduler).Call(ctx, cluster.RoutePlace, requests, &placements)
		cancel()
		if err != nil || len(placements) != len(batch) {
			b.fail(scheduler, batch)
			return
		}
		for i, q := range batch {
			q.answer <- placements[i]
		}
	}
}

func (b *batches) take(scheduler link.Peer) []question {
	b.mu.Lock()
	defer b.mu.Unlock()
	all := b.waiting[scheduler]
	count := min(len(all), maxBatch)
	if b.waiting[scheduler] = all[count:]; count == 0 {
		delete(b.waiting, scheduler)
	}
	return all[:count:count]
}

// fail also sends away those that were waiting, so that none waits for two timeouts.
func (b *batches) fail(scheduler link.Peer, batch []question) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, q := range append(batch, b.waiting[scheduler]...) {
		close(q.answer)
	}
	delete(b.waiting, scheduler)
}
