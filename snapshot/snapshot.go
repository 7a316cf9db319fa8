// Package snapshot keeps snapshots: their manifests, the work of making them
// durable, and the deletion of what nothing uses.
//
// Invariants:
//   - A snapshot exists while something holds it, and a layer while a snapshot
//     names it. Holds are not stored: at start, owners take theirs again and
//     Sweep deletes the rest.
//   - A snapshot can be restored from the moment it is added. It survives a
//     crash of the server when Add returns, and a power cut once it is durable.
//   - A manifest reaches the repository after everything that it names.
//   - A layer is only ever laid over the stack that it was cut from, so the name
//     of a disk's top layer identifies the whole disk.
//
// Lock order: layerRecord.commit, then Store.mu, which is never held across I/O.
package snapshot

import (
	"context"
	"errors"
	"fmt"

	"agentenv/internal/fsutil"
	"agentenv/repo"
	"agentenv/vmm"
)

// ErrLost means that a snapshot, or a part of it, is gone for good.
var ErrLost = errors.New("it did not become durable before the host went down")

// Snapshot is a held snapshot. Whoever is given one must Release it.
type Snapshot struct {
	Manifest
	Durability *Durability

	store *Store
	node  string
	// transient snapshots only hold layers. They are not stored, nor found by id.
	transient bool

	// Guarded by Store.mu.
	holds     int
	pending   bool      // until it is durable
	fallback  *Snapshot // held until then
	state     []byte    // until then
	stateInfo repo.Info // from then on
}

// Hold adds a hold on a snapshot that the caller already holds.
func (s *Snapshot) Hold() *Snapshot {
	s.store.mu.Lock()
	defer s.store.mu.Unlock()
	s.holds++
	return s
}

// Release gives up a hold. The last one has the snapshot deleted in the
// background. A nil snapshot has none.
func (s *Snapshot) Release() {
	if s == nil {
		return
	}
	s.store.mu.Lock()
	defer s.store.mu.Unlock()
	s.releaseLocked()
}

func (s *Snapshot) releaseLocked() {
	if s.holds--; s.holds == 0 {
		s.store.discardLocked(s)
	}
}

// Pointer is how an owner stores which snapshot is its latest.
type Pointer struct {
	Snapshot string `json:"snapshot,omitempty"`
	// Fallback is the owner's last durable snapshot before that. It is kept until
	// Snapshot is durable, so that a power cut between the two takes only the newer.
	Fallback string `json:"fallback,omitempty"`
}

// Succeed returns the pointer for an owner that moves to s from old, which may be nil.
func (s *Snapshot) Succeed(old *Snapshot) Pointer {
	s.store.mu.Lock()
	defer s.store.mu.Unlock()
	if old != nil && old.pending {
		old = old.fallback
	}
	if old == nil || !s.pending {
		return Pointer{Snapshot: s.ID}
	}
	s.dropFallbackLocked()
	old.holds++
	s.fallback = old
	return Pointer{Snapshot: s.ID, Fallback: old.ID}
}

func (s *Snapshot) dropFallbackLocked() {
	if s.fallback != nil {
		s.fallback.releaseLocked()
		s.fallback = nil
	}
}

// Reclaim takes an owner's hold again at start. If its latest snapshot is lost,
// that is the error, and the hold is on the fallback if there is one.
func (s *Store) Reclaim(p Pointer) (*Snapshot, error) {
	latest, err := s.Get(p.Snapshot)
	s.mu.Lock()
	fallback := s.snapshots[p.Fallback]
	if fallback != nil && err != nil {
		fallback.holds++
	}
	s.mu.Unlock()
	if err != nil {
		return fallback, err
	}
	latest.Succeed(fallback)
	return latest, nil
}

// Saved returns the VMM's state.
func (s *Snapshot) Saved() (vmm.Saved, error) {
	s.store.mu.Lock()
	state, want := s.state, s.stateInfo
	s.store.mu.Unlock()
	if state == nil {
		var err error
		if state, err = s.store.repo.Read(context.Background(), repo.States, s.ID); err != nil {
			return vmm.Saved{}, fmt.Errorf("read the VMM state of snapshot %s: %w", s.ID, err)
		}
		if got, err := repo.Measure(fsutil.Bytes(state)); err != nil || got != want {
			return vmm.Saved{}, fmt.Errorf("the VMM state of snapshot %s is damaged: its checksum is wrong", s.ID)
		}
	}
	return vmm.Saved{Version: s.VMMVersion, State: state}, nil
}

// Durability follows a snapshot's way to the repository. It is no hold.
type Durability struct {
	settled chan struct{}
	err     error // set before settled is closed
}

// Durable reports whether a power cut can no longer take anything away: the
// snapshot is in the repository, or it was deleted on the way.
func (d *Durability) Durable() bool {
	select {
	case <-d.settled:
		return d.err == nil
	default:
		return false
	}
}

// Wait returns nil once Durable is true, and an error if it never will be or ctx ends first.
func (d *Durability) Wait(ctx context.Context) error {
	select {
	case <-d.settled:
		return d.err
	case <-ctx.Done():
		return ctx.Err()
	}
}
