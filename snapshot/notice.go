package snapshot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"agentenv/repo"
)

// A collector renews its notice, and stops deleting if it has failed to, well
// before others take it for dead. The margin is the most that clocks may differ by.
const (
	renewEvery  = time.Minute
	giveUpAfter = 3 * time.Minute
	deadAfter   = 10 * time.Minute
)

// notice tells other nodes that this one is collecting.
type notice struct {
	store *Store
	stop  func()

	mu        sync.Mutex // held across its writes
	condemned []unit
	renewed   time.Time
	lapsed    bool
}

type storedNotice struct {
	Version   int    `json:"version"`
	Condemned []unit `json:"condemned,omitempty"`
}

func (s *Store) postNotice(ctx context.Context) (*notice, error) {
	n := &notice{store: s, renewed: time.Now()}
	n.stop = repeat(ctx, renewEvery, func(ctx context.Context) {
		n.mu.Lock()
		defer n.mu.Unlock()
		_ = n.renewLocked(ctx) // check finds out
	})
	if err := n.condemn(ctx, nil); err != nil {
		return nil, errors.Join(err, n.withdraw())
	}
	return n, nil
}

func (n *notice) condemn(ctx context.Context, units []unit) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.condemned = units
	return n.renewLocked(ctx)
}

func (n *notice) renewLocked(ctx context.Context) error {
	start := time.Now()
	if err := write(ctx, n.store.repo, repo.Collectors, n.store.node, storedNotice{formatVersion, n.condemned}); err != nil {
		return err
	}
	n.lapsed, n.renewed = n.lapsedLocked(), start
	return nil
}

// lapsedLocked goes by the wall clock too, since the other stands still while a host sleeps.
func (n *notice) lapsedLocked() bool {
	return n.lapsed || max(time.Since(n.renewed), time.Since(n.renewed.Round(0))) > giveUpAfter
}

// check fails if other nodes may at any time have stopped heeding the notice.
func (n *notice) check() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.lapsedLocked() {
		return errors.New("the collection was out of touch with the repository for too long")
	}
	return nil
}

func (n *notice) withdraw() error {
	n.stop()
	return n.store.repo.Delete(n.store.grace, repo.Collectors, n.store.node)
}

func liveCollectors(ctx context.Context, r *repo.Repo) ([]repo.Entry, error) {
	entries, err := r.List(ctx, repo.Collectors, "")
	return slices.DeleteFunc(entries, func(e repo.Entry) bool { return time.Since(e.Modified) > deadAfter }), err
}

// awaitVerdict returns once no collector has any of units condemned.
func (s *Store) awaitVerdict(ctx context.Context, units []unit) error {
	wanted := map[unit]bool{}
	mark(wanted, units)
	deadline := time.Now().Add(lookupTimeout)
	collectors, err := liveCollectors(ctx, s.repo)
	for err == nil && len(collectors) > 0 {
		var posted storedNotice
		name := collectors[0].Name
		err = unlessMissing(read(ctx, s.repo, repo.Collectors, name, &posted))
		switch {
		case !slices.ContainsFunc(posted.Condemned, func(u unit) bool { return wanted[u] }):
			collectors = collectors[1:]
		case time.Now().After(deadline):
			return fmt.Errorf("%w on node %s, and has yet to say whether %s is kept", errCollecting, name, units[0])
		default:
			time.Sleep(50 * time.Millisecond)
		}
	}
	return err
}

// repeat calls fn after each interval, until ctx ends or stop returns.
func repeat(ctx context.Context, interval time.Duration, fn func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		for sleep(ctx, interval) {
			fn(ctx)
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}

// sleep reports whether ctx outlasted the wait.
func sleep(ctx context.Context, wait time.Duration) bool {
	select {
	case <-time.After(wait):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}
