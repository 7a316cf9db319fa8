package snapshot

import "errors"

// Share gives up this node's right to delete a snapshot without a collection. It
// must come before the last hold is released, if another node may have acquired it.
func (s *Snapshot) Share() {
	s.store.mu.Lock()
	defer s.store.mu.Unlock()
	for ; s != nil; s = s.compacted {
		s.shareLocked()
		s.store.pins.doubt(true, s.units()...)
	}
}

// Acquire holds a durable snapshot that has no name. Another node must hold it until this returns.
func (s *Store) Acquire(id string) (*Snapshot, error) {
	snap, err := s.take(id)
	if errors.Is(err, errAbsent) {
		err = lost(id)
	}
	if err != nil {
		return nil, err
	}
	snap.Share()
	s.mu.Lock()
	defer s.mu.Unlock()
	snap.stopLingeringLocked()
	return snap, nil
}
