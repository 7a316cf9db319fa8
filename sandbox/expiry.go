package sandbox

import (
	"errors"
	"log/slog"
	"time"

	"agentenv/sandbox/machine"
	"agentenv/storage"
)

const (
	// expiryRetry is how long a sandbox runs on after its expiry has failed.
	expiryRetry = 10 * time.Second
	// lostRetention is how long a lost sandbox is remembered, unless it has a pause
	// that its expiry would have kept.
	lostRetention = 24 * time.Hour
)

// SetTimeout moves a running sandbox's deadline, either way, to timeout from now.
func (m *Manager) SetTimeout(id string, timeout time.Duration) error {
	return m.whileRunning(id, func(s *sandbox) error {
		return m.setDeadline(s, time.Now().UTC().Add(timeout))
	})
}

// Extend sees that a running sandbox has at least timeout left.
func (m *Manager) Extend(id string, timeout time.Duration) error {
	return m.whileRunning(id, func(s *sandbox) error { return m.extend(s, timeout) })
}

func (m *Manager) extend(s *sandbox, timeout time.Duration) error {
	deadline := time.Now().UTC().Add(timeout)
	if !deadline.After(s.record.EndAt) {
		return nil
	}
	return m.setDeadline(s, deadline)
}

func (m *Manager) setDeadline(s *sandbox, deadline time.Time) error {
	if err := m.update(s, func(r *Record) { r.EndAt = deadline }); err != nil {
		return err
	}
	m.note(s.record.ID, slog.LevelInfo, "timeout set", "deadline", s.record.deadline())
	return nil
}

// SetRetention changes how long a sandbox may stay paused. If it is paused, that counts from now.
func (m *Manager) SetRetention(id string, retention time.Duration) error {
	return m.exclusively(id, func(s *sandbox) error {
		if err := s.check(); err != nil {
			return err
		}
		if err := m.update(s, func(r *Record) { r.Retention, r.RetainedAt = retention, time.Now().UTC() }); err != nil {
			return err
		}
		m.note(id, slog.LevelInfo, "retention set", "retention", retention.String())
		return nil
	})
}

// DeletedAt is when a sandbox that is not running will be deleted, if it will.
func (r Record) DeletedAt() (time.Time, bool) {
	switch {
	case r.State == Running || r.Suspended:
	case r.State == Lost && (r.Snapshot == "" || !r.AutoPause):
		return r.EndAt.Add(lostRetention), true
	case r.Retention > 0 && r.RetainedAt.After(r.EndAt):
		return r.RetainedAt.Add(r.Retention), true
	case r.Retention > 0:
		return r.EndAt.Add(r.Retention), true
	}
	return time.Time{}, false
}

// due is when a sandbox expires, if it does.
func (s *sandbox) due() (time.Time, bool) {
	switch {
	case s.removed:
		return time.Time{}, false
	case s.record.State == Running:
		return s.record.EndAt, true
	}
	return s.record.DeletedAt()
}

// schedule sets a sandbox's timer to suit its record.
func (m *Manager) schedule(s *sandbox) {
	if s.timer != nil {
		s.timer.Stop()
	}
	if at, ok := s.due(); ok {
		m.expireIn(s, time.Until(at))
	}
}

func (m *Manager) expireIn(s *sandbox, wait time.Duration) {
	id := s.record.ID
	s.timer = time.AfterFunc(wait, func() {
		if err := m.exclusively(id, m.expire); err != nil && !errors.Is(err, ErrNotFound) && !errors.Is(err, ErrClosed) {
			slog.Error("a sandbox's expiry failed and will be tried again", "sandbox", id, "error", err)
		}
	})
}

func (m *Manager) expire(s *sandbox) (err error) {
	switch at, ok := s.due(); {
	case !ok || time.Now().Before(at): // an operation came first, or the clock was set back
		m.schedule(s)
	case s.record.State == Running && s.record.AutoPause:
		m.note(s.record.ID, slog.LevelInfo, "sandbox expired")
		if err = m.pause(s, Part(s.record.AutoPauseDiskOnly), false); errors.Is(err, machine.ErrNotFrozen) {
			err = m.pause(s, Whole, false) // which needs nothing of the guest
		}
		if errors.Is(err, storage.ErrDiskFailed) { // no retry could succeed
			m.lose(s, "it expired, and "+err.Error())
			return nil
		}
	default:
		m.note(s.record.ID, slog.LevelInfo, "sandbox expired")
		err = m.remove(s)
	}
	if err != nil {
		m.expireIn(s, expiryRetry)
	}
	return err
}
