package directory

import (
	"context"
	"strings"
	"sync"
	"unique"

	clientv3 "go.etcd.io/etcd/client/v3"

	"agentenv/cluster"
	"agentenv/internal/format"
	"agentenv/vmm"
)

// Owners finds sandboxes' nodes with no call to anyone. It holds only those that are away from home.
type Owners struct {
	directory *Directory

	mu   sync.RWMutex
	away map[string]unique.Handle[string] // nil until it is loaded
}

// FollowOwners keeps a table until Close.
func (d *Directory) FollowOwners() *Owners {
	o := &Owners{directory: d}
	d.follow(d.key(awayKey), func(changes []change, afresh bool) {
		o.mu.Lock()
		defer o.mu.Unlock()
		if afresh || o.away == nil {
			o.away = make(map[string]unique.Handle[string], len(changes))
		}
		for _, c := range changes {
			name, sandbox, _ := strings.Cut(c.name, "/")
			if node := unique.Make(name); !c.deleted {
				o.away[strings.Clone(sandbox)] = node
			} else if o.away[sandbox] == node {
				delete(o.away, sandbox)
			}
		}
	})
	return o
}

// Len is the size of the table, and whether it and the members have been read. Until then Of knows nothing.
func (o *Owners) Len() (n int, loaded bool) {
	o.mu.RLock()
	defer o.mu.RUnlock()
	return len(o.away), o.away != nil && o.directory.View().Loaded
}

// Of is the node to ask about a sandbox. If there is none, there is no such sandbox.
func (o *Owners) Of(sandbox string) (Node, bool) {
	o.mu.RLock()
	node, away := o.away[sandbox]
	o.mu.RUnlock()
	if away {
		return o.directory.View().Node(node.Value())
	}
	return o.directory.View().Node(cluster.Home(sandbox))
}

// Offer is a durable paused sandbox that any node may take.
type Offer struct {
	Sandbox, Node string
	Needs         vmm.Needs

	sealed   []byte
	revision int64
}

type storedOffer struct {
	Version int       `json:"version"`
	Needs   vmm.Needs `json:"needs,omitzero"`
	Sealed  []byte    `json:"sealed"`
}

// Whereabouts is what etcd knows of a node's sandbox. At most one is set, and neither for one that is running.
type Whereabouts struct {
	Offer *Offer
	// TakenBy is the node that it has moved to.
	TakenBy string
}

// Locate asks etcd, and so is for when a node does not answer.
func (d *Directory) Locate(ctx context.Context, node, sandbox string) (w Whereabouts, err error) {
	done, err := d.read(ctx, clientv3.OpGet(d.of(offersKey, node, sandbox)), clientv3.OpGet(d.of(movedKey, node, sandbox)))
	if err != nil {
		return w, err
	}
	offer := found(done, 0)
	if offer.revision == 0 {
		return Whereabouts{TakenBy: string(found(done, 1).value)}, nil
	}
	var stored storedOffer
	if err := format.Decode(offer.value, formatVersion, &stored); err != nil {
		return w, unreadable(d.of(offersKey, node, sandbox), err)
	}
	return Whereabouts{Offer: &Offer{sandbox, node, stored.Needs, stored.Sealed, offer.revision}}, nil
}

// Record is what an offer's node stored with it.
func (d *Directory) Record(o *Offer) ([]byte, error) {
	record, err := d.secret.Open(o.sealed, o.Sandbox)
	return record, unreadable(d.of(offersKey, o.Node, o.Sandbox), err)
}

// Offered lists the sandboxes that a node has on offer.
func (d *Directory) Offered(ctx context.Context, node string) ([]string, error) {
	return d.names(ctx, offersKey, node)
}

func (d *Directory) names(ctx context.Context, kind, node string) ([]string, error) {
	keys, _, err := d.list(ctx, d.of(kind, node, ""), clientv3.WithKeysOnly())
	names := make([]string, len(keys))
	for i, k := range keys {
		names[i] = k.name
	}
	return names, err
}
