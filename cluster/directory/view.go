package directory

import (
	"cmp"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	"agentenv/cluster"
	"agentenv/cluster/link"
	"agentenv/internal/format"
)

// Node is a member.
type Node struct {
	link.Peer
	Host string `json:"host"`
	// Chunks is the address at which it serves its cache to other nodes, if it does.
	Chunks string `json:"chunks,omitempty"`

	// What the operator has said of it. One that is removed is dead too, and is in no View.
	Draining bool `json:"draining,omitempty"`
	Dead     bool `json:"dead,omitempty"`
	Removed  bool `json:"removed,omitempty"`

	// DownSince is when this process saw that it had no lease. It is zero while it has one.
	DownSince time.Time `json:"-"`
}

// Alive reports whether the node has a lease. One that has none may only be cut off from etcd.
func (n Node) Alive() bool { return n.DownSince.IsZero() }

// Accepts reports whether the node may be given sandboxes.
func (n Node) Accepts() bool { return n.Alive() && !n.Draining && !n.Dead }

type storedNode struct {
	Version int `json:"version"`
	Node
}

type storedScheduler struct {
	Version int `json:"version"`
	link.Peer
}

// View is the members at one moment. It never changes. While etcd is down the last one stands.
type View struct {
	// Both are in the order of their ids.
	Nodes      []Node
	Schedulers []link.Peer
	// Loaded is false until etcd has been read.
	Loaded bool

	byTag      map[string]int
	superseded chan struct{}
}

func newView(nodes []Node, schedulers []link.Peer) *View {
	v := &View{Nodes: nodes, Schedulers: schedulers, byTag: make(map[string]int, len(nodes)), superseded: make(chan struct{})}
	slices.SortFunc(nodes, func(a, b Node) int { return cmp.Compare(a.ID, b.ID) })
	slices.SortFunc(schedulers, func(a, b link.Peer) int { return cmp.Compare(a.ID, b.ID) })
	for i, n := range nodes {
		v.byTag[cluster.Tag(n.ID)] = i
	}
	return v
}

// View returns the latest.
func (d *Directory) View() *View { return d.view.Load() }

// Superseded is closed when there is a later view.
func (v *View) Superseded() <-chan struct{} { return v.superseded }

// Node finds a node by its id or its tag.
func (v *View) Node(id string) (Node, bool) {
	if i, ok := v.byTag[cluster.Tag(id)]; ok && strings.HasPrefix(v.Nodes[i].ID, id) {
		return v.Nodes[i], true
	}
	return Node{}, false
}

func (d *Directory) followMembers() {
	nodes, alive, schedulers := map[string]Node{}, map[string]bool{}, map[string]link.Peer{}
	d.follow(d.key(membersKey), func(changes []change, afresh bool) {
		if afresh {
			clear(nodes)
			clear(alive)
			clear(schedulers)
		}
		for _, c := range changes {
			kind, id, _ := strings.Cut(c.name, "/")
			switch membersKey + kind + "/" {
			case aliveKey:
				alive[id] = !c.deleted
			case nodesKey:
				var stored storedNode
				if delete(nodes, id); c.decode(&stored) && !stored.Removed {
					nodes[id] = stored.Node
				}
			case schedulersKey:
				var stored storedScheduler
				if delete(schedulers, id); c.decode(&stored) {
					schedulers[id] = stored.Peer
				}
			}
		}
		maps.DeleteFunc(alive, func(_ string, is bool) bool { return !is })
		old, list := d.View(), make([]Node, 0, len(nodes))
		for id, n := range nodes {
			if before, _ := old.Node(id); !alive[id] {
				n.DownSince = cmp.Or(before.DownSince, time.Now())
			}
			list = append(list, n)
		}
		next := newView(list, slices.Collect(maps.Values(schedulers)))
		next.Loaded = true
		d.view.Store(next)
		close(old.superseded)
	})
}

// decode reports whether the change left a value that this build can read.
func (c change) decode(v any) bool {
	if c.deleted {
		return false
	}
	err := format.Decode(c.value, formatVersion, v)
	if err != nil {
		slog.Error("a member in etcd is passed over", "key", c.name, "error", err)
	}
	return err == nil
}
