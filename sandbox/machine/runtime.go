// Package machine joins a VMM, its storage and its network into one running
// guest, and offers the two primitives that every operation is made of:
// restoring a snapshot, and capturing one.
//
// A Machine's Capture, Thaw and control calls are made one at a time. Dial,
// Stop and Done may be called at any time.
package machine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/ebpf"
	"agentenv/envd/api"
	"agentenv/internal/stage"
	"agentenv/repo"
	"agentenv/sandbox/machine/pool"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/vmm"
)

// Deadlines are generous, because an emulated guest on a busy host is slow.
const (
	bootTimeout    = 3 * time.Minute
	restoreTimeout = 2 * time.Minute
	captureTimeout = 5 * time.Minute
	clockTimeout   = 5 * time.Second
)

// VMMs run under uids from a range far above those of people and containers.
const (
	firstUID = 0x7100_0000
	uidCount = 0x0e00_0000
)

var errNoAnswer = errors.New("the restored guest did not answer")

// Runtime starts machines. It is safe for concurrent use.
type Runtime struct {
	storage   *storage.Client
	network   *ebpf.Network
	snapshots *snapshot.Store
	drivers   map[string]vmm.Driver
	abilities vmm.Abilities
	blanks    blanks
	gate      Gate
	inUse     roster
	legacies  sync.Map // an earlier server's machines by id, until they are adopted

	berths  *pool.Pool[release, *berth]
	warm    *pool.Pool[warmKey, *Machine]
	idle    time.Duration
	open    context.Context // ends with Close
	closing context.CancelFunc
	work    work // teardowns and restocking

	nextUID  atomic.Uint32
	starting chan struct{} // bounds starts, so that a burst does not make every one of them late
	queued   atomic.Int64  // starts that wait for it
	machines work
}

// New returns a runtime that can restore the snapshots of any of drivers.
func New(st *storage.Client, network *ebpf.Network, snapshots *snapshot.Store, pools Pools, drivers ...vmm.Driver) *Runtime {
	r := &Runtime{
		storage: st, network: network, snapshots: snapshots, gate: openGate{},
		drivers:   map[string]vmm.Driver{},
		abilities: vmm.Abilities{Releases: map[string][]string{}, CPU: vmm.HostCPU()},
		starting:  make(chan struct{}, 2*runtime.NumCPU()),
	}
	for _, d := range drivers {
		r.drivers[d.Name()], r.abilities.Releases[d.Name()] = d, d.Releases()
	}
	r.nextUID.Store(rand.Uint32N(uidCount)) // apart from any other server's on this host
	r.blanks.shelf = snapshot.OwnShelf[blankRecord](snapshots, repo.Blanks)
	r.openPools(pools)
	return r
}

// Abilities says which snapshots it can restore.
func (r *Runtime) Abilities() vmm.Abilities { return r.abilities }

// Settle returns once nothing is being torn down or made ahead of need.
func (r *Runtime) Settle() { r.work.wait() }

// ClosePools empties the pools for good.
func (r *Runtime) ClosePools() {
	r.closing()
	r.warm.Close()
	r.berths.Close()
	r.work.wait()
}

// Close is ClosePools, and returns once every machine has been stopped and has given back all it had.
func (r *Runtime) Close() {
	r.ClosePools()
	r.machines.wait()
	r.work.wait()
}

// Owner is whom a machine is started for. The zero value is no one.
type Owner struct {
	// Identity has its clock and entropy filled in.
	Identity api.Init
	// Policy is in force before the guest runs. With none, all that it sends but to the node is lost in silence.
	Policy *ebpf.Policy
}

func (o Owner) enforce(slot *ebpf.Slot) error {
	if o.Policy == nil {
		return nil
	}
	return slot.SetPolicy(*o.Policy)
}

// Restore starts a machine from snap, and returns when envd has taken its
// owner's identity. popular says that snap is likely to be
// restored again, and so is worth keeping cached and warm. A snapshot that is only
// a disk is given to the blank snapshot of its shape.
func (r *Runtime) Restore(ctx context.Context, snap *snapshot.Snapshot, owner Owner, popular bool) (*Machine, error) {
	if err := r.abilities.Check(snap.Needs()); err != nil {
		return nil, err
	}
	if !popular {
		return r.restoreAny(ctx, snap, owner, once)
	}
	// A disk's default user and directory are made as it is mounted, which a warm guest has done.
	if owner.Identity.DefaultUser == "" && owner.Identity.DefaultWorkdir == "" {
		clock := stage.Start("warm_start")
		m, done := r.takeWarm(ctx, snap)
		defer done()
		if m != nil {
			defer clock.Stop()
			clock.Lap("queue")
			err := m.assign(ctx, owner, clock)
			if err == nil {
				r.inUse.add(m)
				return m, nil
			}
			slog.Warn("a warm guest failed, so another is restored", "snapshot", snap.ID, "error", err)
		}
	}
	return r.restoreAny(ctx, snap, owner, often)
}

// demand is why a snapshot is being restored.
type demand int

const (
	once  demand = iota
	often        // others are likely to start from it too
	ahead        // likewise, and this start is for the pool
)

// clock times a start, apart from the others if nobody waits for it.
func (d demand) clock(operation string) *stage.Clock {
	if d == ahead {
		operation = "prewarm"
	}
	return stage.Start(operation)
}

func (r *Runtime) restoreAny(ctx context.Context, snap *snapshot.Snapshot, owner Owner, why demand) (*Machine, error) {
	if snap.DiskOnly() {
		return r.startFromDisk(ctx, snap, owner, why)
	}
	return r.restore(ctx, snap, snap, owner, why)
}

// restore starts a machine with snap's memory and VMM state, and disk's disk.
// why is said of disk. If snap is another it is a blank, and those are always in demand.
func (r *Runtime) restore(ctx context.Context, snap, disk *snapshot.Snapshot, owner Owner, why demand) (*Machine, error) {
	clock := why.clock("restore")
	defer clock.Stop()
	saved, err := snap.Saved()
	if err != nil {
		return nil, err
	}
	clock.Lap("state")
	wanted, popular := why != ahead, why != once
	if wanted { // the pool bounds the others itself, and makes none when memory is short
		done, err := r.awaitTurn(ctx, snap.Shape)
		if err != nil {
			return nil, err
		}
		defer done()
	}
	clock.Lap("queue")
	ctx, cancel := context.WithTimeout(ctx, restoreTimeout)
	defer cancel()

	from := snap.Manifest
	from.ID, from.Disk, from.DiskMB, from.Defaults = disk.ID, disk.Disk, disk.DiskMB, disk.Defaults
	// A snapshot never changes and no one has used the machine yet, so a second try
	// loses nothing.
	for retry := true; ; retry = false {
		m := r.newMachine(from, snap, disk)
		m.popularDisk = popular
		err := m.wake(ctx, saved, owner, popular || snap != disk, clock)
		if err == nil {
			if wanted {
				r.inUse.add(m)
			}
			return m, nil
		}
		if !retry || ctx.Err() != nil {
			return nil, err
		}
		r.berths.Drain() // whatever ended one spare may have ended all
		slog.Warn("a restore failed, and is tried once more", "snapshot", snap.ID, "error", err)
	}
}

// awaitTurn waits for memory, and then for a processor.
func (r *Runtime) awaitTurn(ctx context.Context, shape vmm.Shape) (done func(), err error) {
	started, err := r.gate.Admit(ctx, shape)
	if err != nil {
		return nil, err
	}
	r.queued.Add(1)
	defer r.queued.Add(-1)
	select {
	case r.starting <- struct{}{}:
	case <-ctx.Done():
		started()
		return nil, ctx.Err()
	}
	// A guest that is slow to answer must not keep others from starting.
	next := sync.OnceFunc(func() { <-r.starting })
	slow := time.AfterFunc(5*time.Second, next)
	return func() {
		slow.Stop()
		next()
		started()
	}, nil
}

func (m *Machine) wake(ctx context.Context, saved vmm.Saved, owner Owner, popular bool, clock *stage.Clock) error {
	b, done, err := m.rt.takeBerth(ctx, release{m.current.VMM, saved.Version})
	defer done()
	if err != nil {
		return err
	}
	if err := owner.enforce(b.slot); err != nil {
		b.discard()
		return err
	}
	clock.Lap("berth")
	err = m.start(b, popular, clock, func(spec vmm.Spec) (vmm.VM, error) { return b.spare.Restore(ctx, spec, saved) })
	if err != nil {
		return err
	}
	defer clock.Lap(stage.Guest)
	if err := m.Init(ctx, owner.Identity); err != nil {
		return m.abandon(fmt.Errorf("%w: %w", errNoAnswer, err))
	}
	return nil
}

// boot starts a kernel in place of a snapshot.
func (m *Machine) boot(ctx context.Context, g Guest) error {
	b, err := m.rt.newBerth(release{g.Driver.Name(), g.Driver.Version()})
	if err != nil {
		return err
	}
	return m.start(b, false, stage.Start("boot"), func(spec vmm.Spec) (vmm.VM, error) { return b.spare.Boot(ctx, spec, g.Kernel) })
}

// newMachine prepares a machine on from's layers, which origins hold.
func (r *Runtime) newMachine(from snapshot.Manifest, origins ...*snapshot.Snapshot) *Machine {
	return &Machine{rt: r, origins: origins, startMemory: from.Memory, memoryBytes: from.MemoryBytes(), current: from}
}

func (r *Runtime) newUID() int { return firstUID + int(r.nextUID.Add(1)%uidCount) }
