package machine

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/ebpf"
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
	unmounted   bool                 // its guest has not been given its disk as a root
	popularDisk bool                 // others are likely to start on the same disk, and to read the same of it

	vm    vmm.VM
	disk  *storage.Attachment
	slot  *ebpf.Slot
	conns connections

	// busy is held by a capture and by teardown, and guards what follows.
	busy    sync.Mutex
	current snapshot.Manifest  // what the next capture is laid over
	latest  *snapshot.Snapshot // holds current's layers, once there has been a capture
	cut     *snapshot.Snapshot // holds the disk's, if it has since been cut alone
	undo    undo.Stack

	frozenFS  *Conn // the guest's filesystem is frozen until this is closed
	frozenAt  time.Time
	frozenFor time.Duration // in all, since the guest's clock was set

	stop sync.Once
}

// start gathers the VM's resources and hands them to launch.
func (m *Machine) start(keepCached bool, launch func(vmm.Driver, vmm.Spec) (vmm.VM, error)) (err error) {
	defer m.undo.OnError(&err)
	from, uid := m.current, m.rt.newUID()
	driver := m.rt.drivers[from.VMM]
	if driver == nil {
		return fmt.Errorf("snapshot %s needs %s, which this server cannot run", from.ID, from.VMM)
	}
	if err := m.attach(uid, keepCached); err != nil {
		return err
	}
	m.vm, err = launch(driver, vmm.Spec{
		Shape: from.Shape, UID: uid, Net: m.slot.Namespace(),
		Dir: m.disk.Dir, Disk: m.disk.Disk, Tools: m.disk.Tools, Memory: m.disk.Memory,
	})
	if err != nil {
		return err
	}
	m.undo.Push(func() error {
		m.vm.Kill()
		err := m.disk.Abort() // a VMM that is waiting for its disk cannot die
		<-m.vm.Done()
		return err
	})
	if err := m.slot.Ready(); err != nil {
		return err
	}
	m.rt.machines.Add(1)
	return nil
}

func (m *Machine) attach(uid int, keepCached bool) error {
	from := m.current
	var both errgroup.Group
	both.Go(func() (err error) {
		m.slot, err = m.rt.network.Attach(uid)
		return err
	})
	both.Go(func() (err error) {
		m.disk, err = m.rt.storage.Attach(storage.AttachArgs{
			VM:     m.id,
			Disk:   storage.Stack{Size: storage.DiskSize, Layers: m.rt.snapshots.Describe(from.Disk), Traced: m.popularDisk},
			Tools:  storage.Stack{Size: from.ToolsBytes, Layers: m.rt.snapshots.Describe(from.Tools), Traced: true},
			Memory: storage.Stack{Size: from.MemoryBytes(), Layers: m.rt.snapshots.Describe(from.Memory), Traced: keepCached},
			// Blocks are rewritten in place, so only writes beyond the filesystem can reach this.
			Quota: int64(from.DiskMB+64) << 20,
			Keep:  keepCached,
		})
		return err
	})
	err := both.Wait()
	// The network is slow to go, and goes last: layers that compaction has replaced
	// should be deleted before the next are written.
	if m.slot != nil {
		m.undo.Push(m.slot.Close)
	}
	for _, origin := range m.origins { // the caller has held them so far
		m.undo.Do(origin.Hold().Release)
	}
	if m.disk != nil {
		m.undo.Push(m.disk.Close)
	}
	return err
}

// Stop ends the guest and every connection to it. What it had is given back in
// the background; Runtime.Wait waits for that.
func (m *Machine) Stop() {
	m.stop.Do(func() {
		m.rt.inUse.remove(m)
		m.vm.Kill()
		m.conns.closeAll()
		go func() {
			defer m.rt.machines.Done()
			m.busy.Lock()
			defer m.busy.Unlock()
			if err := m.undo.Run(); err != nil {
				slog.Warn("a VM's teardown failed", "vm", m.id, "error", err)
			}
			m.latest.Release()
			m.cut.Release()
		}()
	})
}

// Done is closed when the VMM has exited, by Stop or not.
func (m *Machine) Done() <-chan struct{} { return m.vm.Done() }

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

// Explain adds the VMM's fate and the end of the guest's console to err.
func (m *Machine) Explain(err error) error { return m.vm.Explain(err) }

func (m *Machine) abandon(err error) error {
	defer m.Stop()
	return m.Explain(err)
}
