package scheduler

import (
	"context"
	"hash/fnv"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"agentenv/cluster/directory"
	"agentenv/cluster/link"
)

const (
	// maxMoves are the sandboxes that one scheduler moves at once, and maxRescues the nodes that they are from.
	maxMoves, maxRescues = 16, 4
	moveTimeout          = time.Minute
	// These are in periods of polling. A node's own scheduler begins at once, and each other a turn after
	// the one before, by when there is seldom anything left. A pass that failed is repeated sooner than one that did not.
	turnPeriods, longestPeriods = 15, 30
)

// rescue is the moving of one node's offers.
type rescue struct {
	since, next time.Time
	wait        time.Duration
	running     bool
}

type pass struct {
	node   string
	failed bool
}

// failOver moves the offers of nodes that are gone, until the scheduler stops.
func (s *Scheduler) failOver() {
	rescues, running := map[string]*rescue{}, 0
	passes, moves := make(chan pass, maxRescues), make(chan struct{}, maxMoves)
	tick := time.NewTicker(s.cfg.PollEvery)
	defer tick.Stop()
	for {
		view, now := s.cfg.Directory.View(), time.Now()
		for id, r := range rescues {
			if !r.running && !s.gone(id) {
				delete(rescues, id)
			}
		}
		for _, node := range view.Nodes {
			if node.Alive() || !s.gone(node.ID) {
				continue
			}
			r := rescues[node.ID]
			if r == nil {
				r = &rescue{since: now}
				rescues[node.ID] = r
			}
			turn := r.since.Add(time.Duration(s.rank(view, node.ID)*turnPeriods) * s.cfg.PollEvery)
			if !r.running && running < maxRescues && !now.Before(turn) && !now.Before(r.next) {
				r.running = true
				running++
				s.workers.Go(func() { passes <- pass{node.ID, !s.moveOffers(node.ID, moves)} })
			}
		}
		select {
		case p := <-passes:
			r, longest := rescues[p.node], longestPeriods*s.cfg.PollEvery
			running--
			if r.running, r.next = false, time.Now().Add(longest); p.failed {
				r.wait = min(2*r.wait+s.cfg.PollEvery, longest)
				r.next = time.Now().Add(r.wait)
			}
		case <-tick.C:
		case <-s.life.Done():
			return
		}
	}
}

// gone reports whether a node's offers are to move.
func (s *Scheduler) gone(id string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.fleet.nodes[id]
	return n != nil && (n.Dead || !n.Alive() && time.Since(n.DownSince) >= s.cfg.FailoverAfter && !n.answering && !s.members[id].askedAt.IsZero())
}

// rank is this scheduler's place in the order that all of them give themselves for a node.
func (s *Scheduler) rank(view *directory.View, node string) int {
	mine := slices.IndexFunc(view.Schedulers, func(p link.Peer) bool { return p.ID == s.self.ID })
	if mine < 0 {
		return len(view.Schedulers)
	}
	h := fnv.New32a()
	h.Write([]byte(node))
	return (mine + int(h.Sum32())) % len(view.Schedulers)
}

// moveOffers reports whether it left none.
func (s *Scheduler) moveOffers(from string, moves chan struct{}) bool {
	offered, err := s.cfg.Directory.Offered(s.life, from)
	if err != nil || len(offered) == 0 { // the directory reports on etcd
		return err == nil
	}
	// Two schedulers that are both at it then seldom meet.
	rand.Shuffle(len(offered), func(i, j int) { offered[i], offered[j] = offered[j], offered[i] })
	var (
		movers        sync.WaitGroup
		mu            sync.Mutex
		moved, failed int
		last          error
	)
	for _, sandbox := range offered {
		if s.life.Err() != nil || !s.gone(from) {
			break
		}
		moves <- struct{}{}
		movers.Go(func() {
			defer func() { <-moves }()
			ctx, cancel := context.WithTimeout(s.life, moveTimeout)
			defer cancel()
			owner, err := s.placer.Rehome(ctx, from, sandbox)
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				s.metrics.unmoved.Inc()
				failed, last = failed+1, err
			} else if owner != from {
				s.metrics.moved.Inc()
				moved++
			}
		})
	}
	movers.Wait()
	if failed == 0 {
		slog.Info("moved paused sandboxes off a node that is gone", "node", from, "moved", moved)
	} else if s.life.Err() == nil {
		slog.Warn("paused sandboxes have yet to move off a node that is gone", "node", from, "moved", moved, "left", failed, "error", last)
	}
	return failed == 0
}
