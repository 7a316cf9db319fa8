package snapshot

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"agentenv/internal/format"
	"agentenv/internal/fsutil"
	"agentenv/repo"
	"agentenv/storage"
)

// closeGrace is how long Close waits for a repository to take deletions.
const closeGrace = 10 * time.Second

// Layers is the storage process, as far as a Store needs it.
type Layers interface {
	Commit(storage.CommitArgs) (storage.Committed, error)
	Drop(name string) error
	Staged() ([]string, error)
}

// Config is what a Store works with.
type Config struct {
	Repo   *repo.Repo
	Layers Layers
	Staged string // directory for the manifests that are not yet durable
	Node   string
	Tokens Tokens
	// CollectEvery is the longest that the repository goes without a collection, or zero for no limit.
	CollectEvery time.Duration
}

// Store is the snapshots that this node holds, and its way to all others. It is safe for concurrent use.
type Store struct {
	repo      *repo.Repo
	backend   Layers
	staged    string
	node      string
	tokens    Tokens
	known     bool // it is the repository that this node last joined
	announced atomic.Pointer[time.Time]
	pins      *pins
	swept     atomic.Bool
	onUnname  func(Manifest)

	ctx        context.Context // ends when commits should stop retrying, and upkeep stop
	stop       context.CancelFunc
	grace      context.Context // ends soon after, for work that may be left undone
	endGrace   context.CancelFunc
	committing sync.WaitGroup
	deleting   sync.WaitGroup
	upkeep     sync.WaitGroup
	packers    chan struct{} // bounds the CPU that commits take from guests
	deleters   chan struct{}
	taking     singleflight.Group

	collectEvery time.Duration
	collecting   chan struct{} // held by a collection
	garbage      chan struct{} // asks for one

	mu        sync.Mutex
	snapshots map[string]*Snapshot
	layers    map[string]*layerRecord
	derived   map[string]string        // layer names by origin key
	deriving  map[string]chan struct{} // closed when the layer with that key has been tried
}

type layerRecord struct {
	commit sync.Mutex

	// Guarded by Store.mu.
	layerFacts
	users   int  // snapshots that name it
	shared  bool // other nodes may know of it
	indexed bool // other nodes can find it by its origin
	// deleted, once a commit waits for it, is closed when its deletion has been tried.
	deleted chan struct{}
}

// Open finds what an earlier server had pinned and staged. It changes nothing until Sweep.
func Open(cfg Config) (_ *Store, err error) {
	packers := max(2, runtime.NumCPU()/4)
	if !cfg.Repo.Local() {
		packers *= 4 // they mostly wait
	}
	s := &Store{
		repo: cfg.Repo, backend: cfg.Layers, staged: cfg.Staged, node: cfg.Node, tokens: cfg.Tokens,
		packers: make(chan struct{}, packers), deleters: make(chan struct{}, packers),
		collectEvery: cfg.CollectEvery, collecting: make(chan struct{}, 1), garbage: make(chan struct{}, 1),
		snapshots: map[string]*Snapshot{}, layers: map[string]*layerRecord{},
		derived: map[string]string{}, deriving: map[string]chan struct{}{},
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.grace, s.endGrace = context.WithCancel(context.Background())
	_, err = s.membership(s.ctx)
	if s.known = err == nil; !s.known && !errors.Is(err, errForgotten) {
		return nil, err
	}
	if s.pins, err = openPins(s.ctx, s.repo, s.node); err != nil {
		return nil, err
	}
	return s, s.loadStaged()
}

// Known reports whether this is the repository that the node last used, and has not forgotten it.
func (s *Store) Known() bool { return s.known }

func (s *Store) stagedPath(id string) string { return filepath.Join(s.staged, manifestName(id)) }

func (s *Store) loadStaged() error {
	entries, err := os.ReadDir(s.staged)
	if err != nil {
		return err
	}
	for _, e := range entries {
		path := filepath.Join(s.staged, e.Name())
		if err := s.loadStagedFile(path); err != nil {
			return fmt.Errorf("cannot load %s: %w", path, err)
		}
	}
	return nil
}

func (s *Store) loadStagedFile(path string) error {
	id, whole := strings.CutSuffix(filepath.Base(path), ".json")
	if !whole { // never acknowledged
		return os.Remove(path)
	}
	if !s.known {
		return errors.New("it is a capture on its way to another repository, or to one that has forgotten this node: mount or name the right one, or delete the file")
	}
	if _, err := s.repo.Stat(s.ctx, repo.Manifests, manifestName(id)); err == nil {
		return os.Remove(path)
	} else if !missing(err) {
		return err
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	doc, err := parseDocument(id, data, true)
	if err != nil {
		return err
	}
	snap := s.registerLocked(doc, true)
	snap.holds++ // its commit's
	snap.shareLocked()
	s.pins.doubt(true, snap.units()...) // only the repository knows whether it has a name
	return nil
}

// registerLocked makes a snapshot that nothing holds yet, and learns what doc says of its layers.
func (s *Store) registerLocked(doc document, pending bool) *Snapshot {
	snap := s.newSnapshotLocked(doc.Manifest)
	snap.pending, snap.state, snap.stateInfo = pending, doc.StagedState, doc.State
	if !pending {
		close(snap.Durability.settled)
	}
	for _, name := range snap.layers() {
		s.learnLocked(name, doc.Layers[name])
	}
	s.snapshots[snap.ID] = snap
	s.pins.hold(snapshotUnit(snap.ID))
	return snap
}

func (s *Store) learnLocked(name string, facts layerFacts) {
	l := s.layers[name]
	if !l.Durable() {
		l.Stored = facts.Stored
	}
	l.Common = l.Common || facts.Common
	if facts.Origin.Key != "" {
		s.indexLocked(name, facts.Origin)
	}
}

func (s *Store) newSnapshotLocked(m Manifest) *Snapshot {
	for _, name := range m.layers() {
		if s.layers[name] == nil {
			s.layers[name] = &layerRecord{}
			s.pins.hold(layerUnit(name))
		}
		s.layers[name].users++
	}
	return &Snapshot{Manifest: m, Durability: &Durability{settled: make(chan struct{})}, store: s}
}

// shareLocked gives up the right to delete s and its layers without a collection.
func (s *Snapshot) shareLocked() {
	s.shared = true
	for _, name := range s.layers() {
		s.store.layers[name].shared = true
	}
}

// Get holds a snapshot that this node holds already, and returns nil for any other.
func (s *Store) Get(id string) *Snapshot {
	s.mu.Lock()
	defer s.mu.Unlock()
	snap := s.snapshots[id]
	if snap != nil {
		snap.holds++
	}
	return snap
}

// Describe gives what is known of layers that the caller holds.
func (s *Store) Describe(names []string) []storage.Layer {
	s.mu.Lock()
	defer s.mu.Unlock()
	layers := make([]storage.Layer, len(names))
	for i, name := range names {
		layers[i] = storage.Layer{Name: name, Stored: s.layers[name].Stored}
	}
	return layers
}

// Add registers a capture, whose new layers are staged, and starts making it
// durable. The snapshot is held and whole even if there is an error, which says
// that it would not survive a crash and so must not be acknowledged. It has only
// those of m's layers that compaction has not made needless.
func (s *Store) Add(m Manifest, state []byte) (*Snapshot, error) {
	return s.AddTimed(m, state, Timing{})
}

// Timing says when a commit should begin.
type Timing struct {
	// Lull leaves the processor and the disk to the capture's acknowledgement.
	Lull time.Duration
	// Last is for a machine that is about to stop. It may be the last reader of layers that
	// compaction has replaced, and the commit lets those go before it stores their data once more.
	Last bool
}

// AddTimed is Add with a choice of timing.
func (s *Store) AddTimed(m Manifest, state []byte, timing Timing) (*Snapshot, error) {
	s.mu.Lock()
	doc := s.documentLocked(m)
	s.mu.Unlock()
	doc.StagedState = state
	err := doc.check(true)
	if err == nil {
		err = s.stage(doc)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	snap := s.registerLocked(doc, true)
	snap.holds += 2 // the caller's and the commit's
	var after []chan struct{}
	if timing.Last {
		after = s.replacedLocked(m, doc)
	}
	s.startCommit(snap, timing.Lull, after...)
	return snap, err
}

// Borrow is Add for a transient snapshot, which keeps its layers from being deleted
// while it is held, and is not stored. They must be new, or held by the caller.
func (s *Store) Borrow(m Manifest) *Snapshot {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.borrowLocked(m)
}

func (s *Store) borrowLocked(m Manifest) *Snapshot {
	snap := s.newSnapshotLocked(s.shortenLocked(m))
	snap.transient, snap.holds = true, 1
	close(snap.Durability.settled)
	return snap
}

// Adopt is Borrow for a manifest with a new layer that is never staged: put makes it durable.
func (s *Store) Adopt(m Manifest, name string, put func() (storage.Stored, error)) (*Snapshot, error) {
	snap := s.Borrow(m)
	err := s.pins.write(layerUnit(name))
	var stored storage.Stored
	if err == nil {
		stored, err = put()
	}
	if err != nil {
		snap.Release()
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.layers[name].Stored = stored
	return snap, nil
}

func (s *Store) documentLocked(m Manifest) document {
	doc := document{Version: formatVersion, Manifest: s.shortenLocked(m), Layers: map[string]layerFacts{}}
	for _, name := range doc.layers() {
		if l := s.layers[name]; l != nil {
			doc.Layers[name] = l.layerFacts
		}
	}
	return doc
}

func (s *Store) stage(doc document) error {
	data, err := format.Seal(doc)
	if err != nil {
		return err
	}
	return fsutil.Replace(s.stagedPath(doc.ID), s.staged, 0o600, fsutil.Bytes(data))
}

// Sweep finishes what an earlier server left: it resumes commits, lets go of what
// nothing holds, and starts the upkeep. It is called once, after every owner has
// taken its holds and before any VM is started.
func (s *Store) Sweep() error {
	staged, err := s.backend.Staged()
	if err != nil {
		return err
	}
	if err := errors.Join(s.join(), s.withdrawEarlier()); err != nil {
		return err
	}
	s.mu.Lock()
	staged = slices.DeleteFunc(staged, func(name string) bool { return s.layers[name] != nil })
	for _, snap := range s.snapshots {
		if snap.pending {
			s.startCommit(snap, 0)
		}
	}
	s.mu.Unlock()
	for _, name := range staged {
		err = errors.Join(err, s.backend.Drop(name))
	}
	s.swept.Store(true)
	s.startUpkeep()
	return err
}

// Close waits until every snapshot is durable, or has failed to become so once
// more. Those stay in staging for the next start. What is still held stays pinned.
func (s *Store) Close() error {
	s.stop()
	s.committing.Wait()
	defer s.endGrace()
	defer time.AfterFunc(closeGrace, s.endGrace).Stop()
	s.upkeep.Wait()
	s.stopLingering()
	s.deleting.Wait()
	if err := s.signOff(); err != nil {
		slog.Warn("could not tell the repository that this node has stopped", "error", err)
	}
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
