// Package machine joins a VMM, its storage and its network into one running
// guest, and offers the two primitives that every operation is made of:
// restoring a snapshot, and capturing one.
//
// A Machine's Capture, Thaw and control calls are made one at a time. Dial,
// Stop and Done may be called at any time.
package machine

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/ebpf"
	"agentenv/envd/api"
	"agentenv/internal/ident"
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

// Runtime starts machines. It is safe for concurrent use.
type Runtime struct {
	storage   *storage.Client
	network   *ebpf.Network
	snapshots *snapshot.Store
	drivers   map[string]vmm.Driver

	nextUID  atomic.Uint32
	starting chan struct{} // bounds starts, so that a burst does not make every one of them late
	machines sync.WaitGroup
}

// NewRuntime returns a runtime that can restore the snapshots of any of drivers.
func NewRuntime(st *storage.Client, network *ebpf.Network, snapshots *snapshot.Store, drivers ...vmm.Driver) *Runtime {
	r := &Runtime{
		storage: st, network: network, snapshots: snapshots,
		drivers:  map[string]vmm.Driver{},
		starting: make(chan struct{}, 2*runtime.NumCPU()),
	}
	for _, d := range drivers {
		r.drivers[d.Name()] = d
	}
	r.nextUID.Store(rand.Uint32N(uidCount)) // apart from any other server's on this host
	return r
}

// Wait returns once every machine has been stopped and has given back all it had.
func (r *Runtime) Wait() { r.machines.Wait() }

// Boot starts a kernel on the VMM, shape, disk and tools that from names, and
// returns when envd has made the disk its root.
func (r *Runtime) Boot(ctx context.Context, from snapshot.Manifest, kernel vmm.Kernel) (*Machine, error) {
	ctx, cancel := context.WithTimeout(ctx, bootTimeout)
	defer cancel()
	m := r.newMachine(from, nil)
	err := m.start(false, func(d vmm.Driver, spec vmm.Spec) (vmm.VM, error) { return d.Boot(ctx, spec, kernel) })
	if err != nil {
		return nil, err
	}
	if err := m.control(ctx, api.RouteRoot, nil); err != nil {
		return nil, m.abandon(fmt.Errorf("boot: %w", err))
	}
	return m, nil
}

// Restore starts a machine from snap, and returns when envd has taken identity,
// whose clock and entropy it fills in. popular says that snap is likely to be
// restored again, and so is worth keeping cached.
func (r *Runtime) Restore(ctx context.Context, snap *snapshot.Snapshot, identity api.Init, popular bool) (*Machine, error) {
	select {
	case r.starting <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	// A guest that is slow to answer must not keep others from starting.
	next := sync.OnceFunc(func() { <-r.starting })
	defer next()
	defer time.AfterFunc(5*time.Second, next).Stop()
	ctx, cancel := context.WithTimeout(ctx, restoreTimeout)
	defer cancel()

	saved, err := snap.Saved()
	if err != nil {
		return nil, err
	}
	m := r.newMachine(snap.Manifest, snap)
	err = m.start(popular, func(d vmm.Driver, spec vmm.Spec) (vmm.VM, error) { return d.Restore(ctx, spec, saved) })
	if err != nil {
		return nil, err
	}
	if err := m.Init(ctx, identity); err != nil {
		return nil, m.abandon(fmt.Errorf("the restored guest did not answer: %w", err))
	}
	return m, nil
}

func (r *Runtime) newMachine(from snapshot.Manifest, origin *snapshot.Snapshot) *Machine {
	m := &Machine{rt: r, id: ident.New(), startMemory: from.Memory, current: from}
	if origin != nil {
		m.undo.Do(origin.Hold().Release)
	}
	return m
}

func (r *Runtime) newUID() int { return firstUID + int(r.nextUID.Add(1)%uidCount) }
