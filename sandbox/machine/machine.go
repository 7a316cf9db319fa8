package machine

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/ebpf"
	"agentenv/internal/failpoint"
	"agentenv/internal/stage"
	"agentenv/internal/undo"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/vmm"
)

// Machine is one run of a guest, from a boot or a restore until Stop.
type Machine struct {
	rt          *Runtime
	id          string
	origins     []*snapshot.Snapshot // hold the layers that it starts on
	startMemory []string             // the layers of the file that the VMM maps
	memoryBytes int64
	unmounted   bool // its guest has not been given its disk as a root
	popularDisk bool // others are likely to start on the same disk, and to read the same of it

	vm    vmm.VM
	disk  *storage.Attachment
	slot  *ebpf.Slot
	conns connections

	strain  strain
	sandbox atomic.Bool

	// busy is held by a capture and by teardown, and guards what follows.
	busy    sync.Mutex
	current snapshot.Manifest  // what the next capture is laid over
	latest  *snapshot.Snapshot // holds current's layers, once there has been a capture
	cut     *snapshot.Snapshot // holds the disk's, if it has since been cut alone
	noted   *snapshot.Snapshot // holds those of its latest note
	undo    undo.Stack

	frozenFS  *Conn // the guest's filesystem is frozen until this is closed
	frozenAt  time.Time
	frozenFor time.Duration // in all, since the guest's clock was set

	lull atomic.Int64 // how long Stop leaves a frozen VMM alone
	stop sync.Once
}

// start takes over a berth, gives it the machine's layers, and has launch use up its spare.
func (m *Machine) start(b *berth, keepCached bool, clock *stage.Clock, launch func(vmm.Spec) (vmm.VM, error)) (err error) {
	defer m.undo.OnError(&err)
	m.id, m.slot, m.disk = b.id, b.slot, b.disk
	m.own()
	args := m.rt.attachArgs(m.current, m.popularDisk, keepCached)
	if args.Note, err = m.birthNote(b); err == nil {
		err = cmp.Or(m.disk.Attach(args), failpoint.RestoreAttached.Check())
	}
	if err != nil {
		b.spare.Discard()
		return err
	}
	// A template's own first start is left to show what it reads.
	if len(args.Memory.Layers) > 1 && (!keepCached || !m.current.Synced) {
		var filling sync.WaitGroup
		filling.Go(func() { _ = m.disk.Fill(args.Memory) }) // the guest's faults read the same
		m.undo.Do(filling.Wait)
	}
	clock.Lap("layers")
	if m.vm, err = launch(vmm.Spec{Shape: m.current.Shape, Disk: m.disk.Disk, Tools: m.disk.Tools, Memory: m.disk.Memory}); err != nil {
		return err
	}
	// A VMM that was started early has only its load to answer for.
	if at := m.vm.Timeline(); !clock.LapAt("jail", at.Born) {
		clock.LapAt("jail", at.Loading)
	}
	clock.Lap(stage.VMM)
	m.ownVMM()
	if err := cmp.Or(m.slot.Ready(), failpoint.RestoreLoaded.Check()); err != nil {
		return err
	}
	clock.Lap("network")
	m.rt.machines.add(1)
	return nil
}

// own has teardown give back the machine's network, its origins and its disk.
func (m *Machine) own() {
	// The network is slow to go, and goes last: layers that compaction has replaced
	// should be deleted before the next are written.
	m.undo.Push(func() error {
		if m.slot == nil {
			return nil
		}
		return m.slot.Close()
	})
	for _, origin := range m.origins { // the caller has held them so far
		m.undo.Do(origin.Hold().Release)
	}
	m.undo.Push(m.disk.Close)
}

// ownVMM has teardown, or the death of the storage process, end the VMM.
func (m *Machine) ownVMM() {
	unwatch := m.disk.WhenLost(func() { m.End(storage.ErrDied) })
	m.undo.Push(func() error {
		unwatch()
		m.vm.Kill()
		err := m.disk.Abort() // a VMM that is waiting for its disk cannot die
		<-m.vm.Done()
		return err
	})
}

func (r *Runtime) attachArgs(from snapshot.Manifest, popularDisk, keepCached bool) storage.AttachArgs {
	return storage.AttachArgs{
		Disk:   storage.Stack{Size: storage.DiskSize, Layers: r.snapshots.Describe(from.Disk), Traced: popularDisk},
		Tools:  storage.Stack{Size: from.ToolsBytes, Layers: r.snapshots.Describe(from.Tools), Traced: true},
		Memory: storage.Stack{Size: from.MemoryBytes(), Layers: r.snapshots.Describe(from.Memory), Traced: keepCached},
		// Blocks are rewritten in place, so only writes beyond the filesystem can reach this.
		Quota: int64(from.DiskMB+64) << 20,
		Keep:  keepCached,
	}
}

// Stop ends the guest and every connection to it. What it had is given back in
// the background; Runtime.Settle waits for that.
func (m *Machine) Stop() {
	m.stop.Do(func() {
		m.rt.inUse.remove(m)
		lull := time.Duration(m.lull.Load())
		if lull == 0 {
			m.vm.Kill()
		}
		m.conns.closeAll()
		m.rt.work.spawn(func() {
			defer m.rt.machines.add(-1)
			time.Sleep(lull)
			m.busy.Lock()
			defer m.busy.Unlock()
			if err := m.undo.Run(); err != nil {
				slog.Warn("a VM's teardown failed", "vm", m.id, "error", err)
			}
			m.latest.Release()
			m.cut.Release()
			m.noted.Release()
		})
	})
}

// ID is what a later server adopts the machine by.
func (m *Machine) ID() string { return m.id }

// Done is closed when the VMM has exited, by Stop or not.
func (m *Machine) Done() <-chan struct{} { return m.vm.Done() }

// IsSandbox is false for the machine of a build or a conversion.
func (m *Machine) IsSandbox() bool { return m.sandbox.Load() }

// PID is the VMM's process id on the host.
func (m *Machine) PID() int { return m.vm.PID() }

// WhileAlive returns a context that ends with the VMM, whose death nothing on the wire would show.
func (m *Machine) WhileAlive(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		select {
		case <-m.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

// Explain adds the VMM's fate and the end of the guest's console to err, or gives the cause that End was given.
func (m *Machine) Explain(err error) error {
	if cause := m.Ended(); cause != nil {
		return cause
	}
	if m.disk.Lost() {
		return storage.ErrDied
	}
	return m.vm.Explain(err)
}

func (m *Machine) abandon(err error) error {
	defer m.Stop()
	return m.Explain(err)
}
