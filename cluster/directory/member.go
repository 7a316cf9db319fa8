package directory

import (
	"context"
	"errors"
	"fmt"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"agentenv/cluster"
)

// What etcd may say to a node that joins.
var (
	// ErrDead means that the operator has declared this node dead. It can write nothing until Revive.
	ErrDead = errors.New("this node has been declared dead")
	// ErrNamesake means that its tag is another's.
	ErrNamesake = errors.New("another node's id begins as this one's does")
)

// Member is the directory as one node writes to it. It is safe for concurrent use, but
// calls about one sandbox must be made one at a time.
type Member struct {
	*Directory
	// Recall, if it is set, tells an etcd that does not know the node which of its sandboxes have been taken, and by whom.
	Recall func(context.Context) (takenBy map[string]string, err error)

	self Node
	key  string

	fencing sync.Mutex // held while the fence is moved
	mu      sync.Mutex
	fence   int64 // the revision of key, or zero if that is in doubt

	claims claimLease
}

// Member does nothing yet.
func (d *Directory) Member(self Node) *Member {
	return &Member{Directory: d, self: self, key: d.key(nodesKey, self.ID)}
}

// Join makes the node known and alive, for as long as the lease lasts.
func (m *Member) Join(ctx context.Context) (*Lease, error) {
	m.doubt(m.currentFence()) // etcd may be another than it was
	return m.lease(ctx, func(leased clientv3.OpOption) error {
		_, err := m.fenced(ctx, nil, all(clientv3.OpPut(m.Directory.key(aliveKey, m.self.ID), "", leased)))
		return err
	})
}

// Revive undoes the operator's verdict. The node must first have stopped all that it ran.
func (m *Member) Revive(ctx context.Context) error {
	m.doubt(m.currentFence())
	_, err := m.moveFence(ctx, true)
	return err
}

func (m *Member) currentFence() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.fence
}

// doubt says that a write behind that fence may yet happen, or that the fence has been moved by another.
func (m *Member) doubt(fence int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.fence == fence {
		m.fence = 0
	}
}

// moveFence writes the node's key, unless the fence is beyond doubt already.
func (m *Member) moveFence(ctx context.Context, revive bool) (int64, error) {
	m.fencing.Lock()
	defer m.fencing.Unlock()
	if fence := m.currentFence(); fence != 0 {
		return fence, nil
	}
	for {
		namesakes := m.Directory.key(nodesKey, cluster.Tag(m.self.ID))
		done, err := m.read(ctx, clientv3.OpGet(m.key), clientv3.OpGet(namesakes, clientv3.WithPrefix(), clientv3.WithCountOnly()))
		if err != nil {
			return 0, err
		}
		old := found(done, 0)
		was, err := parseNode(m.key, old)
		switch {
		case err != nil:
			return 0, err
		case was.Dead && !revive:
			return 0, ErrDead
		case old.revision == 0 && done.Responses[1].GetResponseRange().Count > 0:
			return 0, fmt.Errorf("%w, with %s: start this one with a new home", ErrNamesake, cluster.Tag(m.self.ID))
		}
		if old.revision == 0 && m.Recall != nil {
			if err := m.refill(ctx); err != nil {
				return 0, err
			}
		}
		node := m.self
		node.Draining = was.Draining
		if done, err = m.txn(ctx, all(at(m.key, old.revision)), all(put(m.key, storedNode{formatVersion, node}))); err != nil {
			return 0, err
		}
		if done.Succeeded {
			m.mu.Lock()
			defer m.mu.Unlock()
			m.fence = done.Header.Revision
			return m.fence, nil
		}
	}
}

func (m *Member) refill(ctx context.Context) error {
	takenBy, err := m.Recall(ctx)
	for sandbox, node := range takenBy {
		if err == nil {
			_, err = m.txn(ctx, all(absent(m.key)), all(clientv3.OpPut(m.of(movedKey, m.self.ID, sandbox), node)))
		}
	}
	return err
}

// fenced is txn, after which no earlier write of this node's can happen. With ErrNotAsked, neither can this.
func (m *Member) fenced(ctx context.Context, conditions []clientv3.Cmp, then []clientv3.Op, otherwise ...clientv3.Op) (*clientv3.TxnResponse, error) {
	for {
		fence, err := m.currentFence(), error(nil)
		if fence == 0 {
			if fence, err = m.moveFence(ctx, false); err != nil {
				return nil, fmt.Errorf("%w: %w", ErrNotAsked, err)
			}
		}
		done, err := m.txn(ctx, append(all(at(m.key, fence)), conditions...), then, append(otherwise, clientv3.OpGet(m.key))...)
		switch {
		case errors.Is(err, ErrNotAsked):
			return nil, err
		case err == nil && (done.Succeeded || found(done, len(otherwise)).revision == fence):
			return done, nil
		}
		if m.doubt(fence); err != nil {
			return nil, err
		}
	}
}
