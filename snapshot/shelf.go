package snapshot

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"sync"

	"agentenv/internal/format"
	"agentenv/internal/fsutil"
	"agentenv/repo"
)

// shelfVersion is the newest format of a shelf's entry that this build reads, and the one it writes.
const shelfVersion = 1

// Shelf holds snapshots under keys, each with a label of type T, across
// restarts. It is safe for concurrent use.
type Shelf[T any] struct {
	repo *repo.Repo
	kind repo.Kind

	change sync.Mutex // held across I/O, and taken before mu

	mu      sync.Mutex
	entries map[string]shelved[T]
}

type shelved[T any] struct {
	Version  int    `json:"version"`
	Key      string `json:"key"`
	Snapshot string `json:"snapshot"`
	Label    T      `json:"label"`

	held *Snapshot
}

// OpenShelf loads the entries of a kind, and holds their snapshots.
func OpenShelf[T any](s *Store, kind repo.Kind) (*Shelf[T], error) {
	shelf := &Shelf[T]{repo: s.repo, kind: kind, entries: map[string]shelved[T]{}}
	names, err := Names(s.repo, kind)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		var entry shelved[T]
		data, err := s.repo.Read(context.Background(), kind, name)
		if err == nil {
			err = format.Decode(data, shelfVersion, &entry)
		}
		if err != nil {
			return nil, fmt.Errorf("cannot read %s/%s in the repository: %w", kind, name, err)
		}
		if entry.held, err = s.Get(entry.Snapshot); err != nil {
			slog.Warn("a snapshot is missing from the repository, and will be made again", "kind", kind, "key", entry.Key)
			if err := s.repo.Delete(context.Background(), kind, name); err != nil {
				return nil, err
			}
			continue
		}
		shelf.entries[entry.Key] = entry
	}
	return shelf, nil
}

func entryName(key string) string { return keyOf(nil, key) + ".json" }

// Get holds the snapshot under key, and returns nil if there is none.
func (s *Shelf[T]) Get(key string) (*Snapshot, T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	entry, ok := s.entries[key]
	if !ok {
		return nil, entry.Label
	}
	return entry.held.Hold(), entry.Label
}

// Labels returns every entry's label by its key.
func (s *Shelf[T]) Labels() map[string]T {
	s.mu.Lock()
	defer s.mu.Unlock()
	labels := make(map[string]T, len(s.entries))
	for key, entry := range s.entries {
		labels[key] = entry.Label
	}
	return labels
}

// Put holds snap in place of what key had. A power cut before snap is durable leaves key with nothing.
func (s *Shelf[T]) Put(key string, snap *Snapshot, label T) error {
	entry := shelved[T]{Version: shelfVersion, Key: key, Snapshot: snap.ID, Label: label}
	data, err := json.Marshal(entry)
	if err != nil {
		return err
	}
	s.change.Lock()
	defer s.change.Unlock()
	if _, err := s.repo.Put(context.Background(), s.kind, entryName(key), fsutil.Bytes(data)); err != nil {
		return err
	}
	entry.held = snap.Hold()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.entries[key].held.Release()
	s.entries[key] = entry
	return nil
}

// Remove lets go of what key has, if anything.
func (s *Shelf[T]) Remove(key string) error {
	s.change.Lock()
	defer s.change.Unlock()
	if err := s.repo.Delete(context.Background(), s.kind, entryName(key)); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.entries[key].held.Release()
	delete(s.entries, key)
	return nil
}
