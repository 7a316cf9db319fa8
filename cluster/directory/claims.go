package directory

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"agentenv/cluster/link"
)

// A claim lasts for claimLife, and up to claimBatch more, since those of that time share a lease.
const (
	claimLife  = time.Hour
	claimBatch = 10 * time.Minute
)

type claimLease struct {
	mu      sync.Mutex
	id      clientv3.LeaseID
	granted time.Time
}

func (m *Member) claimLease(ctx context.Context) (clientv3.OpOption, error) {
	l := &m.claims
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Since(l.granted) > claimBatch {
		id, err := m.grant(ctx, claimLife+claimBatch)
		if err != nil {
			return nil, err
		}
		l.id, l.granted = id, time.Now()
	}
	return clientv3.WithLease(l.id), nil
}

func (m *Member) claimKey(team, key string) string {
	return m.Directory.key(claimsKey, fmt.Sprintf("%x", sha256.Sum256([]byte(team+"\x00"+key)))[:32])
}

// Claim gives the node that serves a team's Idempotency-Key. That is this one, and first is
// true, unless a node that is not dead has claimed it before.
func (m *Member) Claim(ctx context.Context, team, idempotencyKey string) (holder link.Peer, first bool, err error) {
	leased, err := m.claimLease(ctx)
	if err != nil {
		return holder, false, err
	}
	key := m.claimKey(team, idempotencyKey)
	for held := (entry{}); ; {
		done, err := m.fenced(ctx, all(at(key, held.revision)), all(clientv3.OpPut(key, m.self.ID, leased)), clientv3.OpGet(key))
		if err != nil {
			m.claims.mu.Lock()
			defer m.claims.mu.Unlock()
			m.claims.granted = time.Time{} // etcd may have lost it
			return holder, false, err
		}
		if done.Succeeded {
			return m.self.Peer, true, nil
		}
		if held = found(done, 0); held.revision == 0 {
			continue
		}
		nodeKey := m.Directory.key(nodesKey, string(held.value))
		if done, err = m.read(ctx, clientv3.OpGet(nodeKey)); err != nil {
			return holder, false, err
		}
		if node, err := parseNode(nodeKey, found(done, 0)); err != nil || node.ID != "" && !node.Dead {
			return node.Peer, false, err
		}
	}
}

// Unclaim lets another node serve a key whose request changed nothing here.
func (m *Member) Unclaim(ctx context.Context, team, idempotencyKey string) error {
	key := m.claimKey(team, idempotencyKey)
	_, err := m.fenced(ctx, all(clientv3.Compare(clientv3.Value(key), "=", m.self.ID)), all(clientv3.OpDelete(key)))
	return err
}
