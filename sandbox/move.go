package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"
)

// Take makes this node's a sandbox that another has on offer, if swap succeeds. One that was
// suspended runs again. After ErrUnconfirmed, Reconcile finds out whose it is.
func (m *Manager) Take(record Record, swap func() error) error {
	if err := m.begin(); err != nil {
		return err
	}
	defer m.operations.Done()
	defer m.doors.enter(record.ID)()
	if err := m.exclusively(record.ID, m.confirm); !errors.Is(err, ErrNotFound) { // it is here already
		return err
	}
	pause, err := m.snapshots.Acquire(record.Snapshot)
	if err != nil {
		return err
	}
	// On record first, so that no crash leaves this node the owner of what it has not pinned.
	record.Arriving, record.Fallback = true, ""
	if err = m.runtime.Abilities().Check(pause.Needs()); err == nil {
		err = m.records.put(record)
	}
	if err != nil {
		pause.Release()
		return err
	}
	s := &sandbox{record: record, paused: pause, clustered: true, standing: doubtful}
	s.op.Lock()
	defer s.op.Unlock()
	m.enter(s) // requests that follow the swap wait here
	m.schedule(s)
	swapErr := swap()
	if err := m.confirm(s); err != nil {
		return fmt.Errorf("the sandbox was not taken: %w", errors.Join(swapErr, err))
	}
	if err := m.resumeSuspended(s); err != nil && !errors.Is(err, ErrNotFound) {
		m.announce(record.ID, slog.LevelError, "a sandbox that was moved could not be resumed", "error", err.Error())
	}
	return nil
}

// Move has rehome find a sandbox another node, if it is in one of those states. One that is running is suspended
// for it, and requests wait meanwhile. If it fails, the sandbox carries on here. ctx bounds the wait for durability.
func (m *Manager) Move(ctx context.Context, id string, states []State, rehome func() error) error {
	return m.exclusively(id, func(s *sandbox) error {
		if !slices.Contains(states, s.record.State) {
			return nil
		}
		err := s.check()
		if err == nil && s.record.State == Running {
			err = m.pause(s, Whole, true)
		}
		if err != nil {
			return err
		}
		err = m.handOver(ctx, s, rehome)
		if !s.removed {
			err = errors.Join(err, m.resumeSuspended(s))
		}
		if s.removed {
			return nil
		}
		return err
	})
}

func (m *Manager) handOver(ctx context.Context, s *sandbox, rehome func() error) error {
	if err := s.paused.Durability.Wait(ctx); err != nil {
		return fmt.Errorf("its pause did not become durable: %w", err)
	}
	if err := m.offer(s); err != nil {
		return err
	}
	return errors.Join(rehome(), m.confirm(s))
}

// Abandon loses every sandbox but those on offer, as the cluster has been telling their users.
func (m *Manager) Abandon(cause string, onOffer func(id string) bool) error {
	return m.each(64, func(s *sandbox) error {
		if !s.removed && s.record.State != Lost && !s.record.Arriving && (s.record.State == Running || !onOffer(s.record.ID)) {
			m.lose(s, cause)
		}
		return nil
	})
}

// MovedTo is the node that a sandbox has lately left for, if it is not here.
func (m *Manager) MovedTo(id string) (node string, ok bool) {
	if _, err := m.find(id); err == nil {
		return "", false
	}
	return m.departures.find(id)
}

// departures remembers each for between one departureLife and two. The zero value is ready.
type departures struct {
	mu         sync.Mutex
	young, old map[string]string
	turned     time.Time
}

const departureLife = time.Hour

// note with no node forgets.
func (d *departures) note(id, node string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if time.Since(d.turned) > departureLife {
		d.old, d.young, d.turned = d.young, map[string]string{}, time.Now()
		maps.DeleteFunc(d.old, func(_, node string) bool { return node == "" })
	}
	d.young[id] = node
}

func (d *departures) find(id string) (node string, ok bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if node, ok = d.young[id]; !ok {
		node = d.old[id]
	}
	return node, node != ""
}

// doors is a lock for each id, whether or not a sandbox has it. It comes before sandbox.op.
type doors struct{ busy sync.Map }

func (d *doors) enter(id string) (leave func()) {
	left := make(chan struct{})
	for {
		other, taken := d.busy.LoadOrStore(id, left)
		if !taken {
			return func() {
				d.busy.Delete(id)
				close(left)
			}
		}
		<-other.(chan struct{})
	}
}
