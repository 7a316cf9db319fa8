// Package scheduler chooses the nodes for new sandboxes, moves paused ones off nodes that are gone,
// and serves the operator's routes about nodes.
//
// Invariants:
//   - It stores nothing. All that it knows is from the directory's last view, the nodes' reports and
//     its own placements, so any number of copies may run, and one goes on while etcd is down.
//   - Its word is advice. A node may refuse, and only compare-and-swap in etcd changes an owner.
//   - A placement looks at a fixed number of nodes, however many there are.
//
// Lock order: a member's asking, then Scheduler.mu, which is never held across I/O.
package scheduler

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/link"
	"agentenv/cluster/placer"
	"agentenv/internal/ident"
	"agentenv/internal/sleep"
	"agentenv/internal/trust"
)

// DefaultFailoverAfter is long enough for a node's server to restart.
const DefaultFailoverAfter = time.Minute

// Config is what a scheduler needs.
type Config struct {
	Directory *directory.Directory
	Secret    *trust.Secret
	// Address is where the rest of the cluster reaches it.
	Address string
	// FailoverAfter is how long a node that does not answer may be without a lease before its offers are moved.
	FailoverAfter time.Duration
	// PollEvery is the time between two reports of one node. Zero is a second.
	PollEvery time.Duration
}

// Scheduler is one copy.
type Scheduler struct {
	cfg     Config
	self    link.Peer
	born    time.Time
	placer  placer.Placer
	metrics *metrics
	workers sync.WaitGroup
	// life is set by Serve, and ends after the last request.
	life context.Context

	// surveyed is set once every node has been asked for a report.
	surveyed atomic.Bool

	heard, unheard gate

	mu      sync.Mutex
	members map[string]*member
	fleet   *fleet
	used    cluster.Use // the sum of the members'
	unasked int
}

// New returns one that has yet to Serve.
func New(cfg Config) *Scheduler {
	cfg.PollEvery = cmp.Or(cfg.PollEvery, time.Second)
	s := &Scheduler{
		cfg: cfg, born: time.Now(), self: link.Peer{ID: ident.New(), Address: cfg.Address},
		members: map[string]*member{}, fleet: newFleet(rand.Uint64()), used: cluster.Use{},
		heard: make(gate, maxPolls), unheard: make(gate, maxPolls),
	}
	s.metrics = newMetrics(s)
	return s
}

// Serve does all of a scheduler's work. Once ctx has ended it withdraws from the directory, finishes its
// requests, closes the listener and returns. It may be called once.
func (s *Scheduler) Serve(ctx context.Context, l net.Listener) {
	s.placer.Directory, s.placer.Links = s.cfg.Directory, link.New(s.cfg.Secret)
	defer s.placer.Links.Close()
	var end context.CancelFunc
	s.life, end = context.WithCancel(context.WithoutCancel(ctx))
	defer s.workers.Wait()
	defer end()
	defer serve(l, s.cfg.Secret.Server(s.self.ID), s.routes().Handler)()

	s.workers.Go(s.followMembers)
	for !s.surveyed.Load() {
		if !sleep.For(ctx, 10*time.Millisecond) {
			return
		}
	}
	s.workers.Go(s.failOver)
	s.cfg.Directory.Announce(ctx, s.self)
}

func (s *Scheduler) place(_ *fasthttp.RequestCtx, requests []cluster.PlaceRequest) ([]cluster.Placement, error) {
	placements, now := make([]cluster.Placement, len(requests)), time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, request := range requests {
		var why reason
		placements[i], why = s.fleet.place(request, now)
		s.metrics.placements[why].Inc()
	}
	return placements, nil
}
