package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"agentenv/internal/format"
	"agentenv/internal/fsutil"
	"agentenv/repo"
	"agentenv/storage"
)

// Layers is the storage process, as far as a Store needs it.
type Layers interface {
	Commit(name string) (storage.Committed, error)
	Drop(name string) error
	Layers() ([]string, error)
}

// Config is what a Store works with.
type Config struct {
	Repo   *repo.Repo
	Layers Layers
	Staged string // directory for the manifests that are not yet durable
	Node   string
}

// Store is every snapshot on this node. It is safe for concurrent use.
type Store struct {
	repo    *repo.Repo
	backend Layers
	staged  string
	node    string

	ctx        context.Context // ends when commits should stop retrying
	stop       context.CancelFunc
	committing sync.WaitGroup
	deleting   sync.WaitGroup
	packers    chan struct{} // bounds the CPU that commits take from guests
	deleters   chan struct{}

	mu        sync.Mutex
	snapshots map[string]*Snapshot
	layers    map[string]*layerRecord
	derived   map[string]string        // layer names by origin key
	deriving  map[string]chan struct{} // closed when the layer with that key has been tried
}

type layerRecord struct {
	// Guarded by Store.mu.
	users  int // snapshots that name it
	origin origin

	commit sync.Mutex
	info   storage.Stored // zero until it is durable
}

// Open loads the snapshots in the repository and in staging. It changes nothing until Sweep.
func Open(cfg Config) (*Store, error) {
	s := &Store{
		repo: cfg.Repo, backend: cfg.Layers, staged: cfg.Staged, node: cfg.Node,
		packers:   make(chan struct{}, max(1, runtime.NumCPU()/4)),
		deleters:  make(chan struct{}, 4),
		snapshots: map[string]*Snapshot{}, layers: map[string]*layerRecord{},
		derived: map[string]string{}, deriving: map[string]chan struct{}{},
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	return s, errors.Join(s.loadCommitted(), s.loadStaged())
}

func manifestName(id string) string { return id + ".json" }

func (s *Store) stagedPath(id string) string { return filepath.Join(s.staged, manifestName(id)) }

func (s *Store) loadCommitted() error {
	names, err := Names(s.repo, repo.Manifests)
	if err != nil {
		return err
	}
	for _, name := range names {
		data, err := s.repo.Read(context.Background(), repo.Manifests, name)
		if err := s.load(name, data, err, false); err != nil {
			// Going on without it would have Sweep delete its layers.
			return fmt.Errorf("cannot read %s/%s in the repository: %w", repo.Manifests, name, err)
		}
	}
	return nil
}

func (s *Store) loadStaged() error {
	entries, err := os.ReadDir(s.staged)
	if err != nil {
		return err
	}
	for _, e := range entries {
		path := filepath.Join(s.staged, e.Name())
		id, whole := strings.CutSuffix(e.Name(), ".json")
		if !whole || s.snapshots[id] != nil { // never acknowledged, or already committed
			err = os.Remove(path)
		} else {
			data, readErr := os.ReadFile(path)
			err = s.load(e.Name(), data, readErr, true)
		}
		if err != nil {
			return fmt.Errorf("cannot read %s: %w", path, err)
		}
	}
	return nil
}

func (s *Store) load(name string, data []byte, err error, staged bool) error {
	var doc document
	if err == nil {
		err = format.Decode(data, manifestVersion, &doc)
	}
	if err != nil {
		return err
	}
	if name != manifestName(doc.ID) {
		return fmt.Errorf("it describes snapshot %q", doc.ID)
	}
	snap := s.registerLocked(doc, staged)
	for name, origin := range doc.Origins {
		s.indexLocked(name, origin)
	}
	for name, info := range doc.Layers {
		if l := s.layers[name]; l != nil {
			l.info = info
		}
	}
	if !staged {
		close(snap.Durability.settled)
	}
	return nil
}

func (s *Store) registerLocked(doc document, pending bool) *Snapshot {
	snap := s.newSnapshotLocked(doc.Manifest)
	snap.node, snap.pending, snap.state, snap.stateInfo = doc.Node, pending, doc.StagedState, doc.State
	s.snapshots[snap.ID] = snap
	return snap
}

func (s *Store) newSnapshotLocked(m Manifest) *Snapshot {
	for _, name := range m.layers() {
		if s.layers[name] == nil {
			s.layers[name] = &layerRecord{}
		}
		s.layers[name].users++
	}
	return &Snapshot{Manifest: m, Durability: &Durability{settled: make(chan struct{})}, store: s}
}

// Get holds the snapshot with this id. Since a held snapshot is never deleted,
// an id from a record that is not found has been lost.
func (s *Store) Get(id string) (*Snapshot, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	snap := s.snapshots[id]
	if snap == nil {
		return nil, fmt.Errorf("capture %s was lost: %w", id, ErrLost)
	}
	snap.holds++
	return snap, nil
}

// Describe gives what is known of layers that the caller holds.
func (s *Store) Describe(names []string) []storage.Layer {
	s.mu.Lock()
	defer s.mu.Unlock()
	layers := make([]storage.Layer, len(names))
	for i, name := range names {
		layers[i] = storage.Layer{Name: name, Stored: s.layers[name].info}
	}
	return layers
}

// Names lists the objects of a kind.
func Names(r *repo.Repo, kind repo.Kind) (names []string, err error) {
	entries, err := r.List(context.Background(), kind, "")
	for _, e := range entries {
		names = append(names, e.Name)
	}
	return names, err
}

// Empty reports whether there is no snapshot at all.
func (s *Store) Empty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.snapshots) == 0
}

// Add registers a capture, whose new layers are staged, and starts making it
// durable. The snapshot is held and whole even if there is an error, which says
// that it would not survive a crash and so must not be acknowledged.
func (s *Store) Add(m Manifest, state []byte) (*Snapshot, error) {
	doc := s.document(m)
	doc.StagedState = state
	err := s.stage(doc)
	s.mu.Lock()
	defer s.mu.Unlock()
	snap := s.registerLocked(doc, true)
	snap.holds++
	s.startCommitLocked(snap)
	return snap, err
}

// Borrow returns a transient snapshot, which keeps m's layers from being deleted
// while it is held, and is not stored. They must be new, or held by the caller.
func (s *Store) Borrow(m Manifest) *Snapshot {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.borrowLocked(m)
}

func (s *Store) borrowLocked(m Manifest) *Snapshot {
	snap := s.newSnapshotLocked(m)
	snap.transient, snap.holds = true, 1
	close(snap.Durability.settled)
	return snap
}

func (s *Store) document(m Manifest) document {
	s.mu.Lock()
	defer s.mu.Unlock()
	doc := document{Version: manifestVersion, Manifest: m, Node: s.node, Origins: map[string]origin{}}
	for _, name := range slices.Concat(m.Disk, m.Tools) {
		if l := s.layers[name]; l != nil && l.origin.Key != "" {
			doc.Origins[name] = l.origin
		}
	}
	return doc
}

func (s *Store) stage(doc document) error {
	data, err := json.Marshal(doc)
	if err != nil {
		return err
	}
	return fsutil.Replace(s.stagedPath(doc.ID), s.staged, 0o600, fsutil.Bytes(data))
}

// Sweep finishes what an earlier server left: it resumes commits, and deletes
// the snapshots, states and layers that nothing uses. It is called once, after
// every owner has taken its holds and before any VM is started.
func (s *Store) Sweep() error {
	layers, err := s.backend.Layers()
	if err != nil {
		return err
	}
	states, err := Names(s.repo, repo.States)
	if err != nil {
		return err
	}
	s.mu.Lock()
	layers = slices.DeleteFunc(layers, func(name string) bool { return s.layers[name] != nil })
	states = slices.DeleteFunc(states, func(id string) bool { return s.snapshots[id] != nil })
	for _, snap := range s.snapshots {
		if snap.node != s.node {
			snap.holds++ // for a user that we cannot see, as when the records have been moved away
		}
		if snap.holds == 0 {
			s.discardLocked(snap)
		} else if snap.pending {
			s.startCommitLocked(snap)
		}
	}
	s.mu.Unlock()
	for _, name := range layers {
		err = errors.Join(err, s.backend.Drop(name))
	}
	for _, id := range states {
		err = errors.Join(err, s.repo.Delete(context.Background(), repo.States, id))
	}
	return err
}

func (s *Store) discardLocked(snap *Snapshot) {
	delete(s.snapshots, snap.ID)
	snap.dropFallbackLocked()
	var unused []string
	for _, name := range snap.layers() {
		if s.layers[name].users--; s.layers[name].users == 0 {
			s.forgetLayerLocked(name)
			unused = append(unused, name)
		}
	}
	s.deleting.Go(func() {
		s.deleters <- struct{}{}
		defer func() { <-s.deleters }()
		if err := s.remove(snap, unused); err != nil {
			slog.Warn("could not delete a snapshot; the next start will", "snapshot", snap.ID, "error", err)
		}
	})
}

// remove deletes the manifest first, so that none ever names a missing part.
func (s *Store) remove(snap *Snapshot, layers []string) (err error) {
	if id := snap.ID; !snap.transient {
		if err := errors.Join(fsutil.Remove(s.stagedPath(id)), s.repo.Delete(context.Background(), repo.Manifests, manifestName(id))); err != nil {
			return err
		}
		err = s.repo.Delete(context.Background(), repo.States, id)
	}
	for _, name := range layers {
		err = errors.Join(err, s.backend.Drop(name))
	}
	return err
}

// Close waits until every snapshot is durable, or has failed to become so once
// more. Those stay in staging for the next start.
func (s *Store) Close() error {
	s.stop()
	s.committing.Wait()
	s.deleting.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	var errs []error
	for _, snap := range s.snapshots {
		if err := snap.Durability.err; err != nil {
			errs = append(errs, fmt.Errorf("snapshot %s is not durable: %w", snap.ID, err))
		}
	}
	return errors.Join(errs...)
}
