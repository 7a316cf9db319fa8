package sandbox

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/team"
)

// Manager is every sandbox on this node, of every team. It is safe for concurrent use.
type Manager struct {
	runtime *machine.Runtime
	records *Records
	rates   Rates
	teams   *team.Registry
	journal journal

	snapshots  *snapshot.Store
	cluster    Cluster // nil on a node that stands alone
	doors      doors
	departures departures

	operations sync.WaitGroup
	watchers   sync.WaitGroup
	offering   sync.WaitGroup

	mu        sync.Mutex
	closed    bool
	sandboxes map[string]*sandbox
	ledgers   map[string]*ledger // by team
}

// begin admits an operation, which must call operations.Done.
func (m *Manager) begin() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return ErrClosed
	}
	m.operations.Add(1)
	return nil
}

func (m *Manager) find(id string) (*sandbox, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.sandboxes[id]; s != nil {
		return s, nil
	}
	return nil, ErrNotFound
}

func (m *Manager) all() []*sandbox {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.sandboxes))
}

// exclusively runs fn as the only operation on a sandbox, in whatever state.
func (m *Manager) exclusively(id string, fn func(*sandbox) error) error {
	if err := m.begin(); err != nil {
		return err
	}
	defer m.operations.Done()
	s, err := m.find(id)
	if err != nil {
		return err
	}
	s.op.Lock()
	defer s.op.Unlock()
	if s.removed {
		return ErrNotFound
	}
	return fn(s)
}

// whileRunning is exclusively for the operations that need a running sandbox.
func (m *Manager) whileRunning(id string, fn func(*sandbox) error) error {
	return m.exclusively(id, func(s *sandbox) error {
		if err := s.check(); err != nil {
			return err
		}
		if s.record.State == Paused {
			return ErrPaused
		}
		return fn(s)
	})
}

// update stores a changed record, and only then lets it be seen.
func (m *Manager) update(s *sandbox, change func(*Record)) error {
	if err := m.withdraw(s); err != nil {
		return err
	}
	record := s.record
	change(&record)
	if record.Resolved = nil; record.State != Running {
		record.Resolved = s.resolved()
	}
	if err := m.records.put(record); err != nil {
		return err
	}
	s.set(func() { s.record = record })
	m.enter(s)
	m.schedule(s)
	return nil
}

// Get describes a sandbox.
func (m *Manager) Get(id string) (Info, error) {
	s, err := m.find(id)
	if err != nil {
		return Info{}, err
	}
	return s.info()
}

// List describes every sandbox, lost ones too, in no order.
func (m *Manager) List() []Info {
	var infos []Info
	for _, s := range m.all() {
		if info, err := s.info(); !errors.Is(err, ErrNotFound) {
			infos = append(infos, info)
		}
	}
	return infos
}

// Pauses gives, by sandbox, the id of the snapshot that its latest pause made.
func (m *Manager) Pauses() map[string]string {
	pauses := map[string]string{}
	for _, s := range m.all() {
		s.mu.Lock()
		if s.paused != nil {
			pauses[s.record.ID] = s.paused.ID
		}
		s.mu.Unlock()
	}
	return pauses
}

// WaitDurable returns once every capture of a sandbox so far is durable.
func (m *Manager) WaitDurable(ctx context.Context, id string) error {
	s, err := m.find(id)
	if err != nil {
		return err
	}
	if err := s.awaitCaptures(ctx); err != nil {
		return err
	}
	return s.awaitOffer(ctx)
}

func (s *sandbox) awaitCaptures(ctx context.Context) error {
	s.mu.Lock()
	captures := slices.Clone(s.captures)
	s.mu.Unlock()
	for _, capture := range captures {
		if err := capture.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Serving returns the machine that serves a sandbox's traffic. If the sandbox
// is being paused or resumed, it waits to see how that ends.
func (m *Manager) Serving(id string) (vm *machine.Machine, err error) {
	if vm = m.ServingNow(id); vm != nil {
		return vm, nil
	}
	err = m.whileRunning(id, func(s *sandbox) error {
		vm = s.machine
		return nil
	})
	return vm, err
}

// ServingNow is Serving, but gives nil in place of a wait or an error.
func (m *Manager) ServingNow(id string) *machine.Machine {
	s, err := m.find(id)
	if err != nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.machine
}
