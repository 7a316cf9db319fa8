package machine

import (
	"context"
	"fmt"
	"log/slog"

	"golang.org/x/sync/errgroup"

	"agentenv/ebpf"
	"agentenv/internal/ident"
	"agentenv/internal/undo"
	"agentenv/storage"
	"agentenv/vmm"
)

// release names a VMM. Only the one that saved a state can be relied on to load it.
type release struct{ vmm, version string }

// berth is all that a machine needs but its snapshot: a network, a device, a jail and perhaps a VMM's process.
type berth struct {
	id    string
	uid   int
	of    release
	slot  *ebpf.Slot
	disk  *storage.Attachment
	spare vmm.Spare
}

func (r *Runtime) newBerth(of release) (_ *berth, err error) {
	driver := r.drivers[of.vmm]
	if driver == nil {
		return nil, fmt.Errorf("the snapshot needs %s, which this server cannot run", of.vmm)
	}
	b := &berth{id: ident.New(), uid: r.newUID(), of: of}
	var both errgroup.Group
	both.Go(func() (err error) {
		b.slot, err = r.network.Attach(b.uid)
		return err
	})
	both.Go(func() (err error) {
		b.disk, err = r.storage.NewAttachment(b.id, storage.DiskSize)
		return err
	})
	if err = both.Wait(); err == nil {
		ctx, cancel := context.WithTimeout(context.Background(), restoreTimeout)
		defer cancel()
		b.spare, err = driver.Prepare(ctx, vmm.Site{UID: b.uid, Net: b.slot.Namespace(), Dir: b.disk.Dir}, of.version, true)
	}
	if err != nil {
		b.discard()
		return nil, err
	}
	return b, nil
}

// discard ends a berth that no machine has taken.
func (b *berth) discard() {
	var all undo.Stack
	if b.slot != nil {
		all.Push(b.slot.Close)
	}
	if b.disk != nil {
		all.Push(b.disk.Close)
	}
	if b.spare != nil {
		all.Do(b.spare.Discard)
	}
	if err := all.Run(); err != nil {
		slog.Warn("a spare VM's teardown failed", "vm", b.id, "error", err)
	}
}
