package snapshot

// Any node may collect at any time, beside any other, and no lock is needed:
//
//   - A collector posts a notice. A node unpins a thing only when the notices that it
//     saw after letting go of it are gone. So a snapshot that moves from one name to
//     another, behind the collector's back, is found among the pins.
//   - It lists the objects, then reads the names, then the pins. An object is
//     pinned before it is written, so one that is half of a commit is safe.
//   - It posts what it has condemned, reads the pins again, and deletes what is
//     still unpinned. A node that wants something pins it, reads the notices, and
//     sees that it exists. One of the two must notice the other.
//
// Clocks matter only for the notice of a collector that has died.

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"agentenv/repo"
)

// condemnedAtOnce bounds a notice, which every cold start reads while it is posted.
const condemnedAtOnce = 10_000

// Amount is a number of objects and their size.
type Amount struct {
	Objects int   `json:"objects"`
	Bytes   int64 `json:"bytes"`
}

func (a *Amount) add(size int64) { a.Objects, a.Bytes = a.Objects+1, a.Bytes+size }

// Collection is what a collection found.
type Collection struct {
	Freed Amount `json:"freed"`
	// Held has no name, and was kept for the sandboxes and builds of some node.
	Held Amount `json:"held"`
}

// Collect deletes what no name has and no node holds. With dryRun it only counts it.
// If any name, manifest or pin cannot be read, it deletes nothing.
func (s *Store) Collect(ctx context.Context, dryRun bool) (Collection, error) {
	if dryRun {
		usage, err := s.Usage(ctx)
		return Collection{Freed: usage.Garbage, Held: usage.Held}, err
	}
	// The first may find that this node lingers on what another has deleted.
	first, err := s.collect(ctx)
	if err != nil {
		return first, err
	}
	if doubted, _ := s.pins.trim(ctx); !doubted { // upkeep deals with a failure
		return first, nil
	}
	second, err := s.collect(ctx)
	second.Freed = Amount{first.Freed.Objects + second.Freed.Objects, first.Freed.Bytes + second.Freed.Bytes}
	return second, err
}

func (s *Store) collect(ctx context.Context) (c Collection, err error) {
	select {
	case s.collecting <- struct{}{}:
		defer func() { <-s.collecting }()
	case <-ctx.Done():
		return c, context.Cause(ctx)
	}
	if err := s.repo.CheckFormat(ctx); err != nil { // a later release may have joined
		return c, err
	}
	if err := s.trim(ctx); err != nil && !errors.Is(err, errCollecting) {
		return c, err
	}
	select {
	case <-s.garbage: // this one will do
	default:
	}
	n, err := s.postNotice(ctx)
	if err != nil {
		return c, err
	}
	defer func() {
		err = errors.Join(err, n.withdraw())
		signal(s.pins.loose)
	}()

	if err := s.repo.CheckFormat(ctx); err != nil { // one that joins from now on sees the notice, and keeps its pins
		return c, err
	}
	found, err := s.survey(ctx)
	if err != nil {
		return c, err
	}
	var garbage []sized
	for _, o := range found.objects {
		switch u := o.unit(); {
		case found.named[u]:
		case found.pinned[u]:
			c.Held.add(o.size)
		default:
			garbage = append(garbage, o)
		}
	}
	s.doubtUnnamed(found.named)
	for some := range slices.Chunk(garbage, condemnedAtOnce) {
		if err := s.sweep(ctx, n, some, &c); err != nil {
			return c, err
		}
	}
	return c, s.tidy(ctx)
}

// doubtUnnamed sees that what this node alone keeps is collected when it lets go.
func (s *Store) doubtUnnamed(named map[unit]bool) {
	s.pins.doubt(true, slices.DeleteFunc(s.pins.units(), func(u unit) bool { return named[u] })...)
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, snap := range s.snapshots {
		if !named[snapshotUnit(id)] {
			snap.stopLingeringLocked()
		}
	}
}

func (s *Store) sweep(ctx context.Context, n *notice, garbage []sized, c *Collection) error {
	units := make([]unit, len(garbage))
	for i, o := range garbage {
		units[i] = o.unit()
	}
	pinned := map[unit]bool{}
	err := n.condemn(ctx, units)
	if err == nil {
		err = readPins(ctx, s.repo, "", func(_ string, units []unit) { mark(pinned, units) })
	}
	if err != nil {
		return errors.Join(err, n.acquit())
	}
	var manifests, parts []sized
	for _, o := range garbage {
		switch {
		case pinned[o.unit()]:
			c.Held.add(o.size)
		case o.kind == repo.Manifests:
			manifests = append(manifests, o)
		default:
			parts = append(parts, o)
		}
	}
	var unsure atomic.Bool // a deletion that failed may yet happen, so the list must stay
	for _, objects := range [][]sized{manifests, parts} {
		err = forEach(ctx, objects, func(o sized) error {
			err := s.deleteGarbage(n, o.object)
			unsure.CompareAndSwap(false, err != nil)
			return err
		})
		if err != nil {
			break
		}
		for _, o := range objects {
			c.Freed.add(o.size)
		}
	}
	if unsure.Load() {
		return err
	}
	return errors.Join(err, n.acquit())
}

// deleteGarbage is neither cancelled nor retried for long: the notice must outlast a deletion that may yet happen.
func (s *Store) deleteGarbage(n *notice, o object) error {
	if err := n.check(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), renewEvery)
	defer cancel()
	if err := s.repo.Delete(ctx, o.kind, o.name); err != nil || o.kind != repo.Layers {
		return err
	}
	_ = s.backend.Drop(o.name) // the cache evicts it in time anyway
	return nil
}

// tidy removes what nodes that died have left, and the notes of old moves.
func (s *Store) tidy(ctx context.Context) error {
	const day = 24 * time.Hour
	for kind, life := range map[repo.Kind]time.Duration{repo.Collectors: day, repo.Claims: day, repo.Moves: 30 * day} {
		entries, err := s.repo.List(ctx, kind, "")
		for _, e := range entries {
			if err == nil && e.Name != lastCollection && time.Since(e.Modified) > life {
				err = s.repo.Delete(ctx, kind, e.Name)
			}
		}
		if err != nil {
			return err
		}
	}
	return errors.Join(s.repo.DiscardStale(ctx), write(ctx, s.repo, repo.Claims, lastCollection, claim{formatVersion, s.node, time.Now().UTC()}))
}
