package snapshot

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// lingerFor is how long a named snapshot stays held after its last use, which
// saves the next user the requests of pinning it.
const lingerFor = 10 * time.Minute

// errAbsent means that the repository has no manifest of that id.
var errAbsent = errors.New("it is not in the repository")

func lost(id string) error { return fmt.Errorf("capture %s was lost: %w", id, ErrLost) }

// take holds a snapshot that has, or lately had, a name.
func (s *Store) take(id string) (*Snapshot, error) {
	for {
		if snap := s.Get(id); snap != nil {
			return snap, nil
		}
		if _, err, _ := s.taking.Do(id, func() (any, error) { return nil, s.fetch(id) }); err != nil {
			return nil, err
		}
	}
}

// fetch leaves a snapshot lingering.
func (s *Store) fetch(id string) error {
	doc, err := s.readDocument(s.grace, id)
	if missing(err) {
		return errAbsent
	}
	if err != nil {
		return err
	}
	return s.pinning(doc.units(), doc.objects(), func() {
		snap := s.loadLocked(doc)
		for _, name := range snap.layers() {
			s.layers[name].Common, s.layers[name].indexed = true, true
		}
		snap.lingerLocked(lingerFor)
	})
}

// pinning pins units, makes sure that no collector has taken or will take their
// objects, and then calls keep under mu. See collect.go.
func (s *Store) pinning(units []unit, objects []object, keep func()) error {
	ctx := s.grace
	s.pins.hold(units...)
	defer s.pins.release(units...)
	if err := s.pins.write(units...); err != nil {
		return err
	}
	if err := s.awaitVerdict(ctx, units); err != nil {
		return err
	}
	err := forEach(ctx, objects, func(o object) error {
		_, err := s.repo.Stat(ctx, o.kind, o.name)
		if missing(err) {
			return fmt.Errorf("%s is missing from the repository: %w", o, err)
		}
		return err
	})
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	keep()
	return nil
}

// loadLocked returns the snapshot that a manifest in the repository describes, with no new hold.
func (s *Store) loadLocked(doc document) *Snapshot {
	snap := s.snapshots[doc.ID]
	if snap == nil {
		snap = s.registerLocked(doc, false)
	}
	snap.shareLocked()
	return snap
}

// Reclaim takes an owner's hold again at start. If its latest snapshot is lost,
// the error is ErrLost, and the hold is on the fallback if there is one.
func (s *Store) Reclaim(p Pointer) (*Snapshot, error) {
	latest, err := s.reclaim(p.Snapshot)
	if err != nil {
		return nil, err
	}
	if latest != nil && latest.Durability.Durable() {
		return latest, nil
	}
	fallback, err := s.reclaim(p.Fallback)
	if err != nil && (latest == nil || !errors.Is(err, ErrUnreadable)) {
		return nil, err
	}
	if latest == nil {
		return fallback, lost(p.Snapshot)
	}
	defer fallback.Release()
	latest.Succeed(fallback)
	return latest, nil
}

// KeepInherited keeps all that an earlier server pinned, for an owner that cannot tell which of it is its own.
func (s *Store) KeepInherited() (release func()) {
	units := s.pins.units()
	s.pins.hold(units...)
	return func() { s.pins.release(units...) }
}

// reclaim holds a snapshot that an earlier server left pinned, or returns nil.
func (s *Store) reclaim(id string) (*Snapshot, error) {
	if snap := s.Get(id); snap != nil || id == "" {
		return snap, nil
	}
	doc, err := s.readDocument(s.ctx, id)
	if err != nil {
		return nil, unlessMissing(err)
	}
	s.mu.Lock()
	snap := s.loadLocked(doc)
	snap.holds++
	s.mu.Unlock()
	return snap, s.pins.write(snap.units()...) // nothing is written unless pins have been lost
}

// Peek describes a snapshot without holding it. The manifest is empty if there is none.
func (s *Store) Peek(ctx context.Context, id string) (_ Manifest, durable bool, err error) {
	if snap := s.Get(id); snap != nil {
		defer snap.Release()
		return snap.Manifest, snap.Durability.Durable(), nil
	}
	doc, err := s.readDocument(ctx, id)
	return doc.Manifest, err == nil, unlessMissing(err)
}

func (s *Snapshot) lingerLocked(wait time.Duration) {
	if s.linger != nil {
		s.linger.Reset(wait)
		return
	}
	s.holds++
	s.linger = time.AfterFunc(wait, func() {
		s.store.mu.Lock()
		defer s.store.mu.Unlock()
		s.stopLingeringLocked()
	})
}

func (s *Snapshot) stopLingeringLocked() (was bool) {
	if s.linger == nil {
		return false
	}
	s.linger.Stop()
	if s.linger = nil; !s.pending {
		s.state = nil
	}
	s.releaseLocked()
	return true
}

// stopLingering lets go of the snapshots that are held only in case they are asked for.
func (s *Store) stopLingering() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, snap := range s.snapshots {
		snap.stopLingeringLocked()
	}
}
