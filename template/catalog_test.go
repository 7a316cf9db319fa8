package template

import (
	"errors"
	"fmt"
	"strings"
	"sync"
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

func (noLayers) Staged() ([]string, error) { return nil, nil }

func (noLayers) Token() string         { return "here" }
func (noLayers) SetToken(string) error { return nil }

type fixture struct {
	*Catalog
	t   *testing.T
	cfg snapshot.Config
}

func newFixture(t *testing.T) *fixture {
	r, err := repo.Open(t.Context(), repo.Config{Dir: t.TempDir(), Owner: "here"})
	must(t, err)
	f := &fixture{t: t, cfg: snapshot.Config{Repo: r, Layers: noLayers{}, Staged: t.TempDir(), Node: "here", Tokens: noLayers{}}}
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
	f.Catalog = New(store)
	must(f.t, store.Sweep())
}

func (f *fixture) put(ref Ref, age time.Duration, further ...string) Entry {
	return f.putAs(Build{}, ref, age, further...)
}

func (f *fixture) putAs(build Build, ref Ref, age time.Duration, further ...string) Entry {
	snap, err := f.snapshots.Add(snapshot.Manifest{ID: ident.New(), CreatedAt: time.Now().Add(-age)}, nil)
	must(f.t, errors.Join(err, snap.Durability.Wait(f.t.Context())))
	defer snap.Release()
	entry, err := f.Put(ref, snap, build, further...)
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
		if names, _ := f.cfg.Repo.List(f.t.Context(), repo.Manifests, ""); len(names) != want {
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

func TestNodesShareAllButBuiltIns(t *testing.T) {
	f := newFixture(t)
	other := &fixture{t: t, cfg: f.cfg}
	other.cfg.Node, other.cfg.Staged = "there", t.TempDir()
	other.restart()
	defer other.snapshots.Close()
	ref := Ref{Name: "interpreter"}
	ours, theirs := f.putAs(Build{Recipe: "ours"}, ref, 0), other.putAs(Build{Recipe: "theirs"}, ref, 0)
	if !f.has(ref, ours) || !other.has(ref, theirs) {
		t.Fatal("a node has lost its built-in template")
	}

	var puts sync.WaitGroup
	for i, node := range []*fixture{f, other, f, other} {
		puts.Go(func() { node.put(Ref{ref.Name, fmt.Sprint("v", i)}, 0) })
	}
	puts.Wait()
	users := other.put(ref, 0)
	all, err := f.List(t.Context())
	if err != nil || len(all) != 1 || len(all[0]) != 5 || !f.has(ref, users) {
		t.Fatalf("got %+v, %v", all, err)
	}
	must(t, other.Delete(ref))
	if !f.has(ref, ours) {
		t.Fatal("the built-in template did not come back")
	}
}

func TestABuildGoesWithItsLastTag(t *testing.T) {
	f := newFixture(t)
	id := IDOf("app")
	one, two := f.put(Ref{"app", "v1"}, 0, "stable"), f.put(Ref{"app", "v2"}, 0)
	_, err := f.Tag(t.Context(), Ref{id, "v2"}, []string{"next"})
	must(t, errors.Join(err, f.Untag("app", []string{"v1", "v2", "nosuch"})))
	f.restart()
	if one.ID != id || !f.has(Ref{"app", "stable"}, one) || !f.has(Ref{id, "next"}, two) || f.has(Ref{"app", "v1"}, one) {
		t.Fatalf("the tags of %+v are wrong", one.About)
	}
	must(t, f.Untag("app", []string{"stable"}))
	f.wantSnapshots(1)
}

func TestAFullRecordIsRefusedAndKept(t *testing.T) {
	f, ref := newFixture(t), Ref{Name: "app"}
	entry := f.putAs(Build{Startup: Startup{Start: strings.Repeat("x", repo.MaxSmall/4)}}, ref, 0)
	if _, err := f.Tag(t.Context(), ref, []string{"a", "b", "c"}); !errors.Is(err, ErrFull) || !strings.Contains(err.Error(), "16 MiB") {
		t.Errorf("got %v", err)
	}
	if !f.has(ref, entry) || f.has(Ref{"app", "a"}, entry) {
		t.Error("the record has changed")
	}
}
