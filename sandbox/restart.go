package sandbox

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/envd/api"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/team"
)

// Open loads the sandboxes on record and holds their snapshots. It touches no
// VM: Adopt and ResumeSuspended do. cluster is nil on a node that stands alone.
func Open(records *Records, snapshots *snapshot.Store, rt *machine.Runtime, rates Rates, teams *team.Registry, cluster Cluster) (*Manager, error) {
	stored, err := records.All()
	if err != nil {
		return nil, err
	}
	if err := records.setClustered(cluster != nil, stored); err != nil {
		return nil, err
	}
	m := &Manager{runtime: rt, records: records, rates: rates, teams: teams, snapshots: snapshots, cluster: cluster, sandboxes: make(map[string]*sandbox, len(stored))}
	for _, record := range stored {
		if record.Snapshot != "" && !snapshots.Known() {
			return nil, fmt.Errorf("the repository does not know this node, though its sandbox %s is paused there: mount or name the right one, or delete %s to start afresh", record.ID, records.db.Path())
		}
		s := &sandbox{record: record, clustered: cluster != nil}
		if s.clustered && record.State != Running {
			s.standing = inherited
		}
		m.enter(s)
		m.noteReloaded(record)
	}
	if err := m.each(32, func(s *sandbox) error { return m.reclaim(s, snapshots) }); err != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.closed = true // to the timers that have been set
		return nil, err
	}
	return m, nil
}

func (m *Manager) reclaim(s *sandbox, snapshots *snapshot.Store) (err error) {
	if s.record.Snapshot != "" {
		s.paused, err = snapshots.Reclaim(s.record.Pointer)
		if err == nil {
			s.follow(s.paused)
			go m.followCompaction(s, s.paused)
		} else if errors.Is(err, snapshot.ErrUnreadable) {
			if s.release = snapshots.KeepInherited(); s.record.State != Running { // which needs its last pause only if it is lost
				m.setAside(s, err)
			}
			return nil
		} else if !errors.Is(err, snapshot.ErrLost) {
			return err // going on would unpin its layers
		}
	}
	switch {
	case s.record.State == Running: // for Adopt
	case s.record.State == Paused && err != nil:
		m.lose(s, err.Error())
	default:
		m.schedule(s)
	}
	return nil
}

// Adopt puts back in service, with their deadlines, the sandboxes that an earlier
// server left running. One whose machine has not survived is lost.
func (m *Manager) Adopt() error {
	err := m.each(64, func(s *sandbox) error {
		if s.record.State != Running {
			if s.paused != nil && !s.paused.Durability.Durable() { // its commit has only just been taken up again
				m.offerSoon(s)
			}
			return nil
		}
		policy, err := s.record.Egress.policy(nil)
		if err != nil {
			return err
		}
		vm, err := m.runtime.Adopt(s.record.VM, machine.Owner{Identity: api.Init{EnvVars: s.record.Env}, Policy: &policy})
		if err != nil {
			m.lose(s, err.Error())
			return nil
		}
		m.serve(s, vm)
		correctClock(s)
		m.schedule(s)
		m.announce(s.record.ID, slog.LevelInfo, "sandbox adopted", "deadline", s.record.deadline())
		return nil
	})
	return errors.Join(err, m.runtime.Disown())
}

// setAside shows a sandbox as lost, but keeps its record and its layers until it is
// killed, so that it comes back if its manifest is put right.
func (m *Manager) setAside(s *sandbox, cause error) {
	s.set(func() {
		s.record.State, s.record.Cause, s.record.Suspended = Lost, cause.Error(), false
		s.record.AutoPause, s.record.Retention = true, 0
	})
	m.enter(s)
	m.announce(s.record.ID, slog.LevelError, "sandbox lost", "cause", s.record.Cause)
}

// each runs fn as an operation on every sandbox, limit at a time, and joins the errors.
func (m *Manager) each(limit int, fn func(*sandbox) error) error {
	var (
		group errgroup.Group
		mu    sync.Mutex
		errs  []error
	)
	group.SetLimit(limit)
	for _, s := range smallestFirst(m.all()) {
		group.Go(func() error {
			s.op.Lock()
			defer s.op.Unlock()
			if err := fn(s); err != nil && !errors.Is(err, ErrNotFound) {
				mu.Lock()
				defer mu.Unlock()
				errs = append(errs, fmt.Errorf("sandbox %s: %w", s.record.ID, err))
			}
			return nil
		})
	}
	return errors.Join(append(errs, group.Wait())...)
}

// ResumeSuspended brings back the sandboxes that were running at shutdown, with
// their deadlines. One whose deadline has passed expires instead, and one that
// cannot be restored stays paused.
func (m *Manager) ResumeSuspended() {
	if err := m.each(2*runtime.NumCPU(), m.resumeSuspended); err != nil {
		slog.Error("some sandboxes stay paused", "error", err)
	}
}

func (m *Manager) resumeSuspended(s *sandbox) (err error) {
	switch expired := time.Now().After(s.record.EndAt); {
	case !s.record.Suspended:
		return nil
	case expired && !s.record.AutoPause:
		m.note(s.record.ID, slog.LevelInfo, "sandbox expired")
		return m.remove(s)
	case !expired:
		err = m.resume(s, Whole, func(r *Record) { r.State, r.Suspended = Running, false })
		if err == nil || errors.Is(err, ErrUnconfirmed) || s.clustered && errors.Is(err, machine.ErrNoMemory) {
			return err // Reconcile comes back to it
		}
	}
	return errors.Join(err, m.update(s, func(r *Record) { r.Suspended = false }))
}

// Quiesce refuses new operations, and lets those under way finish.
func (m *Manager) Quiesce() {
	m.mu.Lock()
	m.closed = true
	m.mu.Unlock()
	m.operations.Wait()
}

// Close is Quiesce, and then suspends every running sandbox. One that cannot
// be captured is lost, and is named in the error.
func (m *Manager) Close() error {
	m.Quiesce()
	defer m.watchers.Wait()
	return m.each(2*runtime.NumCPU(), func(s *sandbox) error {
		if s.machine == nil {
			return nil
		}
		err := m.pause(s, Whole, true)
		if err != nil {
			m.lose(s, "it could not be paused when the server shut down: "+err.Error())
		}
		return err
	})
}
