package directory

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"

	"agentenv/internal/format"
)

// Errors of the operator's changes.
var (
	ErrNoNode = errors.New("the cluster has no such node")
	ErrInUse  = errors.New("the node is still in use")
)

// SetDraining has a node give up its sandboxes and take no more, or take them again.
func (d *Directory) SetDraining(ctx context.Context, id string, draining bool) error {
	return d.changeNode(ctx, id, func(n *Node, _ standing) ([]clientv3.Op, error) {
		n.Draining = draining
		return nil, nil
	})
}

// DeclareDead gives up a node that has no lease, and all that was running on it.
func (d *Directory) DeclareDead(ctx context.Context, id string) error {
	return d.changeNode(ctx, id, func(n *Node, s standing) ([]clientv3.Op, error) {
		n.Dead = true
		return nil, s.checkDown(id)
	})
}

// Remove hides a node that has no lease and no offer, and counts it as dead. What
// it would have to know if it came back stays in etcd.
func (d *Directory) Remove(ctx context.Context, id string) error {
	return d.changeNode(ctx, id, func(n *Node, s standing) ([]clientv3.Op, error) {
		if err := s.checkDown(id); err != nil {
			return nil, err
		}
		if s.offers > 0 {
			return nil, fmt.Errorf("%w: %d paused sandboxes have yet to move off %s", ErrInUse, s.offers, id)
		}
		n.Dead, n.Removed, n.Draining = true, true, false
		return all(clientv3.OpDelete(d.of(awayKey, id, ""), clientv3.WithPrefix())), nil
	})
}

type standing struct {
	alive  bool
	offers int64
}

func (s standing) checkDown(id string) error {
	if s.alive {
		return fmt.Errorf("%w: %s is in touch with etcd; drain it, or stop it and wait %d seconds", ErrInUse, id, leaseSeconds)
	}
	return nil
}

// changeNode moves the node's fence, so nothing that it sent before can follow.
func (d *Directory) changeNode(ctx context.Context, id string, change func(*Node, standing) ([]clientv3.Op, error)) error {
	key, alive := d.key(nodesKey, id), d.key(aliveKey, id)
	for {
		done, err := d.read(ctx, clientv3.OpGet(key), clientv3.OpGet(alive), clientv3.OpGet(d.of(offersKey, id, ""), clientv3.WithPrefix(), clientv3.WithCountOnly()))
		if err != nil {
			return err
		}
		old, lease := found(done, 0), found(done, 1)
		node, err := parseNode(key, old)
		if err != nil {
			return err
		}
		if old.revision == 0 || node.Removed {
			return fmt.Errorf("%w: %.40q", ErrNoNode, id)
		}
		more, err := change(&node, standing{lease.revision != 0, done.Responses[2].GetResponseRange().Count})
		if err != nil {
			return err
		}
		done, err = d.txn(ctx, all(at(key, old.revision), at(alive, lease.revision)), append(more, put(key, storedNode{formatVersion, node})))
		if err != nil || done.Succeeded {
			return err
		}
	}
}

func parseNode(key string, e entry) (Node, error) {
	var stored storedNode
	if e.revision == 0 {
		return Node{}, nil
	}
	err := format.Decode(e.value, formatVersion, &stored)
	return stored.Node, unreadable(key, err)
}

func put(key string, value any, options ...clientv3.OpOption) clientv3.Op {
	data, _ := json.Marshal(value) // strings and numbers always encode
	return clientv3.OpPut(key, string(data), options...)
}

func unreadable(key string, err error) error {
	if err != nil {
		return fmt.Errorf("cannot read %s in etcd: %w", key, err)
	}
	return nil
}
