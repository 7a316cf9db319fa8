// Package snapshot keeps snapshots: their manifests and names, the work of making
// them durable, and the deletion of what nothing uses. A node has in memory only
// those that it holds, however many the repository has.
//
// Invariants:
//   - A snapshot exists while a name has it or a node holds it, and a layer while such a snapshot does.
//   - Whatever a node holds in the repository, it has pinned there. See collect.go for why that is enough.
//   - What has never had a name is private to its node, which deletes it with
//     the last hold. All else is deleted only by a collection.
//   - A snapshot can be restored from the moment it is added. It survives a
//     crash of the server when Add returns, and a power cut once it is durable.
//   - A manifest reaches the repository after everything that it names, and leaves before.
//   - A layer is only ever laid over the contents that it was cut from, so the name
//     of a disk's top layer identifies the whole disk, however it has been compacted.
//
// Lock order: Store.collecting, Shelf.writing or layerRecord.commit; then pins.trimming;
// then Store.mu; then pins.mu. The last two are never held across I/O.
package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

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

	// Guarded by Store.mu.
	holds int
	// transient snapshots only hold layers. They are not stored, nor found by id.
	transient bool
	shared    bool        // other nodes may know of it
	linger    *time.Timer // has a hold, while it is likely to be asked for again
	compacted *Snapshot   // held; the same snapshot with fewer layers, which has taken this one's place
	pending   bool        // until it is durable
	fallback  *Snapshot   // held until then
	state     []byte      // until then, and while it lingers
	stateInfo repo.Info   // from then on
}

// Hold adds a hold on a snapshot that the caller already holds.
func (s *Snapshot) Hold() *Snapshot {
	s.store.mu.Lock()
	defer s.store.mu.Unlock()
	s.holds++
	return s
}

// Compacted is Hold, but of the snapshot as its commit left it, which may need
// fewer layers. The others are freed once no one holds s itself.
func (s *Snapshot) Compacted() *Snapshot {
	s.store.mu.Lock()
	defer s.store.mu.Unlock()
	latest := cmp.Or(s.compacted, s)
	latest.holds++
	return latest
}

// Branch says that several machines will build on s, so that each should not compact a copy of it.
func (s *Snapshot) Branch() {
	s.store.mu.Lock()
	defer s.store.mu.Unlock()
	for _, name := range s.layers() {
		s.store.layers[name].Common = true
	}
}

// Release gives up a hold. A nil snapshot has none.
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
	old = cmp.Or(old.compacted, old)
	old.holds++
	s.dropFallbackLocked()
	s.fallback = old
	return Pointer{Snapshot: s.ID, Fallback: old.ID}
}

func (s *Snapshot) dropFallbackLocked() {
	if s.fallback != nil {
		s.fallback.releaseLocked()
		s.fallback = nil
	}
}

// Saved returns the VMM's state.
func (s *Snapshot) Saved() (vmm.Saved, error) {
	s.store.mu.Lock()
	state, want := s.state, s.stateInfo
	s.store.mu.Unlock()
	if state == nil {
		var err error
		if state, err = s.store.repo.Read(s.store.grace, repo.States, s.ID); err != nil {
			return vmm.Saved{}, fmt.Errorf("read the VMM state of snapshot %s: %w", s.ID, err)
		}
		if got, err := repo.Measure(fsutil.Bytes(state)); err != nil || got != want {
			return vmm.Saved{}, fmt.Errorf("the VMM state of snapshot %s is damaged: its checksum is wrong", s.ID)
		}
		s.store.mu.Lock()
		if s.linger != nil {
			s.state = state
		}
		s.store.mu.Unlock()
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
