package snapshot

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"agentenv/internal/format"
	"agentenv/repo"
)

// origin says how a layer was made: Key digests the disk below it and the recipe.
type origin struct {
	Key      string    `json:"key"`
	At       time.Time `json:"at"`
	Fleeting bool      `json:"fleeting,omitempty"`
}

// lasting reports whether there is an origin, and other nodes may look for the layer by it.
func (o origin) lasting() bool { return o.Key != "" && !o.Fleeting }

// Step is a way to add one layer to a disk.
type Step struct {
	// Recipe stands for everything that Make depends on, but for the disk below.
	Recipe string
	// Team keeps the result to one team. Whoever shared it could learn what the other had
	// done, get a layer by naming its digest, or leave one of its own for the other to find.
	Team string
	// Fresh runs Make even if its result is known, and has the new one used from then on.
	Fresh bool
	// Fleeting keeps the result to this node, and lets compaction absorb it.
	Fleeting bool
	// Make returns a held snapshot whose disk is the one below and at most one more layer.
	Make func() (*Snapshot, error)
}

func (s Step) key(parent *Snapshot) string {
	key := keyOf(top(parent.Disk), s.Recipe)
	if s.Team == "" {
		return key
	}
	return keyOf([]string{key, s.Team}, "") // no other key is made of two names
}

// Derive returns a transient snapshot of what step makes of parent's disk. Make is
// not called if a layer that it made over that disk is still held on this node, or
// named on any. Callers with the same step take turns, so that one does the work for all.
func (s *Store) Derive(ctx context.Context, parent *Snapshot, step Step) (_ *Snapshot, reused bool, err error) {
	key, next := step.key(parent), parent.DiskAlone()
	done, err := s.takeTurn(ctx, key)
	if err != nil {
		return nil, false, err
	}
	defer done()
	snap, latest := s.ours(key, next)
	if snap != nil && !step.Fresh {
		done() // the others need not wait for the repository as well
	}
	if !step.Fleeting {
		if theirs := s.theirs(ctx, key); theirs.Facts.Origin.At.After(latest) {
			if latest = theirs.Facts.Origin.At; !step.Fresh {
				snap = s.prefer(theirs, next, snap)
			}
		}
	}
	if snap != nil && !step.Fresh {
		return snap, true, nil
	}
	snap.Release()

	made, err := step.Make()
	if err != nil {
		return nil, false, err
	}
	defer made.Release()
	s.mu.Lock()
	defer s.mu.Unlock()
	switch n := len(made.Disk) - 1; {
	case slices.Equal(top(made.Disk), top(parent.Disk)):
	case n >= 0 && slices.Equal(top(made.Disk[:n]), top(parent.Disk)):
		s.indexLocked(made.Disk[n], origin{key, Later(latest), step.Fleeting})
	default:
		return nil, false, fmt.Errorf("a step made the disk %v out of %v", made.Disk, parent.Disk)
	}
	next.Disk = made.Disk
	return s.borrowLocked(next), false, nil
}

// Later is now, unless another node's clock has dated something after that.
func Later(than time.Time) time.Time {
	if now := time.Now().UTC(); now.After(than) {
		return now
	}
	return than.Add(time.Nanosecond)
}

// top is the last of names, if there is one.
func top(names []string) []string { return names[max(0, len(names)-1):] }

func keyOf(top []string, recipe string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %s", top, recipe))
	return hex.EncodeToString(sum[:])
}

func (s *Store) takeTurn(ctx context.Context, key string) (done func(), err error) {
	mine := make(chan struct{})
	for {
		s.mu.Lock()
		theirs, taken := s.deriving[key]
		if !taken {
			s.deriving[key] = mine
		}
		s.mu.Unlock()
		if !taken {
			break
		}
		select {
		case <-theirs:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return sync.OnceFunc(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.deriving, key)
		close(mine)
	}), nil
}

// derivation is how other nodes find a layer by its origin's key. It keeps nothing from being collected.
type derivation struct {
	Version int        `json:"version"`
	Layer   string     `json:"layer"`
	Facts   layerFacts `json:"facts"`
}

func (s *Store) overLocked(below Manifest, name string) *Snapshot {
	below.Disk = append(slices.Clip(below.Disk), name)
	snap := s.borrowLocked(below)
	s.layers[name].Common = true
	return snap
}

// ours returns below under this node's layer for a key, if it has one, and when that was made.
func (s *Store) ours(key string, below Manifest) (*Snapshot, time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	name, known := s.derived[key]
	if !known {
		return nil, time.Time{}
	}
	return s.overLocked(below, name), s.layers[name].Origin.At
}

// theirs is the repository's entry for a key. That is only a cache, so one that is unusable counts as none.
func (s *Store) theirs(ctx context.Context, key string) (d derivation) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	if read(ctx, s.repo, repo.Derived, key, &d) != nil || d.Facts.Origin.Key != key || !d.Facts.Durable() || !validName.MatchString(d.Layer) {
		return derivation{}
	}
	return d
}

// prefer returns below under d's layer in place of snap, which may be nil, unless that layer is gone.
func (s *Store) prefer(d derivation, below Manifest, snap *Snapshot) *Snapshot {
	var objects []object
	if !d.Facts.Foreign() {
		objects = []object{{repo.Layers, d.Layer}}
	}
	_ = s.pinning([]unit{layerUnit(d.Layer)}, objects, func() {
		older := snap
		snap = s.overLocked(below, d.Layer)
		s.learnLocked(d.Layer, d.Facts)
		s.layers[d.Layer].shared, s.layers[d.Layer].indexed = true, true
		if older != nil {
			older.releaseLocked()
		}
	})
	return snap
}

// publishOrigins lets other nodes reuse the shared and durable layers that Derive made for snap.
func (s *Store) publishOrigins(snap *Snapshot) {
	var fresh []derivation
	s.mu.Lock()
	for _, name := range snap.layers() {
		if l := s.layers[name]; l.shared && l.Durable() && !l.indexed && l.Origin.lasting() && s.derived[l.Origin.Key] == name {
			l.indexed, fresh = true, append(fresh, derivation{formatVersion, name, l.layerFacts})
		}
	}
	s.mu.Unlock()
	err := forEach(s.grace, fresh, func(d derivation) error {
		if err := read(s.grace, s.repo, repo.Derived, d.Facts.Origin.Key, new(derivation)); errors.Is(err, format.ErrNewer) {
			return nil
		}
		return write(s.grace, s.repo, repo.Derived, d.Facts.Origin.Key, d)
	})
	if err != nil {
		slog.Warn("could not index a layer, so its step may be done again", "error", err)
	}
}

// indexLocked makes a layer the one for its origin, unless a later one is.
func (s *Store) indexLocked(name string, o origin) {
	l := s.layers[name]
	if l == nil {
		return
	}
	l.Origin = o
	if rival := s.layers[s.derived[o.Key]]; rival == nil || !rival.Origin.At.After(o.At) {
		s.derived[o.Key] = name
	}
}

func (s *Store) forgetLayerLocked(name string) {
	if key := s.layers[name].Origin.Key; s.derived[key] == name {
		delete(s.derived, key)
	}
	delete(s.layers, name)
}

// Vary returns a transient snapshot of s's disk alone, with change made to its
// shape or its defaults.
func (s *Snapshot) Vary(change func(*Manifest)) *Snapshot {
	m := s.DiskAlone()
	change(&m)
	return s.store.Borrow(m)
}

// Keep adds a snapshot of s's disk alone, which unlike a transient one is made durable.
func (s *Snapshot) Keep() (*Snapshot, error) {
	kept, err := s.store.Add(s.DiskAlone(), nil)
	if err != nil {
		kept.Release()
		return nil, err
	}
	return kept, nil
}
