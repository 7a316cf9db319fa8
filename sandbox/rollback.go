package sandbox

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"agentenv/envd/api"
	"agentenv/internal/ident"
	"agentenv/sandbox/lineage"
	"agentenv/snapshot"
)

// Rollback gives a sandbox, in any state, that of a snapshot of its own shape, and
// leaves it running. With no timeout, one that was running keeps its deadline.
// It gives up if ctx ends before the new machine runs.
func (m *Manager) Rollback(ctx context.Context, id string, to *snapshot.Snapshot, ancestors lineage.Path, timeout *time.Duration) (info Info, err error) {
	err = m.exclusively(id, func(s *sandbox) error {
		if s.release != nil && s.record.State == Lost { // set aside, so its record must stay as it is
			return s.check()
		}
		if err := m.withRoom(s, runningLoad(s.record.Shape), func() error { return m.rollBack(ctx, s, to, ancestors, timeout) }); err != nil {
			m.note(id, slog.LevelWarn, "rollback failed", "error", err.Error())
			return err
		}
		info, _ = s.info() // it is running
		return nil
	})
	return info, err
}

// rollBack touches the old machine only once the new one runs and is on record.
func (m *Manager) rollBack(ctx context.Context, s *sandbox, to *snapshot.Snapshot, ancestors lineage.Path, timeout *time.Duration) error {
	if err := m.withdraw(s); err != nil {
		return err
	}
	old, wasLost := s.machine, s.record.State == Lost
	// Any other pause is of the abandoned timeline, and no crash may bring it back.
	toOwnPause := s.paused != nil && s.paused.ID == to.ID
	if toOwnPause {
		ancestors = s.record.Lineage
	}
	s.set(func() { s.machine = nil }) // requests now wait for the outcome
	vm, err := m.restore(ctx, to, &s.record, s.record.Env, s.resolved(), true)
	if err == nil {
		if err = m.update(s, func(r *Record) {
			r.VM, r.DiskMB, r.Envd, r.Cause = vm.ID(), to.DiskMB, cmp.Or(to.Envd, api.Version), ""
			r.Lineage = ancestors.Then(lineage.Step{Node: ident.New(), Kind: lineage.Rollback, ID: r.ID, CreatedAt: time.Now().UTC()})
			if !toOwnPause {
				r.Pointer, r.DiskOnly = snapshot.Pointer{}, false
			}
			r.runOn(timeout)
		}); err != nil {
			vm.Stop()
		}
	}
	if err != nil {
		s.set(func() { s.machine = old })
		return err
	}

	if wasLost { // perhaps with a capture, which will never be durable
		s.set(func() { s.captures = nil })
	}
	s.follow(to)
	if old != nil {
		old.Stop()
	}
	m.serve(s, vm)
	if abandoned := s.paused; !toOwnPause {
		s.set(func() { s.paused = nil })
		abandoned.Release()
	}
	m.announce(s.record.ID, slog.LevelInfo, "sandbox rolled back", "snapshot", to.ID, "deadline", s.record.deadline())
	return nil
}

// runOn is run for a sandbox that may be running already. timeout may be nil.
func (r *Record) runOn(timeout *time.Duration) {
	switch {
	case r.State != Running && timeout == nil:
		r.run(max(r.Timeout, wakeTimeout))
	case r.State != Running:
		r.run(*timeout)
	case timeout != nil:
		r.EndAt = time.Now().UTC().Add(*timeout)
	}
}
