package sandbox

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"agentenv/envd/api"
	"agentenv/sandbox/machine"
)

// askTimeout is how long a guest has to give its events or its usage.
const askTimeout = 3 * time.Second

// Levels are those of a log's entries, least first.
var Levels = []string{"debug", "info", "warn", "error"}

// Entry is a line of a sandbox's log.
type Entry struct {
	api.Event
	// Guest marks what the guest said, which its root user can forge.
	Guest bool
}

// Logs returns a sandbox's log, oldest first, also for a while after a kill.
// The guest is asked for its part here and nowhere else, so one that is not
// running adds only what it said when it was last asked.
func (m *Manager) Logs(ctx context.Context, id string) ([]Entry, error) {
	s, err := m.find(id)
	if err == nil {
		m.hear(ctx, s)
	}
	host, guest := m.journal.host.read(id), m.journal.guest.read(id)
	if len(host) == 0 && err != nil {
		return nil, err
	}
	entries := make([]Entry, 0, len(host)+len(guest))
	for _, event := range host {
		entries = append(entries, Entry{Event: event})
	}
	for _, event := range guest {
		entries = append(entries, Entry{Event: event, Guest: true})
	}
	slices.SortStableFunc(entries, func(a, b Entry) int { return a.Time.Compare(b.Time) })
	return entries, nil
}

// inService returns the machine, or nil, without waiting for an operation.
func (s *sandbox) inService() (*machine.Machine, Record) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.machine, s.record
}

// hear adds a running guest's events to its log. Callers that overlap share one answer.
func (m *Manager) hear(ctx context.Context, s *sandbox) {
	vm, record := s.inService()
	if vm == nil {
		return
	}
	_, _, _ = s.hearing.Do("", func() (any, error) {
		ctx, cancel := context.WithTimeout(ctx, askTimeout)
		defer cancel()
		events, err := vm.Events(ctx)
		if err != nil {
			slog.Debug("a guest gave no events", "sandbox", record.ID, "error", err)
			return nil, err
		}
		events = tidy(events)
		// Under mu, so that no log is begun for a sandbox whose own has ended and gone.
		s.set(func() {
			if !s.removed {
				m.journal.addGuest(record.ID, events)
			}
		})
		return nil, nil
	})
}

// tidy makes a guest's events fit to serve: in order, with a level that the
// SDKs know and a time that they can parse.
func tidy(events []api.Event) []api.Event {
	events = slices.DeleteFunc(events, func(e api.Event) bool { return e.Time.Unix() < 0 || e.Time.UTC().Year() > 9999 })
	for i := range events {
		e := &events[i]
		if e.Time = e.Time.UTC(); !slices.Contains(Levels, e.Level) {
			e.Level = "info"
		}
	}
	slices.SortStableFunc(events, func(a, b api.Event) int { return a.Time.Compare(b.Time) })
	return events
}
