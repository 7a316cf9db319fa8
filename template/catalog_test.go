package template

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"agentenv/internal/ident"
	"agentenv/internal/testenv"
	"agentenv/repo"
	"agentenv/snapshot"
	"agentenv/storage"
)

var must = testenv.Must

// noLayers serves snapshots that name none.
type noLayers struct{ *storage.Client }

func (noLayers) Layers() ([]string, error) { return nil, nil }

type fixture struct {
	*Catalog
	t   *testing.T
	cfg snapshot.Config
}

func newFixture(t *testing.T) *fixture {
	r, err := repo.Open(t.Context(), repo.Config{Dir: t.TempDir()})
	must(t, err)
	f := &fixture{t: t, cfg: snapshot.Config{Repo: r, Layers: noLayers{}, Staged: t.TempDir()}}
	f.restart()
	t.Cleanup(func() { must(t, f.snapshots.Close()) })
	return f
}

func (f *fixture) restart() {
	if f.Catalog != nil {
		must(f.t, f.snapshots.Close())
	}
	store, err := snapshot.Open(f.cfg)
	must(f.t, err)
	f.Catalog, err = Open(f.cfg.Repo, store)
	must(f.t, errors.Join(err, store.Sweep()))
}

func (f *fixture) put(ref Ref, age time.Duration, further ...string) Entry {
	snap, err := f.snapshots.Add(snapshot.Manifest{ID: ident.New(), CreatedAt: time.Now().Add(-age)}, nil)
	must(f.t, errors.Join(err, snap.Durability.Wait(f.t.Context())))
	defer snap.Release()
	entry, err := f.Put(ref, snap, Build{}, further...)
	must(f.t, err)
	return entry
}

// has reports whether ref stands for that entry's snapshot.
func (f *fixture) has(ref Ref, want Entry) bool {
	_, snap, err := f.Resolve(ref)
	defer snap.Release()
	return err == nil && snap.ID == want.Snapshot
}

func (f *fixture) wantSnapshots(want int) {
	f.t.Helper()
	testenv.Eventually(f.t, func() error {
		if names, _ := snapshot.Names(f.repo, repo.Manifests); len(names) != want {
			return fmt.Errorf("there are %d snapshots, want %d", len(names), want)
		}
		return nil
	})
}

func TestReplacedBuildsStayUsableByID(t *testing.T) {
	f := newFixture(t)
	var old, recent []Entry
	for range 2 {
		old = append(old, f.put(Ref{Name: "app"}, 2*earlierRetention))
	}
	for range earlierKept + 3 {
		recent = append(recent, f.put(Ref{Name: "app"}, 0))
	}
	f.restart()
	for _, e := range recent {
		if !f.has(Ref{"app", e.BuildID}, e) {
			t.Errorf("the recent build %s is gone", e.BuildID)
		}
	}
	if f.has(Ref{"app", old[1].BuildID}, old[1]) || !f.has(Ref{Name: "app"}, recent[len(recent)-1]) {
		t.Error("an old build is kept, or the name is not the newest one's")
	}
	f.wantSnapshots(len(recent))
	must(t, f.Delete(Ref{"app", DefaultTag}))
	f.wantSnapshots(0)
}

func TestABuiltInDoesNotReplaceAUsersTemplate(t *testing.T) {
	f := newFixture(t)
	mine := f.put(Ref{Name: "interpreter"}, 0)
	if _, err := f.Put(Ref{Name: "interpreter"}, mine.held, Build{Recipe: "built in"}); !errors.Is(err, ErrBadName) {
		t.Fatalf("got %v", err)
	}
}

func TestABuildGoesWithItsLastTag(t *testing.T) {
	f := newFixture(t)
	id, release := f.Promise("app")
	defer release()
	if _, err := f.Tags("app"); !errors.Is(err, ErrNotFound) {
		t.Fatalf("a promised name gives %v", err)
	}
	one, two := f.put(Ref{"app", "v1"}, 0, "stable"), f.put(Ref{"app", "v2"}, 0)
	_, err := f.Tag(t.Context(), Ref{id, "v2"}, []string{"next"})
	must(t, errors.Join(err, f.Untag("app", []string{"v1", "v2", "nosuch"})))
	f.restart()
	if one.ID != id || !f.has(Ref{"app", "stable"}, one) || !f.has(Ref{id, "next"}, two) || f.has(Ref{"app", "v1"}, one) {
		t.Fatalf("got %+v", f.List())
	}
	must(t, f.Untag("app", []string{"stable"}))
	f.wantSnapshots(1)
}
