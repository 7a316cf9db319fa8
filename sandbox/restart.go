package sandbox

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/sandbox/machine"
	"agentenv/snapshot"
)

// Open loads the sandboxes on record and holds their snapshots. It starts no
// VM: ResumeSuspended does.
func Open(records *Records, snapshots *snapshot.Store, rt *machine.Runtime) (*Manager, error) {
	stored, err := records.all()
	if err != nil {
		return nil, err
	}
	m := &Manager{runtime: rt, records: records, sandboxes: map[string]*sandbox{}}
	for _, record := range stored {
		// Even a power cut leaves the base template.
		if record.Snapshot != "" && snapshots.Empty() {
			return nil, fmt.Errorf("the repository is empty, though sandbox %s is paused in it: mount it, or delete %s to start afresh", record.ID, records.db.Path())
		}
		m.sandboxes[record.ID] = &sandbox{record: record}
		m.noteReloaded(record)
	}
	for _, s := range m.all() {
		m.reclaim(s, snapshots)
	}
	return m, nil
}

func (m *Manager) reclaim(s *sandbox, snapshots *snapshot.Store) {
	s.op.Lock()
	defer s.op.Unlock()
	var err error
	if s.record.Snapshot != "" {
		if s.paused, err = snapshots.Reclaim(s.record.Pointer); err == nil {
			s.follow(s.paused)
		}
	}
	switch {
	case s.record.State == Running:
		m.lose(s, "the server or its host went down while it was running")
	case s.record.State == Paused && err != nil:
		m.lose(s, err.Error())
	default:
		m.schedule(s)
	}
}

// each runs fn as an operation on every sandbox, a few at a time, and joins the errors.
func (m *Manager) each(fn func(*sandbox) error) error {
	var (
		group errgroup.Group
		mu    sync.Mutex
		errs  []error
	)
	group.SetLimit(2 * runtime.NumCPU())
	for _, s := range m.all() {
		group.Go(func() error {
			s.op.Lock()
			defer s.op.Unlock()
			if err := fn(s); err != nil {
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
	err := m.each(func(s *sandbox) (err error) {
		switch expired := time.Now().After(s.record.EndAt); {
		case !s.record.Suspended:
			return nil
		case expired && !s.record.AutoPause:
			m.note(s.record.ID, slog.LevelInfo, "sandbox expired")
			return m.remove(s)
		case !expired:
			if err = m.resume(s, Whole, func(r *Record) { r.State, r.Suspended = Running, false }); err == nil {
				return nil
			}
		}
		return errors.Join(err, m.update(s, func(r *Record) { r.Suspended = false }))
	})
	if err != nil {
		slog.Error("some sandboxes stay paused", "error", err)
	}
}

// Close refuses new operations, lets those under way finish, and suspends every
// running sandbox. One that cannot be captured is lost, and is named in the error.
func (m *Manager) Close() error {
	m.mu.Lock()
	m.closed = true
	m.mu.Unlock()
	m.operations.Wait()
	defer m.watchers.Wait()
	return m.each(func(s *sandbox) error {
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
