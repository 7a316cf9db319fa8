package snapshot

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"

	"agentenv/internal/format"
	"agentenv/internal/sleep"
)

// Note describes m to a later run of the server. Its layers must be held for as long as the note may be read.
func (s *Store) Note(m Manifest) ([]byte, error) {
	doc := document{Version: formatVersion, Manifest: m, Layers: map[string]layerFacts{}}
	s.mu.Lock()
	for _, name := range m.layers() {
		doc.Layers[name] = s.layers[name].layerFacts
	}
	s.mu.Unlock()
	return json.Marshal(doc)
}

// Inherit is Borrow, before Sweep, for what an earlier server noted. extend may add layers that it had staged since.
func (s *Store) Inherit(note []byte, extend func(*Manifest)) (*Snapshot, error) {
	var doc document
	err := format.Decode(note, formatVersion, &doc)
	if err == nil {
		extend(&doc.Manifest)
		err = doc.check(true)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read which layers the VM has: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	snap := s.newSnapshotLocked(doc.Manifest)
	snap.transient, snap.holds = true, 1
	close(snap.Durability.settled)
	for _, name := range snap.layers() {
		s.learnLocked(name, doc.Layers[name])
	}
	snap.shareLocked() // only the repository knows who else has them
	return snap, nil
}

// Unstage makes an inherited snapshot's layers durable in the background. A capture that
// was cut short has left some that no commit would take out of staging.
func (s *Snapshot) Unstage() {
	store := s.Hold().store
	store.committing.Go(func() {
		defer s.Release()
		for wait := firstRetry; ; wait = min(2*wait, lastRetry) {
			err := s.commitLayers()
			if err == nil {
				return
			}
			slog.Error("an adopted VM's layers could not be made durable", "error", err)
			if errors.Is(err, ErrLost) || !sleep.For(store.ctx, wait) {
				return
			}
		}
	})
}

func (s *Snapshot) commitLayers() error {
	var units []unit
	for _, name := range s.layers() {
		units = append(units, layerUnit(name))
	}
	err := s.store.pins.write(units...)
	for _, stack := range s.stacks() {
		if err == nil {
			err = s.store.commitStack(s, *stack)
		}
	}
	return err
}
