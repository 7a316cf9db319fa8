package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"agentenv/sandbox/admission"
	"agentenv/sandbox/machine"
)

// InService gives the record of each sandbox that is being served, by its machine. It waits for no operation.
func (m *Manager) InService() map[*machine.Machine]Record {
	records := map[*machine.Machine]Record{}
	for _, s := range m.running() {
		if vm, record := s.inService(); vm != nil {
			records[vm] = record
		}
	}
	return records
}

// PauseIdle pauses, for its memory, a sandbox that the next request will resume,
// unless it has been used after since. It returns once that memory is free.
func (m *Manager) PauseIdle(ctx context.Context, id string, since time.Time) error {
	if err := m.pauseIdle(id, since); err != nil {
		return err
	}
	if s, err := m.find(id); err == nil {
		_ = s.awaitCaptures(ctx) // it is paused, whatever becomes of it
	}
	return nil
}

func (m *Manager) pauseIdle(id string, since time.Time) error {
	if err := m.begin(); err != nil {
		return err
	}
	defer m.operations.Done()
	s, err := m.find(id)
	if err != nil || !s.op.TryLock() {
		return admission.ErrNotIdle
	}
	defer s.op.Unlock()
	if s.machine == nil || !s.record.AutoResume {
		return admission.ErrNotIdle
	}
	if !s.machine.CaptureFits() { // requests would wait for as long as it did
		return fmt.Errorf("%w for its capture", machine.ErrNoMemory)
	}
	restore, ok := s.machine.Withdraw(since)
	if !ok {
		return admission.ErrNotIdle
	}
	defer restore()
	deadline := s.record.EndAt
	m.announce(id, slog.LevelWarn, "pausing an idle sandbox, since the node is short of memory")
	if err := m.pause(s, Whole, false); err != nil {
		return err
	}
	// It must not be deleted, or expire, any sooner for a pause that nobody asked for.
	return m.update(s, func(r *Record) { r.RetainedAt, r.Owed = deadline, deadline })
}

// smallestFirst orders sandboxes for pausing them all: on a full node, the memory
// of the small ones is what the captures of the large ones fit in.
func smallestFirst(all []*sandbox) []*sandbox {
	sizes := make(map[*sandbox]int64, len(all))
	for _, s := range all {
		if vm, _ := s.inService(); vm != nil {
			p, _ := vm.Footprint() // one that has died needs nothing
			sizes[s] = p.Written
		}
	}
	slices.SortFunc(all, func(a, b *sandbox) int { return cmp.Compare(sizes[a], sizes[b]) })
	return all
}

// LostToMemory reports whether err is that of a sandbox that the node killed for its memory.
func LostToMemory(err error) bool {
	return errors.Is(err, ErrLost) && strings.HasPrefix(err.Error(), ErrLost.Error()+": "+admission.ErrKilled.Error())
}
