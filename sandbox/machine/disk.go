package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"agentenv/envd/api"
	"agentenv/internal/ident"
	"agentenv/snapshot"
	"agentenv/storage"
)

// ErrNotFrozen means that a guest did not write out its files when asked, so its
// disk would lack what only its memory has.
var ErrNotFrozen = errors.New("the guest did not write out its files")

// settleTimeout bounds the wait for a guest that was restored only to write out its files.
const settleTimeout = time.Minute

// CaptureDisk is Capture for the disk alone. Only the guest's filesystem is
// frozen, and ctx bounds the wait for that.
func (m *Machine) CaptureDisk(ctx context.Context, after After) (*snapshot.Snapshot, error) {
	cut, err := m.Cut(ctx, after)
	if err != nil {
		return nil, err
	}
	defer cut.Release()
	snap, err := cut.Keep()
	if err != nil {
		m.thawFS()
	}
	return snap, err
}

// Cut is CaptureDisk for a transient snapshot.
func (m *Machine) Cut(ctx context.Context, after After) (_ *snapshot.Snapshot, err error) {
	m.busy.Lock()
	defer m.busy.Unlock()
	if err := m.disk.Prepare(); err != nil {
		return nil, err
	}
	if !m.unmounted {
		if m.frozenFS, err = m.freezeFS(ctx); err != nil {
			return nil, fmt.Errorf("%w: %w", ErrNotFrozen, err)
		}
	}
	name := ident.New() + ".disk"
	changed, err := m.stageOver(m.current, storage.CaptureArgs{DiskLayer: name})
	if err != nil || after == CarryOn {
		m.thawFS()
	}
	if err != nil {
		return nil, err
	}
	if changed {
		m.current.Disk = laid(m.current.Disk, name)
	}
	cut := m.rt.snapshots.Borrow(m.current.DiskAlone())
	m.cut.Release()
	m.cut, m.current.Disk = cut, cut.Disk
	return cut.Hold(), nil
}

func (m *Machine) freezeFS(ctx context.Context) (*Conn, error) {
	ctx, cancel := m.WhileAlive(ctx)
	defer cancel()
	conn, err := m.awaitEnvd(ctx)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	if err = writeControl(conn, api.RouteFreeze, nil); err == nil {
		err = readReply(conn, api.RouteFreeze)
	}
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

func (m *Machine) thawFS() {
	if m.frozenFS != nil {
		m.frozenFS.Close()
		m.frozenFS = nil
	}
}

// DiskOf returns a transient snapshot of snap's disk alone, with every file that
// its guest had written. If some may be only in its memory, the guest is
// restored for long enough to write them out.
func (r *Runtime) DiskOf(ctx context.Context, snap *snapshot.Snapshot) (*snapshot.Snapshot, error) {
	if snap.Synced {
		return r.snapshots.Borrow(snap.DiskAlone()), nil
	}
	disk, _, err := r.snapshots.Derive(ctx, snap, snapshot.Step{Recipe: "write out " + snap.ID, Fleeting: true, Make: func() (*snapshot.Snapshot, error) {
		m, err := r.Restore(ctx, snap, Owner{}, false)
		if errors.Is(err, errNoAnswer) { // any other failure is the host's, and may pass
			err = fmt.Errorf("%w: %w", ErrNotFrozen, err)
		}
		if err != nil {
			return nil, err
		}
		defer m.Stop()
		ctx, cancel := context.WithTimeout(ctx, settleTimeout)
		defer cancel()
		return m.Cut(ctx, StayFrozen)
	}})
	return disk, err
}

// Import returns a transient snapshot whose disk is the sparse ext4 image at
// path. id identifies its contents.
func (r *Runtime) Import(ctx context.Context, path, id string) (*snapshot.Snapshot, error) {
	st, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	return r.ImportMade(ctx, id, int((st.Size()+1<<20-1)>>20), func(use func(string) error) error { return use(path) })
}

// ImportMade is Import for an image that is made only if it is needed: provide passes its path to use.
func (r *Runtime) ImportMade(ctx context.Context, id string, sizeMB int, provide func(use func(path string) error) error) (*snapshot.Snapshot, error) {
	nothing := r.snapshots.Borrow(snapshot.Manifest{DiskMB: sizeMB})
	defer nothing.Release()
	disk, _, err := r.snapshots.Derive(ctx, nothing, snapshot.Step{Recipe: "import " + id, Make: func() (*snapshot.Snapshot, error) {
		name := ident.New() + ".disk"
		return r.snapshots.Adopt(snapshot.Manifest{Disk: []string{name}}, name, func() (stored storage.Stored, err error) {
			err = provide(func(path string) (err error) {
				stored, err = r.storage.Import(name, path)
				return err
			})
			return stored, err
		})
	}})
	return disk, err
}
