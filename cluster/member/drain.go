package member

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/cluster"
	"agentenv/internal/sleep"
	"agentenv/sandbox"
)

const (
	// durableWait bounds how long a running sandbox is kept paused for a repository or a node that does not answer.
	durableWait = 5 * time.Minute
	// The rest after a pass that left some behind doubles up to this, since each pass may pause them.
	longestRest = 2 * time.Minute
)

func (m *Member) draining() bool {
	self, _ := m.etcd.View().Node(m.id)
	return self.Draining || m.leaving.Load()
}

// mayAdd keeps a drain from seeming to be over until done is called.
func (m *Member) mayAdd() (done func()) {
	m.starting.Add(1)
	return func() { m.starting.Add(-1) }
}

func (m *Member) drainWhenAsked() {
	for rest := time.Second; m.life.Err() == nil; {
		view := m.etcd.View()
		var again <-chan time.Time
		if self, _ := view.Node(m.id); !self.Draining {
			m.stuck.Store(nil)
			rest = time.Second
		} else if m.moveAll(m.life) != nil {
			again, rest = time.After(rest), min(2*rest, longestRest)
		} else {
			again, rest = time.After(time.Second), time.Second
		}
		select {
		case <-again:
		case <-view.Superseded(): // which may have brought a node with room
			sleep.For(m.life, retryAfter/5)
		case <-m.life.Done():
		}
	}
}

// Leave drains a node that is about to stop, until that is done, stalls or ctx ends.
func (m *Member) Leave(ctx context.Context) error {
	m.leaving.Store(true)
	for {
		before := m.remaining()
		if before == 0 {
			return nil
		}
		if err := m.moveAll(ctx); err != nil && m.remaining() >= before {
			return err
		}
		if !sleep.For(ctx, retryAfter/5) {
			return context.Cause(ctx)
		}
	}
}

func (m *Member) remaining() int {
	starting := int(m.starting.Load()) // first, since it becomes the other
	counts := m.Sandboxes.Count()
	return starting + counts[sandbox.Running] + counts[sandbox.Paused]
}

// moveAll tries each sandbox once, the running ones first, and returns the first failure.
func (m *Member) moveAll(ctx context.Context) error {
	infos := slices.DeleteFunc(m.Sandboxes.List(), func(i sandbox.Info) bool { return i.State == sandbox.Lost })
	slices.SortFunc(infos, func(a, b sandbox.Info) int {
		return slices.Index(sandbox.States, a.State) - slices.Index(sandbox.States, b.State)
	})
	var moves errgroup.Group
	moves.SetLimit(2 * runtime.NumCPU())
	for _, info := range infos {
		moves.Go(func() error {
			if ctx.Err() != nil || !m.draining() {
				return context.Cause(ctx)
			}
			if err := m.move(ctx, info.ID, sandbox.Running, sandbox.Paused); err != nil {
				return fmt.Errorf("sandbox %s: %w", info.ID, err)
			}
			return nil
		})
	}
	err := moves.Wait()
	if err == nil {
		m.stuck.Store(nil)
	} else if was := m.stuck.Swap(new(err.Error())); was == nil {
		slog.Warn("the drain is held up", "error", err)
	}
	return err
}

// move returns nil once a sandbox is not here in one of those states. It pauses none that plainly has nowhere to go.
func (m *Member) move(ctx context.Context, id string, states ...sandbox.State) error {
	if err := m.etcd.Ready(); err != nil {
		return err
	}
	if _, err := m.placer.Place(ctx, cluster.PlaceRequest{Not: []string{m.id}}); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, durableWait)
	defer cancel()
	err := m.Sandboxes.Move(ctx, id, states, func() error {
		owner, err := m.placer.Rehome(ctx, m.id, id)
		if owner == m.id {
			return errors.New("it is not on offer")
		}
		return err
	})
	if errors.Is(err, sandbox.ErrNotFound) {
		return nil
	}
	return err
}
