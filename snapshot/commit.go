package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/failpoint"
	"agentenv/internal/fsutil"
	"agentenv/internal/sleep"
	"agentenv/internal/stage"
	"agentenv/repo"
	"agentenv/storage"
)

// The wait between attempts at a commit doubles from the first to the second.
const (
	firstRetry = 100 * time.Millisecond
	lastRetry  = 10 * time.Second
)

// replacedWait bounds how long a commit waits for the deletion of replaced layers. Tests change it.
var replacedWait = time.Second

// replacedLocked returns the deletions to expect of the layers that m has and doc does without.
func (s *Store) replacedLocked(m Manifest, doc document) (deleted []chan struct{}) {
	for _, name := range m.layers() {
		l := s.layers[name]
		if l == nil || slices.Contains(doc.layers(), name) || l.shared || l.Common {
			continue
		}
		if l.deleted == nil {
			l.deleted = make(chan struct{})
		}
		deleted = append(deleted, l.deleted)
	}
	return deleted
}

func (s *Store) awaitDeletions(deleted []chan struct{}) {
	ctx, cancel := context.WithTimeout(s.ctx, replacedWait)
	defer cancel()
	for _, done := range deleted {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
}

// startCommit takes over a hold on snap.
func (s *Store) startCommit(snap *Snapshot, lull time.Duration, after ...chan struct{}) {
	s.committing.Go(func() {
		clock := stage.Start("commit")
		time.Sleep(lull)
		s.awaitDeletions(after)
		clock.Lap("queue")
		err := s.commitUntilDone(snap)
		clock.Lap("store")
		clock.Stop()
		snap.Durability.err = err
		close(snap.Durability.settled)
		if err == nil || errors.Is(err, ErrLost) { // otherwise it stays staged for the next start
			snap.Release()
		}
	})
}

func (s *Store) commitUntilDone(snap *Snapshot) error {
	for wait := firstRetry; ; wait = min(2*wait, lastRetry) {
		lastTry := s.ctx.Err() != nil
		err := s.commit(snap)
		if err == nil || s.abandon(snap) {
			return nil
		}
		slog.Error("a snapshot could not be made durable", "snapshot", snap.ID, "error", err)
		if lastTry || errors.Is(err, ErrLost) {
			return err
		}
		sleep.For(s.ctx, wait)
	}
}

func (s *Store) commit(snap *Snapshot) error {
	ctx := context.Background()
	if err := s.stillKnown(ctx); err != nil {
		return err
	}
	if err := cmp.Or(s.pins.write(snap.units()...), failpoint.CommitPinned.Check()); err != nil {
		return err
	}
	var parts errgroup.Group
	var state repo.Info
	if !snap.DiskOnly() {
		parts.Go(func() (err error) { // only the commit changes snap.state
			state, err = s.repo.Put(ctx, repo.States, snap.ID, fsutil.Bytes(snap.state))
			return err
		})
	}
	for _, stack := range snap.stacks() {
		parts.Go(func() error { return s.commitStack(snap, *stack) })
	}
	if err := cmp.Or(parts.Wait(), failpoint.CommitLayers.Check()); err != nil {
		return err
	}
	s.mu.Lock()
	doc := s.documentLocked(snap.Manifest)
	s.mu.Unlock()
	doc.State = state
	if err := cmp.Or(write(ctx, s.repo, repo.Manifests, manifestName(snap.ID), doc), failpoint.CommitManifest.Check()); err != nil {
		return err
	}
	if err := fsutil.Remove(s.stagedPath(snap.ID)); err != nil {
		return err
	}
	if s.settle(snap, doc) {
		s.publishOrigins(snap)
	}
	return nil
}

// settle records that snap is durable as doc, and reports whether it is shared.
func (s *Store) settle(snap *Snapshot, doc document) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if snap.pending, snap.stateInfo = false, doc.State; snap.linger == nil {
		snap.state = nil
	}
	snap.dropFallbackLocked()
	if len(doc.layers()) == len(snap.layers()) {
		return snap.shared
	}
	next := s.newSnapshotLocked(doc.Manifest)
	next.Durability, next.stateInfo, next.shared, next.holds = snap.Durability, doc.State, snap.shared, 1
	s.snapshots[snap.ID], snap.compacted, snap.transient = next, next, true
	if snap.stopLingeringLocked() {
		next.lingerLocked(lingerFor)
	}
	for _, name := range snap.layers() {
		if _, kept := doc.Layers[name]; !kept {
			s.pins.doubt(true, layerUnit(name))
		}
	}
	return snap.shared
}

// commitStack works upwards, so that a layer chooses what to absorb among layers that will not change.
func (s *Store) commitStack(snap *Snapshot, stack []string) error {
	for i := range stack {
		if err := s.commitLayer(snap, stack[:i], stack[i]); err != nil {
			return err
		}
	}
	return nil
}

// errAbandoned means that nothing but its commit holds a snapshot.
var errAbandoned = errors.New("the snapshot is no longer wanted")

func (s *Store) commitLayer(snap *Snapshot, below []string, name string) error {
	s.mu.Lock()
	l := s.layers[name]
	s.mu.Unlock()
	l.commit.Lock()
	defer l.commit.Unlock()
	if s.Describe([]string{name})[0].Durable() {
		return nil
	}
	s.packers <- struct{}{}
	defer func() { <-s.packers }()
	if s.abandon(snap) {
		return errAbandoned
	}
	done, err := s.backend.Commit(s.commitArgs(below, name))
	if err != nil {
		return err
	}
	if done.Missing {
		return fmt.Errorf("layer %s is missing: %w", name, ErrLost)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	l.Stored = done.Stored
	return nil
}

// commitArgs offers a layer those below it that it may absorb: not the bottom
// one, and none from the first that a lasting step made, since others look for those by name.
func (s *Store) commitArgs(below []string, name string) storage.CommitArgs {
	s.mu.Lock()
	defer s.mu.Unlock()
	args := storage.CommitArgs{Name: name}
	if s.layers[name].Origin.lasting() {
		return args
	}
	for i, lower := range slices.Backward(s.withoutAbsorbedLocked(below)) {
		l := s.layers[lower]
		if i == 0 || l.Origin.lasting() {
			args.Floor = lower
			break
		}
		args.Below = append(args.Below, storage.Below{Layer: storage.Layer{Name: lower, Stored: l.Stored}, Common: l.Common})
	}
	return args
}

// shortenLocked leaves out of m the layers that others of its layers have absorbed.
func (s *Store) shortenLocked(m Manifest) Manifest {
	for _, stack := range m.stacks() {
		*stack = s.withoutAbsorbedLocked(*stack)
	}
	return m
}

func (s *Store) withoutAbsorbedLocked(stack []string) (kept []string) {
	for i := len(stack) - 1; i >= 0; i-- {
		kept = append(kept, stack[i])
		if l := s.layers[stack[i]]; l != nil && l.Over != "" {
			if floor := slices.Index(stack[:i], l.Over); floor >= 0 {
				i = floor + 1
			}
		}
	}
	slices.Reverse(kept)
	return slices.Clip(kept)
}

// abandon reports whether only its commit wants snap, and if so sees that nothing else can.
func (s *Store) abandon(snap *Snapshot) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	unwanted := snap.holds == 1 && !snap.shared
	if unwanted {
		delete(s.snapshots, snap.ID)
	}
	return unwanted
}
