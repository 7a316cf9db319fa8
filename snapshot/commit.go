package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"agentenv/internal/fsutil"
	"agentenv/repo"
	"agentenv/storage"
)

// The wait between attempts at a commit doubles from the first to the second.
const (
	firstRetry = 100 * time.Millisecond
	lastRetry  = 10 * time.Second
)

func (s *Store) startCommitLocked(snap *Snapshot) {
	snap.holds++
	s.committing.Go(func() {
		defer snap.Release()
		snap.Durability.err = s.commitUntilDone(snap)
		close(snap.Durability.settled)
	})
}

func (s *Store) commitUntilDone(snap *Snapshot) error {
	for wait := firstRetry; ; wait = min(2*wait, lastRetry) {
		lastTry := s.ctx.Err() != nil
		err := s.commit(snap)
		if err == nil {
			return nil
		}
		slog.Error("a snapshot could not be made durable", "snapshot", snap.ID, "error", err)
		if lastTry || errors.Is(err, ErrLost) {
			return err
		}
		select {
		case <-time.After(wait):
		case <-s.ctx.Done():
		}
	}
}

func (s *Store) commit(snap *Snapshot) (err error) {
	doc := s.document(snap.Manifest)
	doc.Node, doc.Layers = snap.node, map[string]storage.Stored{}
	for _, name := range snap.layers() {
		info, err := s.commitLayer(snap, name)
		if errors.Is(err, errAbandoned) {
			return nil
		}
		if err != nil {
			return err
		}
		doc.Layers[name] = info
	}
	if !snap.DiskOnly() {
		// Only this goroutine changes snap.state.
		if doc.State, err = s.repo.Put(context.Background(), repo.States, snap.ID, fsutil.Bytes(snap.state)); err != nil {
			return err
		}
	}
	data, err := json.Marshal(doc)
	if err != nil {
		return err
	}
	if _, err := s.repo.Put(context.Background(), repo.Manifests, manifestName(snap.ID), fsutil.Bytes(data)); err != nil {
		return err
	}
	if err := fsutil.Remove(s.stagedPath(snap.ID)); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	snap.pending, snap.state, snap.stateInfo = false, nil, doc.State
	snap.dropFallbackLocked()
	return nil
}

// errAbandoned means that nothing but its commit holds a snapshot.
var errAbandoned = errors.New("the snapshot is no longer wanted")

func (s *Store) commitLayer(snap *Snapshot, name string) (storage.Stored, error) {
	s.mu.Lock()
	l := s.layers[name]
	s.mu.Unlock()
	l.commit.Lock()
	defer l.commit.Unlock()
	if l.info != (storage.Stored{}) {
		return l.info, nil
	}
	s.packers <- struct{}{}
	defer func() { <-s.packers }()
	if s.abandon(snap) {
		return storage.Stored{}, errAbandoned
	}
	done, err := s.backend.Commit(name)
	if err != nil {
		return storage.Stored{}, err
	}
	if done.Missing {
		return storage.Stored{}, fmt.Errorf("layer %s is missing: %w", name, ErrLost)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	l.info = done.Stored
	return l.info, nil
}

// abandon reports whether only its commit holds snap, and if so sees that nothing else can.
func (s *Store) abandon(snap *Snapshot) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if snap.holds == 1 {
		delete(s.snapshots, snap.ID)
	}
	return snap.holds == 1
}
