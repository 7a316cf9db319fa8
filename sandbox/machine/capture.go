package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"agentenv/envd/api"
	"agentenv/internal/failpoint"
	"agentenv/internal/ident"
	"agentenv/internal/stage"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/vmm"
)

// After says what the guest does once it has been captured.
type After bool

// A frozen guest must be stopped or thawed by the caller.
const (
	CarryOn    After = false
	StayFrozen After = true
)

// stateAllowance is the staging space set aside for a VMM's state and a manifest.
const stateAllowance = 4 << 20

// What follows a capture, its commit and its VMM's exit, would slow its acknowledgement on a
// busy host. So it waits for as long as the guest was frozen, up to maxLull.
const maxLull = 250 * time.Millisecond

// Capture returns a held snapshot of the guest as it is. After an error the
// guest is running and its next capture is whole, unless its VMM has died.
//
// ctx ends only the wait for room in staging: a capture that is cut short saves nothing.
func (m *Machine) Capture(ctx context.Context, after After) (*snapshot.Snapshot, error) {
	return m.capture(ctx, after, false)
}

// CaptureTemplate is Capture for a snapshot whose disk may be used without its
// memory. The guest stays frozen.
func (m *Machine) CaptureTemplate(ctx context.Context) (*snapshot.Snapshot, error) {
	if err := m.control(ctx, api.RouteSync, nil); err != nil {
		return nil, err
	}
	return m.capture(ctx, StayFrozen, true)
}

func (m *Machine) capture(ctx context.Context, after After, synced bool) (*snapshot.Snapshot, error) {
	clock := stage.Start("capture")
	defer clock.Stop()
	m.busy.Lock()
	defer m.busy.Unlock()
	// Memory comes first: a capture that waits for it must leave staging to the pauses that would free some.
	done, err := m.admitCapture(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	release, err := m.rt.storage.Reserve(ctx, m.current.MemoryBytes()+stateAllowance)
	if err != nil {
		return nil, err
	}
	defer release()
	clock.Lap("queue")
	defer m.conns.keepNoneIdle()()
	if err := cmp.Or(failpoint.CaptureReserved.Check(), m.disk.Prepare()); err != nil {
		return nil, err
	}
	clock.Lap("writeback")

	next, state, err := m.freezeAndCut(clock)
	if err != nil {
		return nil, errors.Join(err, m.Thaw())
	}
	failpoint.CaptureCut.Pass()
	if after == CarryOn {
		err = m.Thaw()
		clock.Lap(stage.VMM)
	}
	// From the cut on, the machine's next capture needs these layers whatever else fails.
	next.Synced = synced
	lull := min(time.Since(m.frozenAt), maxLull)
	if after == StayFrozen {
		m.lull.Store(int64(lull))
	}
	snap, stageErr := m.rt.snapshots.AddTimed(next, state, snapshot.Timing{Lull: lull, Last: after == StayFrozen})
	clock.Lap("manifest")
	failpoint.CaptureStaged.Pass()
	m.latest.Release()
	m.latest, m.current = snap, snap.Manifest
	if stageErr != nil && after == StayFrozen {
		err = m.Thaw()
	}
	if err := errors.Join(stageErr, err); err != nil {
		return nil, err
	}
	return snap.Hold(), nil
}

// freezeAndCut is all that happens while the guest is frozen.
func (m *Machine) freezeAndCut(clock *stage.Clock) (next snapshot.Manifest, state []byte, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), captureTimeout)
	defer cancel()
	m.frozenAt = time.Now()
	if err := cmp.Or(m.vm.Freeze(ctx), failpoint.CaptureFrozen.Check()); err != nil {
		return next, nil, err
	}
	diff, err := m.vm.Save(ctx)
	if err := cmp.Or(err, failpoint.CaptureSaved.Check()); err != nil {
		return next, nil, err
	}
	clock.Lap(stage.VMM)
	defer clock.Lap("cut")
	next = m.current
	next.ID, next.Parent, next.CreatedAt, next.VMMVersion = ident.New(), m.current.ID, time.Now().UTC(), diff.Version
	if diff.Base == vmm.SinceStart {
		next.Memory = m.startMemory
	}
	args := storage.CaptureArgs{Diff: diff.Path, MemoryLayer: next.ID + ".memory", DiskLayer: next.ID + ".disk"}
	diskChanged, err := m.stageOver(next, args)
	if err != nil {
		return next, nil, err
	}
	if next.Memory = laid(next.Memory, args.MemoryLayer); diskChanged {
		next.Disk = laid(next.Disk, args.DiskLayer)
	}
	return next, diff.State, nil
}

// Thaw lets a frozen guest run on. One that cannot is killed, so that it is
// never shown as running.
func (m *Machine) Thaw() error {
	m.lull.Store(0)
	if m.frozenFS != nil {
		m.thawFS()
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), captureTimeout)
	defer cancel()
	if err := m.vm.Thaw(ctx); err != nil {
		defer m.vm.Kill()
		return m.Explain(fmt.Errorf("the guest could not be thawed: %w", err))
	}
	m.frozenFor += time.Since(m.frozenAt)
	return nil
}
