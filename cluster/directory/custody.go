package directory

import (
	"context"
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"

	"agentenv/cluster"
	"agentenv/vmm"
)

// ErrWithdrawn means that an offer was withdrawn, or taken by another, since it was read.
var ErrWithdrawn = errors.New("the sandbox is no longer on offer")

// unlessTaken makes writes about a sandbox of this node's, or else names the node that has taken it.
func (m *Member) unlessTaken(ctx context.Context, sandbox string, writes ...clientv3.Op) (takenBy string, err error) {
	moved := m.of(movedKey, m.self.ID, sandbox)
	done, err := m.fenced(ctx, all(absent(moved)), writes, clientv3.OpGet(moved))
	if err != nil || done.Succeeded {
		return "", err
	}
	return string(found(done, 0).value), nil
}

// Offer lets any node take a sandbox.
func (m *Member) Offer(ctx context.Context, sandbox string, needs vmm.Needs, record []byte) (takenBy string, err error) {
	stored := storedOffer{formatVersion, needs, m.secret.Seal(record, sandbox)}
	return m.unlessTaken(ctx, sandbox, append(m.settleIn(sandbox), put(m.of(offersKey, m.self.ID, sandbox), stored))...)
}

// Withdraw sees that no node can take a sandbox, whether or not it was on offer.
func (m *Member) Withdraw(ctx context.Context, sandbox string) (takenBy string, err error) {
	return m.unlessTaken(ctx, sandbox, clientv3.OpDelete(m.of(offersKey, m.self.ID, sandbox)))
}

// Away reports whether a sandbox's id leads to another node than this.
func (m *Member) Away(sandbox string) bool { return cluster.Home(sandbox) != cluster.Tag(m.self.ID) }

// settleIn leads the gateways to this node.
func (m *Member) settleIn(sandbox string) []clientv3.Op {
	if !m.Away(sandbox) {
		return nil
	}
	key := m.of(awayKey, m.self.ID, sandbox)
	return all(clientv3.OpTxn(all(absent(key)), all(clientv3.OpPut(key, "")), nil)) // a write would wake every gateway
}

// List leads the gateways to a sandbox that is away from home, and that etcd may not know of.
func (m *Member) List(ctx context.Context, sandbox string) error {
	if !m.Away(sandbox) {
		return nil
	}
	_, err := m.unlessTaken(ctx, sandbox, m.settleIn(sandbox)...)
	return err
}

// Take makes an offer this node's. It is still on offer, with a new record.
func (m *Member) Take(ctx context.Context, o *Offer, record []byte) error {
	theirs := m.of(offersKey, o.Node, o.Sandbox)
	done, err := m.fenced(ctx, all(at(theirs, o.revision)), append(m.settleIn(o.Sandbox),
		clientv3.OpDelete(theirs), clientv3.OpDelete(m.of(awayKey, o.Node, o.Sandbox)), clientv3.OpPut(m.of(movedKey, o.Node, o.Sandbox), m.self.ID),
		put(m.of(offersKey, m.self.ID, o.Sandbox), storedOffer{formatVersion, o.Needs, m.secret.Seal(record, o.Sandbox)}), clientv3.OpDelete(m.of(movedKey, m.self.ID, o.Sandbox)),
	))
	if err == nil && !done.Succeeded {
		return ErrWithdrawn
	}
	return err
}

// Standing says what has become of a sandbox, whatever this node had sent about it before.
func (m *Member) Standing(ctx context.Context, sandbox string) (offered bool, takenBy string, err error) {
	done, err := m.fenced(ctx, nil, all(clientv3.OpGet(m.of(offersKey, m.self.ID, sandbox), clientv3.WithKeysOnly()), clientv3.OpGet(m.of(movedKey, m.self.ID, sandbox))))
	if err != nil {
		return false, "", err
	}
	return found(done, 0).revision != 0, string(found(done, 1).value), nil
}

// Forget deletes all that etcd has of a sandbox of which this node has no record.
func (m *Member) Forget(ctx context.Context, sandbox string) error {
	var deletes []clientv3.Op
	for _, kind := range all(offersKey, movedKey, awayKey) {
		deletes = append(deletes, clientv3.OpDelete(m.of(kind, m.self.ID, sandbox)))
	}
	_, err := m.fenced(ctx, nil, deletes)
	return err
}

// Mention is the ways in which etcd ties a sandbox to a node.
type Mention struct{ Offered, Taken, Away bool }

// Mentions gives them by sandbox.
func (m *Member) Mentions(ctx context.Context) (map[string]Mention, error) {
	mentions := map[string]Mention{}
	for _, kind := range all(offersKey, movedKey, awayKey) {
		names, err := m.names(ctx, kind, m.self.ID)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			was := mentions[name]
			mentions[name] = Mention{was.Offered || kind == offersKey, was.Taken || kind == movedKey, was.Away || kind == awayKey}
		}
	}
	return mentions, nil
}

// WatchTaken calls taken with the sandboxes that other nodes have taken, and take, until ctx ends or etcd fails.
func (m *Member) WatchTaken(ctx context.Context, taken func(sandboxes ...string)) error {
	return m.watch(ctx, m.of(movedKey, m.self.ID, ""), func(changes []change, _ bool) {
		var sandboxes []string
		for _, c := range changes {
			if !c.deleted {
				sandboxes = append(sandboxes, c.name)
			}
		}
		taken(sandboxes...)
	})
}
