package snapshot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"agentenv/internal/ident"
	"agentenv/internal/sleep"
	"agentenv/repo"
)

// A collector renews its notice, and stops deleting if it has failed to, well
// before others take it for dead. The margin is the most that clocks may differ by.
const (
	renewEvery  = time.Minute
	giveUpAfter = 3 * time.Minute
	deadAfter   = 10 * time.Minute
)

// notice tells other nodes that this one is collecting. It is an object NODE.ID, and
// beside it a list NODE.ID.N of what is condemned. No name is used for two contents,
// since a write that was given up may still arrive.
type notice struct {
	store *Store
	name  string
	stop  func()

	mu        sync.Mutex // held across its writes
	lists     int
	condemned []unit // nil while no list is posted
	renewed   time.Time
	lapsed    bool
}

type storedNotice struct {
	Version   int    `json:"version"`
	Condemned []unit `json:"condemned,omitempty"`
}

func (s *Store) postNotice(ctx context.Context) (*notice, error) {
	n := &notice{store: s, name: s.node + "." + ident.New(), renewed: time.Now()}
	n.stop = repeat(ctx, renewEvery, func(ctx context.Context) { _ = n.renew(ctx) }) // check finds out
	if err := n.renew(ctx); err != nil {
		return nil, errors.Join(err, n.withdraw())
	}
	return n, nil
}

func (n *notice) listLocked() string { return fmt.Sprint(n.name, ".", n.lists) }

func isList(e repo.Entry) bool { return strings.Count(e.Name, ".") > 1 }

// condemn posts a list, which stays until acquit, or else until it lapses.
func (n *notice) condemn(ctx context.Context, units []unit) error {
	n.mu.Lock()
	n.lists, n.condemned = n.lists+1, units
	n.mu.Unlock()
	return n.renew(ctx)
}

// acquit takes the list down. No deletion of what is on it may be under way.
func (n *notice) acquit() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.condemned = nil
	return n.store.repo.Delete(n.store.grace, repo.Collectors, n.listLocked())
}

func (n *notice) renew(ctx context.Context) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	start := time.Now()
	err := write(ctx, n.store.repo, repo.Collectors, n.name, storedNotice{Version: formatVersion})
	if err == nil && n.condemned != nil {
		err = write(ctx, n.store.repo, repo.Collectors, n.listLocked(), storedNotice{formatVersion, n.condemned})
	}
	if err == nil {
		n.lapsed, n.renewed = n.lapsedLocked(), start
	}
	return err
}

func (n *notice) lapsedLocked() bool { return n.lapsed || since(n.renewed) > giveUpAfter }

// since goes by the wall clock too, as the other stands still while a host sleeps.
func since(t time.Time) time.Duration { return max(time.Since(t), time.Since(t.Round(0))) }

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
	return n.store.repo.Delete(n.store.grace, repo.Collectors, n.name)
}

// withdrawEarlier takes down the notices that this node left when it last ran.
func (s *Store) withdrawEarlier() error {
	entries, err := s.repo.List(s.ctx, repo.Collectors, s.node+".")
	if err != nil {
		return err
	}
	return forEach(s.ctx, slices.DeleteFunc(entries, isList), func(e repo.Entry) error { return s.repo.Delete(s.ctx, repo.Collectors, e.Name) })
}

// posted names the notices, or else the lists, that have not lapsed.
func posted(ctx context.Context, r *repo.Repo, lists bool) (names []string, err error) {
	entries, err := r.List(ctx, repo.Collectors, "")
	for _, e := range entries {
		if isList(e) == lists && time.Since(e.Modified) <= deadAfter {
			names = append(names, e.Name)
		}
	}
	return names, err
}

func liveCollectors(ctx context.Context, r *repo.Repo) ([]string, error) {
	return posted(ctx, r, false)
}

// awaitVerdict returns once no collector has any of units condemned.
func (s *Store) awaitVerdict(ctx context.Context, units []unit) error {
	wanted := map[unit]bool{}
	mark(wanted, units)
	deadline := time.Now().Add(lookupTimeout)
	lists, err := posted(ctx, s.repo, true)
	for err == nil && len(lists) > 0 {
		var list storedNotice
		err = unlessMissing(read(ctx, s.repo, repo.Collectors, lists[0], &list))
		switch {
		case !slices.ContainsFunc(list.Condemned, func(u unit) bool { return wanted[u] }):
			lists = lists[1:]
		case time.Now().After(deadline):
			return fmt.Errorf("%w, and its list %s has yet to say whether %s is kept", errCollecting, lists[0], units[0])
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
		for sleep.For(ctx, interval) {
			fn(ctx)
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}
