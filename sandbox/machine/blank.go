package machine

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"agentenv/envd/api"
	"agentenv/internal/stage"
	"agentenv/snapshot"
	"agentenv/vmm"
)

// maxBlanks bounds the shapes whose blank snapshot is kept. The oldest goes first.
const maxBlanks = 32

// Guest is what machines run that start from a disk alone.
type Guest struct {
	Driver vmm.Driver
	Kernel vmm.Kernel
	Tools  string // a sparse ext4 image
	// The fingerprints of Kernel and Tools.
	KernelID, ToolsID string
	// HostCPU and CPU are as in a manifest.
	HostCPU, CPU string
}

// ID changes with anything that makes a snapshot of the guest stale.
func (g Guest) ID() string {
	return fmt.Sprintf("%s %s; kernel %s, tools %s; %s %s", g.Driver.Name(), g.Driver.Version(), g.KernelID, g.ToolsID, g.HostCPU, g.CPU)
}

// blanks are the snapshots, one for each shape, of a guest that has booted and
// waits for a disk. Nothing else boots a kernel.
type blanks struct {
	guest  Guest
	shelf  *snapshot.Shelf[blankRecord]
	making sync.Map // by shape, a channel with room for whoever is making that one
}

// blanksKey is that of the one record that a node has.
const blanksKey = "all"

type blankRecord struct {
	Guest  string  `json:"guest"`
	Blanks []blank `json:"blanks"` // oldest first
}

type blank struct {
	vmm.Shape
	snapshot.Pointer
}

func (r blankRecord) Title() string { return "blank snapshots" }

func (r blankRecord) Pointers() (pointers []snapshot.Pointer) {
	for _, b := range r.Blanks {
		pointers = append(pointers, b.Pointer)
	}
	return pointers
}

// UseGuest sets what disks are started on. No start may be under way.
func (r *Runtime) UseGuest(g Guest) { r.blanks.guest = g }

// Guest is what UseGuest was given.
func (r *Runtime) Guest() Guest { return r.blanks.guest }

// blank holds the blank snapshot of a shape, which it makes if need be.
func (r *Runtime) blank(ctx context.Context, shape vmm.Shape) (*snapshot.Snapshot, error) {
	b := &r.blanks
	if snap, err := b.find(shape); snap != nil || err != nil {
		return snap, err
	}
	turn, _ := b.making.LoadOrStore(shape, make(chan struct{}, 1))
	select {
	case turn.(chan struct{}) <- struct{}{}:
		defer func() { <-turn.(chan struct{}) }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if snap, err := b.find(shape); snap != nil || err != nil {
		return snap, err
	}
	slog.Info("booting a kernel for a new shape", "cpus", shape.CPUs, "memoryMB", shape.MemoryMB)
	snap, err := r.makeBlank(ctx, shape)
	if err != nil {
		return nil, fmt.Errorf("boot %d CPUs and %d MiB: %w", shape.CPUs, shape.MemoryMB, err)
	}
	if err := b.add(snap); err != nil {
		slog.Warn("could not keep a blank snapshot, so its shape may be booted again", "error", err)
	}
	return snap, nil
}

func (r *Runtime) makeBlank(ctx context.Context, shape vmm.Shape) (*snapshot.Snapshot, error) {
	ctx, cancel := context.WithTimeout(ctx, bootTimeout)
	defer cancel()
	g := r.blanks.guest
	tools, err := r.Import(ctx, g.Tools, g.ToolsID)
	if err != nil {
		return nil, err
	}
	defer tools.Release()
	m := r.newMachine(snapshot.Manifest{
		Shape: shape, VMM: g.Driver.Name(), Guest: g.KernelID, Envd: api.Version, HostCPU: g.HostCPU, CPU: g.CPU,
		Tools: tools.Disk, ToolsBytes: int64(tools.DiskMB) << 20,
	}, tools)
	started, err := r.gate.Admit(ctx, shape)
	if err != nil {
		return nil, err
	}
	defer started()
	if err := m.boot(ctx, g); err != nil {
		return nil, err
	}
	defer m.Stop()
	if err := m.Init(ctx, api.Init{}); err != nil {
		return nil, m.Explain(err)
	}
	m.Settle(ctx)
	return m.Capture(ctx, StayFrozen)
}

// DiscardBlanks has every shape booted again.
func (r *Runtime) DiscardBlanks() error {
	_, err := r.blanks.shelf.Update(blanksKey, nil, func(record *blankRecord) error {
		record.Blanks = nil
		return nil
	})
	return err
}

// find holds the present guest's blank of a shape, if it has one that is whole.
func (b *blanks) find(shape vmm.Shape) (*snapshot.Snapshot, error) {
	_, snap, err := b.shelf.Hold(blanksKey, func(r blankRecord) string {
		i := slices.IndexFunc(r.Blanks, func(b blank) bool { return b.Shape == shape })
		if i < 0 || r.Guest != b.guest.ID() {
			return ""
		}
		return r.Blanks[i].Snapshot
	})
	if snapshot.Gone(err) {
		return nil, nil
	}
	return snap, err
}

func (b *blanks) add(snap *snapshot.Snapshot) error {
	_, err := b.shelf.Update(blanksKey, snap, func(r *blankRecord) error {
		stale := r.Guest != b.guest.ID()
		kept := slices.DeleteFunc(r.Blanks, func(b blank) bool { return stale || b.Shape == snap.Shape })
		kept = append(kept, blank{snap.Shape, snapshot.Pointer{Snapshot: snap.ID}})
		*r = blankRecord{b.guest.ID(), kept[max(0, len(kept)-maxBlanks):]}
		return nil
	})
	return err
}

// Unmounted starts a machine of disk's shape whose guest has the disk but has not mounted it.
func (r *Runtime) Unmounted(ctx context.Context, disk *snapshot.Snapshot, identity api.Init) (*Machine, error) {
	return r.unmounted(ctx, disk, Owner{Identity: identity}, once)
}

func (r *Runtime) unmounted(ctx context.Context, disk *snapshot.Snapshot, owner Owner, why demand) (*Machine, error) {
	blank, err := r.blank(ctx, disk.Shape)
	if err != nil {
		return nil, err
	}
	defer blank.Release()
	identity := &owner.Identity
	defaults := disk.Defaults.With(defaultsOf(*identity))
	identity.EnvVars, identity.DefaultUser, identity.DefaultWorkdir = defaults.Env, defaults.User, defaults.Workdir
	m, err := r.restore(ctx, blank, disk, owner, why)
	if err == nil {
		m.unmounted = true
	}
	return m, err
}

func (r *Runtime) startFromDisk(ctx context.Context, disk *snapshot.Snapshot, owner Owner, why demand) (*Machine, error) {
	m, err := r.unmounted(ctx, disk, owner, why)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, restoreTimeout)
	defer cancel()
	clock := why.clock("mount")
	defer clock.Stop()
	defer clock.Lap(stage.Guest)
	if err := m.control(ctx, api.RouteRoot, nil); err != nil {
		return nil, m.abandon(fmt.Errorf("the guest could not mount its disk: %w", err))
	}
	m.unmounted = false
	return m, nil
}
