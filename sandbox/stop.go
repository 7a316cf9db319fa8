package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"agentenv/sandbox/machine"
	"agentenv/snapshot"
)

// How long a capture waits for room in staging, or for a guest to write out its files:
// within the SDKs' patience, or
// far longer at shutdown, when giving up loses the sandbox.
const (
	roomTimeout         = 45 * time.Second
	shutdownRoomTimeout = 10 * time.Minute
)

func capture(vm *machine.Machine, part Part, after machine.After, shuttingDown bool) (*snapshot.Snapshot, error) {
	timeout := roomTimeout
	if shuttingDown {
		timeout = shutdownRoomTimeout
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	if part == DiskOnly {
		return vm.CaptureDisk(ctx, after)
	}
	return vm.Capture(ctx, after)
}

// Pause captures a running sandbox and stops its VM.
func (m *Manager) Pause(id string, part Part) error {
	return m.whileRunning(id, func(s *sandbox) error {
		if err := m.withRoom(s, load{paused: 1}, func() error { return m.pause(s, part, false) }); err != nil {
			return err
		}
		s.pauseAsked = true
		return nil
	})
}

func (m *Manager) pause(s *sandbox, part Part, suspend bool) error {
	vm := s.machine
	s.set(func() { s.machine = nil }) // requests now wait for the outcome
	snap, err := capture(vm, part, machine.StayFrozen, suspend)
	if err == nil {
		s.follow(snap) // before it is shown as paused, so that it is never shown as durable too soon
		err = m.update(s, func(r *Record) {
			r.State, r.Pointer, r.Suspended, r.DiskOnly = Paused, snap.Succeed(s.paused), suspend, snap.DiskOnly()
			if !suspend {
				r.EndAt = time.Now().UTC()
			}
		})
		if err != nil {
			snap.Release()
			err = errors.Join(err, vm.Thaw())
		}
	}
	if err != nil {
		s.set(func() { s.machine = vm })
		correctClock(s)
		m.note(s.record.ID, slog.LevelWarn, "pause failed", "error", err.Error())
		return err
	}
	vm.Stop()
	s.paused.Release()
	s.set(func() { s.paused = snap })
	s.pauseAsked = false
	go m.followCompaction(s, snap)
	m.offerSoon(s)
	m.announce(s.record.ID, slog.LevelInfo, "sandbox paused", "snapshot", snap.ID)
	return nil
}

// followCompaction lets go of the layers that a pause no longer needs once it is durable, and prepares for its resume.
func (m *Manager) followCompaction(s *sandbox, snap *snapshot.Snapshot) {
	err := snap.Durability.Wait(context.Background()) // every commit ends, at the latest with the server
	s.op.Lock()
	defer s.op.Unlock()
	if s.paused == snap && !s.removed {
		defer snap.Release()
		s.set(func() { s.paused = snap.Compacted() })
		if err == nil && s.pauseAsked && s.record.State == Paused {
			m.runtime.Expect(s.paused)
		}
	}
}

// Snapshot captures a running sandbox, which carries on. The caller releases the snapshot.
func (m *Manager) Snapshot(id string, part Part) (snap *snapshot.Snapshot, source Record, err error) {
	err = m.whileRunning(id, func(s *sandbox) error {
		defer correctClock(s)
		if snap, err = capture(s.machine, part, machine.CarryOn, false); err != nil {
			return err
		}
		s.follow(snap)
		source = s.record
		m.note(id, slog.LevelInfo, "snapshot taken", "snapshot", snap.ID)
		return nil
	})
	return snap, source, err
}

// correctClock makes up for the time that a guest was frozen.
func correctClock(s *sandbox) {
	if err := s.machine.CorrectClock(); err != nil {
		slog.Warn("could not correct a guest's clock", "sandbox", s.record.ID, "error", err)
	}
}

// Kill removes a sandbox, with all that only it uses.
func (m *Manager) Kill(id string) error { return m.exclusively(id, m.remove) }

func (m *Manager) remove(s *sandbox) error {
	if err := m.withdraw(s); err != nil {
		return err
	}
	if err := m.records.delete(s.record.ID); err != nil {
		return err
	}
	m.announce(s.record.ID, slog.LevelInfo, "sandbox killed")
	if m.drop(s); m.cluster != nil {
		m.cluster.Killed(s.record.ID)
	}
	return nil
}

// drop ends a sandbox whose record has been deleted.
func (m *Manager) drop(s *sandbox) {
	vm := s.machine
	s.set(func() { s.removed, s.machine = true, nil })
	m.journal.own(s.record.ID, s.record.Team) // before its id stops saying whose its log is
	m.journal.end(s.record.ID)
	m.enter(s)
	m.schedule(s)
	if vm != nil {
		vm.Stop()
	}
	s.paused.Release()
	if s.release != nil {
		s.release()
	}
}

// lose marks a sandbox whose state is gone.
func (m *Manager) lose(s *sandbox, cause string) {
	vm := s.machine
	s.set(func() {
		s.machine = nil
		s.record.State, s.record.Cause, s.record.EndAt, s.record.Suspended = Lost, cause, time.Now().UTC(), false
	})
	m.enter(s)
	if vm != nil {
		vm.Stop()
	}
	m.schedule(s)
	m.announce(s.record.ID, slog.LevelError, "sandbox lost", "cause", cause)
	if err := m.records.put(s.record); err != nil {
		slog.Error("could not record why a sandbox was lost", "sandbox", s.record.ID, "error", err)
	}
}
