package sandbox

import (
	"context"
	"sync"
	"time"

	"agentenv/ebpf"
	"agentenv/sandbox/lineage"
	"agentenv/snapshot"
	"agentenv/vmm"
)

// Brood is some of a fork's children.
type Brood struct {
	Snapshot  string          `json:"snapshot"`
	Needs     vmm.Needs       `json:"needs"`
	Ancestors lineage.Path    `json:"ancestors"`
	Options   Options         `json:"options"`
	Resolved  []ebpf.Resolved `json:"resolved"`
	Timeout   time.Duration   `json:"timeoutNanos"`
	Count     int             `json:"count"`
}

// Fork starts count copies of a running sandbox, which is frozen once and
// carries on. Each copy succeeds or fails alone, and gives up if ctx ends.
// The team's quota must have room for all of them.
func (m *Manager) Fork(ctx context.Context, id string, count int, timeout time.Duration, request Request) ([]Started, error) {
	if err := m.begin(); err != nil {
		return nil, err
	}
	defer m.operations.Done()
	parent, err := m.Get(id)
	if err == nil {
		err = m.reserveNew(parent.Team, parent.Shape, count)
	}
	if err != nil {
		return nil, err
	}
	snap, source, err := m.Snapshot(id, Whole)
	if err != nil {
		m.refund(parent.Team, parent.Shape, count)
		return nil, err
	}
	defer snap.Release()
	snap.Branch()
	source.Request = request
	network, _ := m.Network(id) // a source that has just gone has no addresses to pass on
	children := m.breed(ctx, snap, Brood{snap.ID, snap.Needs(), source.Lineage, source.Options, network.Resolved, timeout, count})
	m.noteFork(id, children)
	return children, nil
}

// breed offers other nodes the children that this one has no room for. Those that none takes wait for memory here.
func (m *Manager) breed(ctx context.Context, from *snapshot.Snapshot, b Brood) []Started {
	here := func(count int) []Started {
		return m.spawn(ctx, from, b.Ancestors, lineage.Fork, b.Options, b.Resolved, b.Timeout, count)
	}
	fit := b.Count
	if m.cluster != nil {
		fit = min(fit, m.cluster.Room(from.Shape))
	}
	if fit == b.Count {
		return here(fit)
	}
	var children []Started
	var first sync.WaitGroup
	first.Go(func() { children = here(fit) })
	rest := b
	rest.Count -= fit
	away := m.cluster.Spread(ctx, rest, func() error {
		from.Share()
		return from.Durability.Wait(ctx)
	})
	m.refund(b.Options.Team, from.Shape, len(away))
	away = append(away, here(rest.Count-len(away))...)
	first.Wait()
	return append(children, away...)
}

// Hatch starts children of a fork on another node, which holds its snapshot and has asked the team's quota.
func (m *Manager) Hatch(ctx context.Context, b Brood) ([]Started, error) {
	if err := m.begin(); err != nil {
		return nil, err
	}
	defer m.operations.Done()
	from, err := m.snapshots.Acquire(b.Snapshot)
	if err != nil {
		return nil, err
	}
	defer from.Release()
	if err := m.runtime.Abilities().Check(from.Needs()); err != nil {
		return nil, err
	}
	count := min(b.Count, m.cluster.Room(from.Shape))
	m.refund(b.Options.Team, from.Shape, -count)
	return m.spawn(ctx, from, b.Ancestors, lineage.Fork, b.Options, b.Resolved, b.Timeout, count), nil
}
