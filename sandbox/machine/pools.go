package machine

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"time"

	"agentenv/internal/stage"
	"agentenv/sandbox/machine/pool"
	"agentenv/snapshot"
	"agentenv/vmm"
)

// Pools bounds what is made ahead of need.
type Pools struct {
	// Warm counts restored guests, and Spare the berths that wait for any snapshot.
	Warm, Spare int
	// Idle is how long either is kept without being asked for, and how long a pause's resume is expected.
	Idle time.Duration
}

// warmKey is equal for snapshots whose guests are. Each request makes a new snapshot of a disk alone.
type warmKey struct {
	snapshot string // or
	disk     string // its top layer, with
	shape    vmm.Shape
	defaults string
}

func warmKeyOf(m snapshot.Manifest) warmKey {
	if !m.DiskOnly() {
		return warmKey{snapshot: m.ID}
	}
	return warmKey{disk: topOf(m.Disk), shape: m.Shape, defaults: fmt.Sprintf("%#v", m.Defaults)}
}

func topOf(layers []string) string {
	if len(layers) == 0 {
		return ""
	}
	return layers[len(layers)-1]
}

func (r *Runtime) openPools(limits Pools) {
	// While starts wait for a processor, as a large fork's do, restocking would only make them later.
	makers, roomy := max(1, runtime.NumCPU()/4), func() bool { return r.queued.Load() == 0 && r.gate.Roomy() }
	r.idle = limits.Idle
	r.open, r.closing = context.WithCancel(context.Background())
	r.berths = pool.New[release](pool.Config[*berth]{
		Name: "spare", Limit: limits.Spare, Makers: makers, Idle: limits.Idle, Roomy: roomy, Busy: r.work.add, Discard: (*berth).discard,
	})
	r.warm = pool.New[warmKey](pool.Config[*Machine]{
		Name: "warm", Limit: limits.Warm, Makers: makers, Idle: limits.Idle, Roomy: roomy, Busy: r.work.add, Discard: (*Machine).Stop,
	})
	r.snapshots.OnUnname(func(m snapshot.Manifest) {
		r.warm.Drop(func(key warmKey) bool { return key.snapshot == m.ID || key.snapshot == "" && key.disk == topOf(m.Disk) })
	})
}

// takeBerth makes one if the pool has none. done is for when the machine has started, or failed to.
func (r *Runtime) takeBerth(ctx context.Context, of release) (b *berth, done func(), err error) {
	b, ok, done := r.berths.Take(ctx, of, func() pool.Recipe[*berth] {
		return pool.Recipe[*berth]{Make: func() (*berth, error) { return r.newBerth(of) }}
	})
	if !ok {
		b, err = r.newBerth(of)
	}
	return b, done, err
}

// takeWarm returns a frozen guest of snap that has no identity yet, or nil.
func (r *Runtime) takeWarm(ctx context.Context, snap *snapshot.Snapshot) (m *Machine, done func()) {
	m, _, done = r.warm.Take(ctx, warmKeyOf(snap.Manifest), func() pool.Recipe[*Machine] {
		return pool.Recipe[*Machine]{Make: func() (*Machine, error) { return r.prewarm(snap) }, Release: snap.Hold().Release}
	})
	return m, done
}

// prewarm runs a guest until it has answered once, so that the pages and code of an answer are at hand.
func (r *Runtime) prewarm(snap *snapshot.Snapshot) (*Machine, error) {
	ctx, cancel := context.WithTimeout(r.open, restoreTimeout)
	defer cancel()
	m, err := r.restoreAny(ctx, snap, Owner{}, ahead)
	if err != nil {
		if r.open.Err() == nil {
			slog.Warn("could not restore a guest ahead of need", "snapshot", snap.ID, "error", err)
		}
		return nil, err
	}
	m.busy.Lock()
	defer m.busy.Unlock()
	if err := m.vm.Freeze(ctx); err != nil {
		return nil, m.abandon(err)
	}
	return m, nil
}

// assign gives a warm guest its policy, its identity, and a clock and entropy that are fresh again.
func (m *Machine) assign(ctx context.Context, owner Owner, clock *stage.Clock) error {
	ctx, cancel := context.WithTimeout(ctx, restoreTimeout)
	defer cancel()
	if err := owner.enforce(m.slot); err != nil {
		return m.abandon(err)
	}
	if err := m.vm.Thaw(ctx); err != nil {
		return m.abandon(err)
	}
	clock.Lap(stage.VMM)
	defer clock.Lap(stage.Guest)
	if err := m.Init(ctx, owner.Identity); err != nil {
		return m.abandon(err)
	}
	return nil
}

// Expect says that snap, which is durable, is likely to be restored once before long.
func (r *Runtime) Expect(snap *snapshot.Snapshot) {
	if snap.DiskOnly() || !r.gate.Roomy() {
		return
	}
	snap.Hold()
	r.work.spawn(func() {
		defer snap.Release()
		if err := r.storage.Expect(r.attachArgs(snap.Manifest, false, false), r.idle); err != nil {
			slog.Debug("could not prepare for a resume", "snapshot", snap.ID, "error", err)
		}
	})
}

// IsWarm reports whether a guest of that snapshot waits in a pool.
func (r *Runtime) IsWarm(m snapshot.Manifest) bool { return r.warm.Has(warmKeyOf(m)) }

// DrainWarm ends the guests that wait in a pool.
func (r *Runtime) DrainWarm() { r.warm.Drain() }

// DrainPools gives up all that has been made ahead of need. Their memory comes back in the background.
func (r *Runtime) DrainPools() {
	r.warm.Drain()
	r.berths.Drain()
	r.work.spawn(func() {
		if err := r.storage.ExpectNone(); err != nil {
			slog.Warn("could not close the files of expected resumes", "error", err)
		}
	})
}
