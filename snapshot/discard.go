package snapshot

import (
	"errors"
	"log/slog"

	"agentenv/internal/fsutil"
	"agentenv/repo"
)

// remains is what a snapshot's last hold leaves to be cleared away.
type remains struct {
	staged   string   // the id of a manifest that is still in staging
	manifest string   // the id of a private snapshot
	private  []string // layers
	unstage  []string // shared layers that never became durable
	units    []unit   // pinned until the rest is done
	awaited  []chan struct{}
}

func (s *Store) discardLocked(snap *Snapshot) {
	var r remains
	if snap.compacted != nil {
		snap.compacted.releaseLocked()
	}
	if !snap.transient {
		delete(s.snapshots, snap.ID)
		snap.dropFallbackLocked()
		if snap.pending {
			r.staged = snap.ID
		}
		if snap.shared {
			s.pins.release(snapshotUnit(snap.ID))
		} else {
			r.manifest, r.units = snap.ID, []unit{snapshotUnit(snap.ID)}
		}
	}
	for _, name := range snap.layers() {
		l := s.layers[name]
		if l.users--; l.users > 0 {
			continue
		}
		s.forgetLayerLocked(name)
		if !l.shared {
			r.private, r.units = append(r.private, name), append(r.units, layerUnit(name))
			if l.deleted != nil {
				r.awaited = append(r.awaited, l.deleted)
			}
			continue
		}
		if !l.Durable() {
			r.unstage = append(r.unstage, name)
		}
		s.pins.release(layerUnit(name))
	}
	if r.staged != "" || len(r.units)+len(r.unstage) > 0 {
		s.deleting.Go(func() { s.clearAway(r) })
	}
}

func (s *Store) clearAway(r remains) {
	// Staging comes first, so that a dead repository does not keep it full.
	var err error
	if r.staged != "" {
		if err = fsutil.Remove(s.stagedPath(r.staged)); err != nil {
			slog.Warn("could not delete a snapshot; the next start will", "snapshot", r.staged, "error", err)
			return
		}
	}
	for _, name := range append(r.unstage, r.private...) {
		err = errors.Join(err, s.backend.Drop(name))
	}
	if err = errors.Join(err, s.deletePrivate(r)); err != nil {
		slog.Warn("could not delete what is no longer used; a collection will", "error", err)
	}
	for _, deleted := range r.awaited {
		close(deleted)
	}
	s.pins.doubt(err != nil, r.units...)
	s.pins.release(r.units...)
}

func (s *Store) deletePrivate(r remains) error {
	var manifest, parts []object
	if r.manifest != "" && s.pins.written(snapshotUnit(r.manifest)) {
		manifest, parts = []object{{repo.Manifests, manifestName(r.manifest)}}, []object{{repo.States, r.manifest}}
	}
	for _, name := range r.private {
		if s.pins.written(layerUnit(name)) {
			parts = append(parts, object{repo.Layers, name}, object{repo.Traces, name})
		}
	}
	if len(parts) == 0 {
		return nil
	}
	s.deleters <- struct{}{}
	defer func() { <-s.deleters }()
	ctx := s.grace
	remove := func(o object) error { return s.repo.Delete(ctx, o.kind, o.name) }
	if err := forEach(ctx, manifest, remove); err != nil {
		return err
	}
	return forEach(ctx, parts, remove)
}
