package snapshot

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"time"
)

// origin says how a layer was made: Key digests the disk below it and the recipe.
type origin struct {
	Key string    `json:"key"`
	At  time.Time `json:"at"`
}

// Step is a way to add one layer to a disk.
type Step struct {
	// Recipe stands for everything that Make depends on, but for the disk below.
	Recipe string
	// Fresh runs Make even if its result is known, and has the new one used from then on.
	Fresh bool
	// Make returns a held snapshot whose disk is the one below and at most one more layer.
	Make func() (*Snapshot, error)
}

// Derive returns a transient snapshot of what step makes of parent's disk. Make
// is not called if a layer that it made over that disk is still in use, and
// callers with the same step take turns, so that one does the work for all.
func (s *Store) Derive(ctx context.Context, parent *Snapshot, step Step) (_ *Snapshot, reused bool, err error) {
	key, next := keyOf(parent.Disk[max(0, len(parent.Disk)-1):], step.Recipe), parent.DiskAlone()
	done, err := s.takeTurn(ctx, key)
	if err != nil {
		return nil, false, err
	}
	defer done()
	if !step.Fresh {
		if snap := s.reuse(key, next); snap != nil {
			return snap, true, nil
		}
	}

	made, err := step.Make()
	if err != nil {
		return nil, false, err
	}
	defer made.Release()
	added := len(made.Disk) - len(parent.Disk)
	if added < 0 || added > 1 || !slices.Equal(made.Disk[:len(parent.Disk)], parent.Disk) {
		return nil, false, fmt.Errorf("a step made the disk %v out of %v", made.Disk, parent.Disk)
	}
	next.Disk = made.Disk
	s.mu.Lock()
	defer s.mu.Unlock()
	if added == 1 {
		s.indexLocked(made.Disk[len(parent.Disk)], origin{key, time.Now().UTC()})
	}
	return s.borrowLocked(next), false, nil
}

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
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.deriving, key)
		close(mine)
	}, nil
}

// reuse returns below with the layer that has this key on top, if there is one.
func (s *Store) reuse(key string, below Manifest) *Snapshot {
	s.mu.Lock()
	defer s.mu.Unlock()
	name, known := s.derived[key]
	if !known {
		return nil
	}
	below.Disk = append(below.Disk, name)
	return s.borrowLocked(below)
}

// indexLocked makes a layer the one for its origin, unless a later one is.
func (s *Store) indexLocked(name string, o origin) {
	l := s.layers[name]
	if l == nil {
		return
	}
	l.origin = o
	if rival := s.layers[s.derived[o.Key]]; rival == nil || !rival.origin.At.After(o.At) {
		s.derived[o.Key] = name
	}
}

func (s *Store) forgetLayerLocked(name string) {
	if key := s.layers[name].origin.Key; s.derived[key] == name {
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
