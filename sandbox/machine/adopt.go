package machine

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"os"
	"slices"

	"agentenv/internal/format"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/vmm"
)

// A machine outlives the server. All that the next one needs to adopt it is in two notes,
// which the storage process takes with the Attach and with each capture. So they cost
// no call of their own, and can never be behind the layers that the VM has.

// birthVersion is the newest format of a birth that this build reads, and the one it writes.
const birthVersion = 1

// birth is the note of what never changes.
type birth struct {
	Version int             `json:"version"`
	UID     int             `json:"uid"`
	Addr    netip.Addr      `json:"addr"`
	VMM     string          `json:"vmm"`
	Release string          `json:"release"`
	Layers  json.RawMessage `json:"layers"` // those that it started on
}

func (m *Machine) birthNote(b *berth) ([]byte, error) {
	layers, err := m.rt.snapshots.Note(m.current)
	if err != nil {
		return nil, err
	}
	return json.Marshal(birth{birthVersion, b.uid, b.slot.Addr(), b.of.vmm, b.of.version, layers})
}

func birthOf(s storage.Survivor) (b birth, err error) {
	if err := format.Decode(s.Note, birthVersion, &b); err != nil {
		return b, fmt.Errorf("cannot read the note of the running VM %s: %w", s.VM, err)
	}
	return b, nil
}

// stageOver has the storage process stage args' layers, which go over those of base.
func (m *Machine) stageOver(base snapshot.Manifest, args storage.CaptureArgs) (diskChanged bool, err error) {
	noted := m.rt.snapshots.Borrow(base) // or compaction could delete a layer that the note has
	if args.Note, err = m.rt.snapshots.Note(noted.Manifest); err == nil {
		diskChanged, err = m.disk.Capture(args)
	}
	if err == nil {
		m.noted, noted = noted, m.noted
	}
	noted.Release()
	return diskChanged, err
}

// Addresses are those that the network must keep for survivors.
func Addresses(survivors []storage.Survivor) (addrs []netip.Addr, err error) {
	for _, s := range survivors {
		b, err := birthOf(s)
		if err != nil {
			return nil, err
		}
		addrs = append(addrs, b.Addr)
	}
	return addrs, nil
}

// legacy is a survivor whose layers are held.
type legacy struct {
	storage.Survivor
	birth
	start, latest *snapshot.Snapshot // latest is nil if it has had no capture
}

// ErrNoSurvivor means that an earlier server's machine went down with it.
var ErrNoSurvivor = errors.New("its host or the node's storage process went down while it was running")

// Inherit holds the layers of an earlier server's machines, before the snapshots are swept. It changes nothing else.
func (r *Runtime) Inherit() error {
	lastUID := 0
	for _, s := range r.storage.Survivors() {
		l := &legacy{Survivor: s}
		var err error
		if l.birth, err = birthOf(s); err != nil {
			return err
		}
		if !r.snapshots.Known() {
			return errors.New("the repository does not know this node, though its sandboxes are running on layers there: mount or name the right one")
		}
		if r.drivers[l.VMM] == nil {
			return fmt.Errorf("sandboxes are running on %s, which this server cannot run; `aenv doctor` may say why", l.VMM)
		}
		if l.start, err = r.snapshots.Inherit(l.Layers, func(*snapshot.Manifest) {}); err == nil && s.Last.Note != nil {
			l.latest, err = r.snapshots.Inherit(s.Last.Note, func(m *snapshot.Manifest) {
				m.Memory, m.Disk = laid(m.Memory, s.Last.MemoryLayer), laid(m.Disk, s.Last.DiskLayer)
			})
		}
		if err != nil {
			return fmt.Errorf("the running VM %s: %w", s.VM, err)
		}
		r.legacies.Store(s.VM, l)
		lastUID = max(lastUID, l.UID)
	}
	if lastUID > 0 {
		r.nextUID.Store(uint32(lastUID - firstUID))
	}
	return nil
}

// laid is stack with a layer over it, if that has a name.
func laid(stack []string, name string) []string {
	if name == "" {
		return stack
	}
	return append(slices.Clip(stack), name)
}

// Adopt takes over an inherited machine, and has its guest run on if a capture had it frozen.
// Of owner's identity it takes only the variables. After an error the machine is gone.
func (r *Runtime) Adopt(id string, owner Owner) (_ *Machine, err error) {
	found, ok := r.legacies.LoadAndDelete(id)
	if !ok {
		return nil, ErrNoSurvivor
	}
	l := found.(*legacy)
	defer l.start.Release()
	m := r.newMachine(l.start.Manifest, l.start)
	m.id, m.noted, m.current = id, l.latest, cmp.Or(l.latest, l.start).Manifest
	m.current.Defaults = m.current.Defaults.With(defaultsOf(owner.Identity))
	m.frozenFor = math.MaxInt64 / 2 // it may have been, for all the time that no server ran
	m.sandbox.Store(true)
	if err := m.rejoin(l, owner); err != nil {
		l.latest.Release()
		return nil, err
	}
	if l.latest != nil {
		l.latest.Unstage()
	}
	r.machines.add(1)
	r.inUse.add(m)
	return m, nil
}

func (m *Machine) rejoin(l *legacy, owner Owner) (err error) {
	defer m.undo.OnError(&err)
	ctx, cancel := context.WithTimeout(context.Background(), captureTimeout) // its VMM may be saving still
	defer cancel()
	m.disk, err = m.rt.storage.Reattach(l.Survivor)
	m.own()
	if err == nil {
		m.vm, err = m.rt.drivers[l.VMM].Adopt(ctx, vmm.Site{UID: l.UID, Dir: m.disk.Dir}, l.Release, m.current.Shape)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("its VM could not be adopted when the server restarted: %w", err), m.disk.Evict())
	}
	m.ownVMM()
	ns, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", m.vm.PID()))
	if err == nil && m.exited() { // the id may have been another's
		err = errors.Join(ErrStopped, ns.Close())
	}
	if err == nil {
		m.slot, err = m.rt.network.Adopt(l.Addr, ns, *owner.Policy)
	}
	if err == nil {
		err = m.vm.Thaw(ctx)
	}
	if err != nil {
		return m.Explain(fmt.Errorf("its VM could not be adopted when the server restarted: %w", err))
	}
	return nil
}

// Disown ends the inherited machines that have not been adopted.
func (r *Runtime) Disown() error {
	for id, found := range r.legacies.Range {
		r.legacies.Delete(id)
		l := found.(*legacy)
		disk, err := r.storage.Reattach(l.Survivor)
		if err := errors.Join(err, disk.Evict(), disk.Close()); err != nil {
			slog.Warn("an orphaned VM's teardown failed", "vm", id, "error", err)
		}
		l.start.Release()
		l.latest.Release()
	}
	return r.network.Disown()
}
