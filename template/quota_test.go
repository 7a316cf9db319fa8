package template

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"agentenv/internal/ident"
	"agentenv/snapshot"
	"agentenv/team"
)

func (f *fixture) of(owner Owner) *fixture {
	owner.HasPause = func(string) bool { return false }
	return &fixture{Catalog: f.For(owner), t: f.t}
}

func TestTeamsShareOnlyBuiltInTemplates(t *testing.T) {
	f := newFixture(t)
	app, builtIn := Ref{Name: "app"}, Ref{Name: "interpreter"}
	made := f.putAs(Build{Recipe: "r"}, builtIn, 0)
	entries := map[string]Entry{}
	for _, name := range []string{team.Operator, "red", "red-2"} {
		entries[name] = f.of(Owner{Team: name}).put(app, 0)
	}
	hider := f.of(Owner{Team: "red"}).put(builtIn, 0)
	f.restart()
	for name, entry := range entries {
		c := f.of(Owner{Team: name})
		all, err := c.List(t.Context())
		if !c.has(app, entry) || c.has(builtIn, made) == (name == "red") || c.has(builtIn, hider) != (name == "red") || len(all) != 2 || err != nil {
			t.Errorf("%q has %v, %v", name, all, err)
		}
	}
	if err := f.of(Owner{Team: "red-2"}).Delete(builtIn); !errors.Is(err, ErrBadName) {
		t.Errorf("a team's deletion of a built-in template gave %v", err)
	}
}

func TestAQuotaHoldsAgainstPutsAtOnce(t *testing.T) {
	f := newFixture(t)
	teams, err := team.Open(t.Context(), f.cfg.Repo)
	must(t, err)
	defer teams.Close()
	_, _, err = teams.CreateKey(t.Context(), "red", "")
	must(t, errors.Join(err, teams.SetQuota(t.Context(), "red", map[team.Resource]*int{team.Templates: new(4)})))
	red, app := f.of(Owner{Team: "red", Teams: teams}), Ref{Name: "app"}
	red.put(app, 0)

	snap, err := f.snapshots.Add(snapshot.Manifest{ID: ident.New()}, nil)
	must(t, err)
	defer snap.Release()
	var refused atomic.Int32
	var puts sync.WaitGroup
	for range 10 {
		puts.Go(func() {
			if _, err := red.Put(Ref{}, snap, Build{}); errors.Is(err, team.ErrQuota) {
				refused.Add(1)
			}
		})
	}
	puts.Wait()
	if count, err := red.Count(t.Context()); count != 4 || refused.Load() != 7 || err != nil {
		t.Fatalf("%d were refused, and it has %d: %v", refused.Load(), count, err)
	}

	// What takes another's place, or only names a build again, needs no room.
	must(t, red.CheckRoom(t.Context(), app.Name, []string{DefaultTag}))
	red.put(app, 0)
	_, err = red.Tag(t.Context(), app, []string{"stable"})
	must(t, err)
	_, err = red.Put(app, snap, Build{})
	if early := red.CheckRoom(t.Context(), app.Name, []string{DefaultTag}); !errors.Is(err, team.ErrQuota) || !errors.Is(early, team.ErrQuota) {
		t.Errorf("a build beside one that keeps a tag gave %v, and was foreseen to give %v", err, early)
	}
}
