package sandbox

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"agentenv/internal/ident"
	"agentenv/internal/testenv"
	"agentenv/repo"
	"agentenv/team"
	"agentenv/vmm"
)

var small = vmm.Shape{CPUs: 2, MemoryMB: 100}

func TestPagesAgreeWithSorting(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	m := &Manager{sandboxes: map[string]*sandbox{}}
	var all []*sandbox
	for range 2000 {
		if len(all) == 0 || random.IntN(3) == 0 {
			all = append(all, &sandbox{record: Record{ID: ident.New(), Options: Options{Team: []string{"red", "blue"}[random.IntN(2)]}}})
		}
		at := len(all) - 1
		if all[at].entered != nil {
			at = random.IntN(len(all))
		}
		s := all[at]
		s.record.State, s.record.StartedAt, s.record.Private = States[random.IntN(3)], time.Unix(random.Int64N(50), 0), random.IntN(2) == 0
		if s.removed = s.entered != nil && random.IntN(6) == 0; s.removed {
			all = slices.Delete(all, at, at+1)
		}
		m.enter(s)
	}
	private := func(r *Record) bool { return r.Private }
	for _, q := range []Query{
		{States: States, Limit: 7}, {States: States[:2], Limit: 1, OldestFirst: true}, {States: States[1:], Limit: 20, Match: private}, {States: States[:1]},
	} {
		var want, got []Position
		for _, s := range all {
			if r := &s.record; r.Team == "red" && slices.Contains(q.States, r.State) && (q.Match == nil || q.Match(r)) {
				want = append(want, r.Position())
			}
		}
		if slices.SortFunc(want, Position.compare); !q.OldestFirst {
			slices.Reverse(want)
		}
		for page := m.Of("red").List(q); len(page) > 0 && len(got) <= len(want); page = m.Of("red").List(q) {
			for _, info := range page {
				got = append(got, info.Position())
			}
			q.After = new(got[len(got)-1])
		}
		if !slices.Equal(got, want) || len(want) < 20 {
			t.Errorf("%+v lists %v, want %v", q, got, want)
		}
	}
}

func TestAPageLooksAtNoOtherSandbox(t *testing.T) {
	m := &Manager{sandboxes: map[string]*sandbox{}}
	for i := range int64(1000) {
		m.enter(&sandbox{record: Record{ID: ident.New(), State: Paused, StartedAt: time.Unix(0, i)}})
	}
	looks := 0
	page := m.Of(team.Operator).List(Query{States: States, Limit: 10, After: &Position{StartedAt: 500}, Match: func(*Record) bool {
		looks++
		return true
	}})
	if len(page) != 10 || page[0].StartedAt.UnixNano() != 499 || looks != 10 {
		t.Errorf("a page of %d took %d looks", len(page), looks)
	}
}

// limited returns a manager whose team red has a limit on one resource.
func limited(t *testing.T, resource team.Resource, limit int) *Manager {
	r, err := repo.Open(t.Context(), repo.Config{Dir: t.TempDir()})
	testenv.Must(t, err)
	teams, err := team.Open(t.Context(), r)
	testenv.Must(t, err)
	t.Cleanup(teams.Close)
	_, _, err = teams.CreateKey(t.Context(), "red", "")
	testenv.Must(t, errors.Join(err, teams.SetQuota(t.Context(), "red", map[team.Resource]*int{resource: &limit})))
	return &Manager{teams: teams, sandboxes: map[string]*sandbox{}}
}

func (m *Manager) addPaused() *sandbox {
	s := &sandbox{record: Record{ID: ident.New(), Options: Options{Team: "red"}, Shape: small, State: Paused}}
	s.record.Snapshot = "pause"
	m.enter(s)
	return s
}

func TestOperationsUnderWayHoldTheirRoom(t *testing.T) {
	for resource, limit := range map[team.Resource]int{team.Running: 5, team.CPUs: 11, team.MemoryMB: 500} {
		m := limited(t, resource, limit)
		var admitted atomic.Int32
		var decided, ended sync.WaitGroup
		decided.Add(40)
		// Each fails, but not before all have been admitted or refused.
		operation := func() error {
			admitted.Add(1)
			decided.Done()
			decided.Wait()
			return ErrClosed
		}
		for range 20 {
			s := m.addPaused()
			ended.Go(func() {
				if errors.Is(m.withRoom(s, runningLoad(small), operation), team.ErrQuota) {
					decided.Done()
				}
			})
			ended.Go(func() {
				if m.reserveNew("red", small, 1) != nil {
					decided.Done()
					return
				}
				_ = operation()
				m.refund("red", small, 1)
			})
		}
		ended.Wait()
		if used := m.Of("red").used(); admitted.Load() != 5 || used != (load{paused: 20}) {
			t.Errorf("with %s at %d, %d were admitted, and they left %+v", resource, limit, admitted.Load(), used)
		}
	}
}

func TestATeamWithTooManyPausedCanResumeButNotCreate(t *testing.T) {
	m := limited(t, team.Paused, 1)
	s := m.addPaused()
	testenv.Must(t, m.Of("red").CheckRoom())
	m.addPaused() // as expiry does
	if err := m.reserveNew("red", small, 1); !errors.Is(err, team.ErrQuota) {
		t.Errorf("a create gave %v", err)
	}
	testenv.Must(t, m.withRoom(s, runningLoad(small), func() error {
		s.record.State = Running
		return nil
	}))
	if err := m.withRoom(s, load{paused: 1}, func() error { return nil }); !errors.Is(err, team.ErrQuota) {
		t.Errorf("a pause gave %v", err)
	}
}
