package scheduler

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/team"
)

const (
	// pollTimeout is how long a node has to report before it is passed over.
	pollTimeout = 3 * time.Second
	pollGroups  = 25
	// No more than maxPolls are under way, not counting those that have taken over slowPoll.
	maxPolls, slowPoll = 64, 500 * time.Millisecond
)

// gate has a scheduler that is short of CPU poll less often. With no bound every poll would time
// out, and the handshakes of the next round would keep it short.
type gate chan struct{}

func (g gate) pass(ctx context.Context, poll func()) {
	select {
	case g <- struct{}{}:
	case <-ctx.Done():
		return
	}
	leave := func() { <-g }
	slow := time.AfterFunc(slowPoll, leave)
	if poll(); slow.Stop() {
		leave()
	}
}

// member is a node as its poller sees it.
type member struct {
	id   string
	ctx  context.Context // ends, under Scheduler.mu, when it is removed
	end  context.CancelFunc
	poke chan struct{}

	asking sync.Mutex
	known  uint64 // the Generation of its holdings, guarded by asking

	// These are guarded by Scheduler.mu.
	askedAt    time.Time // the start of the last poll that has ended
	reportedAt time.Time
	used       cluster.Use
}

func (s *Scheduler) followMembers() {
	for {
		view := s.cfg.Directory.View()
		s.catchUp()
		select {
		case <-view.Superseded():
		case <-s.life.Done():
			return
		}
	}
}

// catchUp takes in the directory's latest view.
func (s *Scheduler) catchUp() {
	s.mu.Lock()
	defer s.mu.Unlock()
	view := s.cfg.Directory.View()
	if !view.Loaded || s.life.Err() != nil {
		return
	}
	s.fleet.copies = max(1, len(view.Schedulers))
	for id, m := range s.members {
		if _, ok := view.Node(id); !ok {
			s.dismiss(m)
		}
	}
	for _, node := range view.Nodes {
		s.update(node)
	}
	if s.unasked == 0 {
		s.surveyed.Store(true)
	}
}

func (s *Scheduler) update(node directory.Node) {
	m := s.members[node.ID]
	switch {
	case m == nil:
		m = &member{id: node.ID, poke: make(chan struct{}, 1)}
		m.ctx, m.end = context.WithCancel(s.life)
		s.members[node.ID] = m
		s.unasked++
		s.workers.Go(func() { s.keepPolling(m) })
	case s.fleet.nodes[node.ID].Node == node:
		return
	default:
		select {
		case m.poke <- struct{}{}:
		default:
		}
	}
	s.fleet.set(node)
	if node.Dead {
		s.count(m, nil)
	}
}

func (s *Scheduler) dismiss(m *member) {
	m.end()
	s.noteAsked(m, time.Now())
	s.count(m, nil)
	s.fleet.remove(m.id)
	delete(s.members, m.id)
}

func (s *Scheduler) noteAsked(m *member, at time.Time) {
	if m.askedAt.IsZero() {
		if s.unasked--; s.unasked == 0 {
			s.surveyed.Store(true)
		}
	}
	m.askedAt = at
}

func (s *Scheduler) keepPolling(m *member) {
	// After the first poll the nodes are spread over the period, in groups so that the process wakes less often.
	offset := s.cfg.PollEvery * rand.N[time.Duration](pollGroups) / pollGroups
	for {
		s.gateOf(m).pass(m.ctx, func() { s.poll(m) })
		select {
		case <-time.After(s.cfg.PollEvery - (time.Since(s.born)+offset)%s.cfg.PollEvery):
		case <-m.poke:
		case <-m.ctx.Done():
			return
		}
	}
}

// gateOf keeps the nodes that do not answer out of the way of those that do.
func (s *Scheduler) gateOf(m *member) gate {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := s.fleet.nodes[m.id]; n != nil && n.answering {
		return s.heard
	}
	return s.unheard
}

// poll returns once a request for a report, made after the call, has had its outcome.
func (s *Scheduler) poll(m *member) {
	called := time.Now()
	m.asking.Lock()
	defer m.asking.Unlock()
	start := time.Now()
	node, request, due := s.beginPoll(m, called)
	if !due {
		return
	}
	ctx, cancel := context.WithTimeout(m.ctx, pollTimeout)
	defer cancel()
	var report cluster.Report
	err := s.placer.Links.To(node.Peer).Call(ctx, cluster.RouteReport, request, &report)
	switch {
	case err != nil:
		m.known = 0 // it may be restarting
	case report.Holdings != nil:
		m.known = report.Holdings.Generation
	}
	switch changed := s.endPoll(m, start, report, err); {
	case changed && err != nil:
		slog.Warn("a node does not answer, and is passed over", "node", m.id, "host", node.Host, "error", err)
	case changed:
		slog.Info("a node answers again", "node", m.id, "host", node.Host)
	}
}

func (s *Scheduler) beginPoll(m *member, called time.Time) (_ directory.Node, _ cluster.ReportRequest, due bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if m.ctx.Err() != nil || m.askedAt.After(called) {
		return directory.Node{}, cluster.ReportRequest{}, false
	}
	node := s.fleet.nodes[m.id].Node
	if node.Dead { // until it has stopped what it ran, and joined again
		s.noteAsked(m, called)
		m.known = 0
		return node, cluster.ReportRequest{}, false
	}
	s.fleet.asking(m.id)
	request := cluster.ReportRequest{Known: m.known}
	if s.unasked == 0 {
		request.Elsewhere = make(cluster.Use, len(s.used))
		add(request.Elsewhere, s.used, 1)
		add(request.Elsewhere, m.used, -1)
	}
	return node, request, true
}

// endPoll reports whether the node has stopped answering, or begun again.
func (s *Scheduler) endPoll(m *member, start time.Time, report cluster.Report, err error) (changed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if m.ctx.Err() != nil {
		return false
	}
	n := s.fleet.nodes[m.id]
	changed = (n.answering || m.askedAt.IsZero()) != (err == nil)
	s.noteAsked(m, start)
	switch {
	case n.Dead:
		return false
	case err != nil: // what it last used still counts: it may be running yet
		s.metrics.missed.Inc()
		s.fleet.missed(m.id)
	default:
		s.metrics.reported.Inc()
		m.reportedAt = time.Now()
		s.count(m, report.Used)
		s.fleet.reported(m.id, report, m.reportedAt)
	}
	return changed
}

// count replaces a member's part of the sum.
func (s *Scheduler) count(m *member, used cluster.Use) {
	add(s.used, used, 1)
	add(s.used, m.used, -1)
	m.used = used
}

// add leaves no zero in sum.
func add(sum, use cluster.Use, sign int) {
	for name, resources := range use {
		if sum[name] == nil {
			sum[name] = make(map[team.Resource]int, len(resources))
		}
		for resource, n := range resources {
			if sum[name][resource] += sign * n; sum[name][resource] == 0 {
				delete(sum[name], resource)
			}
		}
		if len(sum[name]) == 0 {
			delete(sum, name)
		}
	}
}
