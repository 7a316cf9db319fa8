// Package member makes a node part of a cluster. It keeps the node's lease, answers schedulers,
// gateways and other nodes, and is the sandbox manager's way to etcd.
//
// Nothing that a running sandbox needs waits for etcd. Whatever could not be said to it is
// remembered by sandbox, and reconciled once it answers.
package member

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/cluster/directory"
	"agentenv/cluster/link"
	"agentenv/cluster/placer"
	"agentenv/internal/sleep"
	"agentenv/repo"
	"agentenv/sandbox"
	"agentenv/sandbox/admission"
	"agentenv/sandbox/machine"
	"agentenv/storage"
	"agentenv/team"
	"agentenv/vmm"
)

const retryAfter = 500 * time.Millisecond

// Node is the parts of the server that a member works with.
type Node struct {
	Sandboxes *sandbox.Manager
	Runtime   *machine.Runtime
	Admission *admission.Controller
	Storage   *storage.Client
	Teams     *team.Registry
	// Key is the operator's, and Shape the default one.
	Key   string
	Shape vmm.Shape
	// HasDomain says that the operator has chosen its domain, which a gateway's then does not replace.
	HasDomain bool
}

// Member is a sandbox.Cluster. It is safe for concurrent use.
type Member struct {
	Node
	id      string
	etcd    *directory.Member
	links   *link.Links
	placer  placer.Placer
	records *sandbox.Records
	repo    *repo.Repo

	life    context.Context // ends with Stop
	end     context.CancelFunc
	workers sync.WaitGroup

	backlog  backlog
	gauge    gauge
	holdings holdings
	keys     sync.Map     // the Idempotency-Keys of the creates under way
	starting atomic.Int64 // requests that may yet add a sandbox
	leaving  atomic.Bool  // it drains because it is about to stop
	stuck    atomic.Pointer[string]
}

// New returns a member that can withdraw offers, and does nothing else until Start.
func New(d *directory.Directory, links *link.Links, self directory.Node, records *sandbox.Records, r *repo.Repo) *Member {
	m := &Member{id: self.ID, etcd: d.Member(self), links: links, placer: placer.Placer{Directory: d, Links: links}, records: records, repo: r}
	m.etcd.Recall = m.recall
	m.backlog.more = make(chan struct{}, 1)
	m.life, m.end = context.WithCancel(context.Background())
	return m
}

// Start joins the cluster, or keeps trying to if etcd does not answer.
func (m *Member) Start(node Node) error {
	m.Node = node
	lease, err := m.join()
	if err != nil && !offline(err) {
		return err
	}
	m.workers.Go(func() { m.stayJoined(lease) })
	m.workers.Go(m.reconcile)
	m.workers.Go(m.drainWhenAsked)
	return nil
}

// offline is false for what etcd has answered, even if that kept a write from being sent.
func offline(err error) bool {
	return errors.Is(err, directory.ErrOffline) && !errors.Is(err, directory.ErrNamesake)
}

// Stop gives up the lease. Offers can still be made.
func (m *Member) Stop() {
	m.end()
	m.workers.Wait()
}

func (m *Member) join() (*directory.Lease, error) {
	lease, err := m.etcd.Join(m.life)
	if errors.Is(err, directory.ErrDead) {
		if err = m.revive(); err == nil {
			lease, err = m.etcd.Join(m.life)
		}
	}
	if err == nil {
		slog.Info("joined the cluster", "node", m.id)
	}
	return lease, err
}

// revive makes true what gateways have been saying of this node's sandboxes.
func (m *Member) revive() error {
	slog.Warn("this node was declared dead, and stops what it ran")
	offered, err := m.etcd.Offered(m.life, m.id)
	if err != nil { // which must not keep them running
		return errors.Join(err, m.Sandboxes.Abandon(declaredDead, func(string) bool { return true }))
	}
	err = m.Sandboxes.Abandon(declaredDead, func(id string) bool {
		_, found := slices.BinarySearch(offered, id)
		return found
	})
	if err != nil {
		return err
	}
	return m.etcd.Revive(m.life)
}

const declaredDead = "its node was declared dead"

func (m *Member) stayJoined(lease *directory.Lease) {
	for said := ""; ; {
		if lease != nil {
			m.attend(lease)
			if m.life.Err() != nil {
				lease.Revoke()
				return
			}
			slog.Warn("this node's lease has lapsed; its sandboxes run on")
		}
		if !sleep.For(m.life, retryAfter) {
			return
		}
		var err error
		if lease, err = m.join(); err != nil && !offline(err) && err.Error() != said {
			said = err.Error()
			slog.Error("cannot join the cluster", "error", err)
		}
	}
}

// attend compares the node's sandboxes with etcd's, and then hears of those that are taken, for as long as the lease lasts.
func (m *Member) attend(lease context.Context) {
	for ok := true; ok; ok = sleep.For(lease, retryAfter) {
		if m.compare(lease) == nil {
			_ = m.etcd.WatchTaken(lease, m.backlog.add) // the directory reports on etcd
		}
	}
}

// Unready says why the cluster would give this node no sandbox, if it would not.
func (m *Member) Unready() (why string) {
	switch self, known := m.etcd.View().Node(m.id); {
	case m.draining():
		return "it is draining"
	case !known || !self.Accepts() || m.etcd.Ready() != nil:
		return "it is out of touch with its cluster"
	}
	return ""
}

// Find is where a sandbox has lately gone, for the requests that still come here.
func (m *Member) Find(id string) (link.Peer, bool) {
	to, moved := m.Sandboxes.MovedTo(id)
	if !moved {
		return link.Peer{}, false
	}
	node, ok := m.etcd.View().Node(to)
	return node.Peer, ok && !node.Dead
}
