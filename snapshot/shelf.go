package snapshot

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/maphash"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"agentenv/internal/failpoint"
	"agentenv/internal/format"
	"agentenv/internal/stage"
	"agentenv/repo"
)

const (
	// lookupTimeout lets a request fail with its cause before its client gives up.
	lookupTimeout = 20 * time.Second
	// A name is written before its snapshot is durable. For so long after another
	// node has written one, a missing manifest is taken to be on its way.
	arrivalWindow = 10 * time.Minute
	arrivalWait   = 30 * time.Second
)

// ErrNotYet means that a snapshot is known only to the node that is still making it durable.
var ErrNotYet = errors.New("another node has yet to make it durable")

// Gone reports whether an error of Hold says that the snapshot will never be whole.
func Gone(err error) bool { return errors.Is(err, ErrLost) || missing(err) }

// shelfKinds are the kinds whose objects name snapshots.
var shelfKinds = []repo.Kind{repo.Templates, repo.Images, repo.Blanks}

// Record is what a shelf stores under one key. One with no pointers is not stored.
type Record interface {
	// Title is what people know it by.
	Title() string
	Pointers() []Pointer
}

// shelved is a record as it is stored. A collector needs nothing of its body.
type shelved struct {
	Version  int       `json:"version"`
	Title    string    `json:"title"`
	Pointers []Pointer `json:"pointers"`
	// Arriving are the snapshots that were lately named before they were durable, by id.
	Arriving map[string]arrival `json:"arriving,omitempty"`
	Body     json.RawMessage    `json:"body"`
}

type arrival struct {
	Node  string    `json:"node"`
	Named time.Time `json:"named"`
}

// awaits reports whether a node other than self may yet make a snapshot durable.
func (s shelved) awaits(id, self string) bool {
	a, ok := s.Arriving[id]
	return ok && a.Node != self && time.Since(a.Named) <= arrivalWindow
}

// Shelf names snapshots in the repository, which keeps them for as long as they
// are named. Every use reads the name afresh, so that no node starts what it no
// longer stands for. Keys are lower-case letters and digits. It is safe for concurrent use.
type Shelf[T Record] struct {
	store   *Store
	kind    repo.Kind
	prefix  string // of the records that are one node's or one team's
	team    string
	seed    maphash.Seed
	writing [64]sync.Mutex // by key
	own     *sync.Map      // a node's own records by key, as no other node changes them
}

// SharedShelf returns the records of a kind that every node sees, and that are no team's.
func SharedShelf[T Record](s *Store, kind repo.Kind) *Shelf[T] {
	return &Shelf[T]{store: s, kind: kind, seed: maphash.MakeSeed()}
}

// teamMark begins the name of a team's record. No node's id has a hyphen.
const teamMark = "team-"

// TeamShelf is SharedShelf for one team, whose keys have nothing to do with another's. Its name has no dot.
func TeamShelf[T Record](s *Store, kind repo.Kind, team string) *Shelf[T] {
	shelf := SharedShelf[T](s, kind)
	if team != "" {
		shelf.prefix, shelf.team = teamMark+team+".", team
	}
	return shelf
}

// OwnShelf returns the records of a kind that only this node sees. What they name
// stays held once it has been used, and so needs no answer from the repository.
func OwnShelf[T Record](s *Store, kind repo.Kind) *Shelf[T] {
	shelf := SharedShelf[T](s, kind)
	shelf.prefix, shelf.own = s.node+".", new(sync.Map)
	return shelf
}

// Key makes a key of any text.
func Key(text string) string { return keyOf(nil, text) }

func (s *Shelf[T]) name(key string) string { return s.prefix + key + ".json" }

func (s *Shelf[T]) lock(key string) (unlock func()) {
	mu := &s.writing[maphash.String(s.seed, key)%uint64(len(s.writing))]
	mu.Lock()
	return mu.Unlock
}

// load gives an empty record for a key that has none.
func (s *Shelf[T]) load(key string) (stored shelved, version repo.Version, err error) {
	ctx, cancel := context.WithTimeout(s.store.grace, lookupTimeout)
	defer cancel()
	data, version, err := s.store.repo.Load(ctx, s.kind, s.name(key))
	if err == nil {
		err = format.Open(data, formatVersion, &stored)
	}
	return stored, version, unreadable(s.kind, s.name(key), unlessMissing(err))
}

func (s *Shelf[T]) lookUp(key string) (stored shelved, err error) {
	if s.own == nil {
		stored, _, err = s.load(key)
		return stored, err
	}
	if cached, ok := s.own.Load(key); ok {
		return cached.(shelved), nil
	}
	defer s.lock(key)()
	if stored, _, err = s.load(key); stored.Body != nil && err == nil {
		s.own.Store(key, stored)
	}
	return stored, err
}

func (s *Shelf[T]) decode(key string, stored shelved) (record T, err error) {
	if stored.Body != nil {
		err = json.Unmarshal(stored.Body, &record)
	}
	return record, unreadable(s.kind, s.name(key), err)
}

// Read returns a key's record, or the zero one.
func (s *Shelf[T]) Read(key string) (record T, err error) {
	stored, err := s.lookUp(key)
	if err != nil {
		return record, err
	}
	return s.decode(key, stored)
}

// All returns every record, in no order.
func (s *Shelf[T]) All(ctx context.Context) (records []T, err error) {
	entries, err := s.store.repo.List(ctx, s.kind, s.prefix)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	err = forEach(ctx, entries, func(e repo.Entry) error {
		key, ours := strings.CutSuffix(strings.TrimPrefix(e.Name, s.prefix), ".json")
		if !ours || strings.Contains(key, ".") {
			return nil
		}
		record, err := s.Read(key)
		if err == nil && len(record.Pointers()) > 0 {
			mu.Lock()
			defer mu.Unlock()
			records = append(records, record)
		}
		return err
	})
	return records, err
}

// Hold holds the snapshot whose id pick finds in a key's record. It is nil if the id is empty.
func (s *Shelf[T]) Hold(key string, pick func(T) (id string)) (record T, _ *Snapshot, err error) {
	var tried string
	var failure error
	for start := time.Now(); ; {
		stored, err := s.lookUp(key)
		if err == nil {
			record, err = s.decode(key, stored)
		}
		if err != nil {
			return record, nil, err
		}
		id := pick(record)
		if id == "" {
			return record, nil, nil
		}
		if id == tried { // so it was not collected after a change of the name
			switch waited := time.Since(start); {
			case !errors.Is(failure, errAbsent):
				return record, nil, fmt.Errorf("snapshot %s is damaged: %w", id, failure)
			case !stored.awaits(id, s.store.node):
				return record, nil, lost(id)
			case waited > arrivalWait:
				return record, nil, fmt.Errorf("snapshot %s: %w", id, ErrNotYet)
			default:
				time.Sleep(10*time.Millisecond + waited/8)
			}
		}
		snap, err := s.store.take(id)
		if err == nil {
			s.keep(snap)
		}
		if !missing(err) && !errors.Is(err, errAbsent) {
			return record, snap, err
		}
		tried, failure = id, err
	}
}

func (s *Shelf[T]) keep(snap *Snapshot) {
	wait := lingerFor
	if s.own != nil {
		wait = math.MaxInt64
	}
	s.store.mu.Lock()
	defer s.store.mu.Unlock()
	cmp.Or(snap.compacted, snap).lingerLocked(wait)
}

// Update stores what change makes of a key's record, and calls it again if another
// node was quicker. The only snapshot that it may newly name is adding, which may be nil.
func (s *Shelf[T]) Update(key string, adding *Snapshot, change func(*T) error) (record T, err error) {
	defer stage.Time("name", "sync")()
	defer s.lock(key)()
	for {
		old, version, err := s.load(key)
		if err == nil {
			record, err = s.decode(key, old)
		}
		if err == nil {
			err = change(&record)
		}
		if err != nil {
			return record, err
		}
		if err = s.replace(key, old, version, record, adding); !errors.Is(err, repo.ErrConflict) {
			return record, err
		}
	}
}

func (s *Shelf[T]) replace(key string, old shelved, version repo.Version, record T, adding *Snapshot) (err error) {
	next := shelved{Version: formatVersion, Title: record.Title(), Pointers: record.Pointers(), Arriving: map[string]arrival{}}
	if s.team != "" {
		next.Title = s.team + "/" + next.Title
	}
	for id, a := range old.Arriving {
		if next.names(id) && old.awaits(id, "") {
			next.Arriving[id] = a
		}
	}
	named := adding != nil && next.names(adding.ID)
	if named && !adding.Durability.Durable() {
		next.Arriving[adding.ID] = arrival{s.store.node, time.Now().UTC()}
	}
	var data []byte
	if len(next.Pointers) > 0 {
		if next.Body, err = json.Marshal(record); err != nil {
			return err
		}
		if data, err = format.Seal(next); err != nil {
			return err
		}
	} else if version == "" {
		return nil
	}
	if named {
		s.store.publish(adding)
	}
	if err = failpoint.NameBefore.Check(); err == nil {
		err = s.store.repo.Swap(context.Background(), s.kind, s.name(key), version, data)
	}
	failpoint.NameAfter.Pass()
	if named {
		s.store.pins.doubt(err != nil, adding.units()...)
	}
	if err != nil {
		return err
	}
	if s.own != nil {
		s.own.Store(key, next)
	}
	if named {
		s.keep(adding)
		s.store.publishOrigins(adding)
	}
	for _, p := range old.Pointers {
		if !next.names(p.Snapshot) {
			s.store.unname(p.Snapshot)
		}
	}
	return nil
}

func (s shelved) names(id string) bool {
	return slices.ContainsFunc(s.Pointers, func(p Pointer) bool { return p.Snapshot == id })
}

// publish prepares a snapshot for being found by other nodes.
func (s *Store) publish(snap *Snapshot) {
	snap.Branch()
	s.mu.Lock()
	defer s.mu.Unlock()
	cmp.Or(snap.compacted, snap).shareLocked()
}

// unname has a snapshot that lost a name collected, as soon as nothing uses it.
func (s *Store) unname(id string) {
	s.mu.Lock()
	snap := s.snapshots[id]
	if snap != nil {
		s.pins.doubt(true, snap.units()...)
		snap.stopLingeringLocked()
	}
	signal(s.garbage)
	s.mu.Unlock()
	if snap != nil && s.onUnname != nil {
		s.onUnname(snap.Manifest)
	}
}

// OnUnname has do called whenever this node takes a name from a snapshot that it holds.
// It must come before any such change.
func (s *Store) OnUnname(do func(Manifest)) { s.onUnname = do }

// Supersede is Succeed for a name, whose old pointer is all that this node may know of it.
func (s *Snapshot) Supersede(old Pointer) (Pointer, error) {
	for _, id := range []string{old.Snapshot, old.Fallback} {
		if id == "" || s.Durability.Durable() {
			break
		}
		earlier, err := s.store.take(id)
		if errors.Is(err, errAbsent) || errors.Is(err, ErrUnreadable) || missing(err) {
			continue
		}
		next := s.Succeed(earlier)
		earlier.Release()
		if next.Fallback != "" || err != nil { // one that was still staged at a restart knows no fallback
			return next, err
		}
	}
	return Pointer{Snapshot: s.ID}, nil
}
