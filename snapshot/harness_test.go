package snapshot

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"

	"agentenv/internal/fsutil"
	"agentenv/internal/ident"
	"agentenv/internal/testenv"
	"agentenv/repo"
	"agentenv/storage"
)

var must = testenv.Must

// layers stands in for the storage process. A layer's contents are the names of the captures that it holds.
type layers struct {
	repo *repo.Repo

	sync.Mutex
	staged map[string]bool
	down   bool
	absorb int // the most layers that a commit absorbs
}

func (l *layers) set(change func()) {
	l.Lock()
	defer l.Unlock()
	change()
}

func (l *layers) Commit(args storage.CommitArgs) (done storage.Committed, err error) {
	ctx := context.Background()
	l.Lock()
	down, staged, n := l.down, l.staged[args.Name], min(l.absorb, len(args.Below))
	l.Unlock()
	if down {
		return done, errors.New("the disk is full")
	}
	if !staged {
		done.Info, err = l.repo.Digest(ctx, repo.Layers, args.Name)
		done.Missing = missing(err)
		return done, unlessMissing(err)
	}
	contents := args.Name
	for _, below := range args.Below[:n] {
		data, err := l.repo.Read(ctx, repo.Layers, below.Name)
		if err != nil {
			return done, err
		}
		contents, done.Over = string(data)+" "+contents, args.Floor
	}
	if 0 < n && n < len(args.Below) {
		done.Over = args.Below[n].Name
	}
	if done.Info, err = l.repo.Put(ctx, repo.Layers, args.Name, fsutil.Bytes([]byte(contents))); err != nil {
		return done, err
	}
	return done, l.Drop(args.Name)
}

func (l *layers) Drop(name string) error {
	l.set(func() { delete(l.staged, name) })
	return nil
}

func (l *layers) Staged() (names []string, _ error) {
	l.set(func() { names = slices.Collect(maps.Keys(l.staged)) })
	return names, nil
}

type node struct {
	*Store
	t      *testing.T
	cfg    Config
	dir    string // the repository's
	layers *layers
	shelf  *Shelf[tag]
}

type token string

func (t *token) Token() string { return string(*t) }

func (t *token) SetToken(next string) error {
	*t = token(next)
	return nil
}

// tag is the simplest record.
type tag struct{ Pointer }

func (t tag) Title() string { return "tag of " + t.Snapshot }

func (t tag) Pointers() []Pointer {
	if t.Snapshot == "" {
		return nil
	}
	return []Pointer{t.Pointer}
}

func newNode(t *testing.T) *node { return newNodeOn(t, t.TempDir()) }

// peer is another node on the same repository.
func (n *node) peer() *node { return newNodeOn(n.t, n.dir) }

func newNodeOn(t *testing.T, dir string) *node {
	id := ident.New()
	r, err := repo.Open(t.Context(), repo.Config{Dir: dir, Owner: id})
	must(t, err)
	n := &node{t: t, dir: dir, layers: &layers{repo: r, staged: map[string]bool{}}}
	n.cfg = Config{Repo: r, Layers: n.layers, Staged: t.TempDir(), Node: id, Tokens: new(token)}
	n.open()
	must(t, n.Sweep())
	t.Cleanup(func() { _ = n.Close() }) // some tests leave a snapshot lost
	return n
}

func (n *node) open() {
	var err error
	n.Store, err = Open(n.cfg)
	must(n.t, err)
	n.shelf = SharedShelf[tag](n.Store, repo.Templates)
}

// restart returns new holds in place of held.
func (n *node) restart(held ...*Snapshot) (again []*Snapshot) {
	if err := n.Close(); err != nil && !n.layers.down {
		n.t.Fatal(err)
	}
	n.open()
	for _, old := range held {
		snap, err := n.Reclaim(Pointer{Snapshot: old.ID})
		must(n.t, err)
		again = append(again, snap)
	}
	must(n.t, n.Sweep())
	return again
}

// add captures a child of parent, which may be nil. Its state is its id, and its
// working directory is what its layers should add up to.
func (n *node) add(parent *Snapshot) *Snapshot {
	m := Manifest{ID: ident.New()}
	name := m.ID + ".memory"
	if parent != nil {
		m.Memory, m.Defaults = parent.Memory, parent.Defaults
	}
	m.Memory, m.Defaults.Workdir = append(slices.Clip(m.Memory), name), m.Defaults.Workdir+" "+name
	n.layers.set(func() { n.layers.staged[name] = true })
	snap, err := n.Add(m, []byte(m.ID))
	must(n.t, err)
	return snap
}

func (n *node) addDurable(parent *Snapshot) *Snapshot {
	snap := n.add(parent)
	must(n.t, snap.Durability.Wait(n.t.Context()))
	return snap
}

// whole reads a held snapshot once it is durable.
func (n *node) whole(snap *Snapshot) error {
	if err := snap.Durability.Wait(n.t.Context()); err != nil {
		return err
	}
	state, err := n.repo.Read(n.t.Context(), repo.States, snap.ID)
	if err != nil || string(state) != snap.ID {
		return fmt.Errorf("%s has the state %q, %w", snap.ID, state, err)
	}
	var got []string
	for _, name := range snap.Memory {
		data, err := n.repo.Read(n.t.Context(), repo.Layers, name)
		if err != nil {
			return err
		}
		for _, capture := range strings.Fields(string(data)) {
			if !slices.Contains(got, capture) {
				got = append(got, capture)
			}
		}
	}
	if want := strings.Fields(snap.Defaults.Workdir); !slices.Equal(got, want) {
		return fmt.Errorf("%s holds %v, want %v", snap.ID, got, want)
	}
	return nil
}

// name makes key stand for snap, or for nothing if that is nil.
func (n *node) name(key string, snap *Snapshot) {
	_, err := n.shelf.Update(key, snap, func(t *tag) (err error) {
		if snap == nil {
			*t = tag{}
		} else {
			t.Pointer, err = snap.Supersede(t.Pointer)
		}
		return err
	})
	must(n.t, err)
}

func (n *node) resolve(key string) (*Snapshot, error) {
	_, snap, err := n.shelf.Hold(key, func(t tag) string { return t.Snapshot })
	return snap, err
}

func (n *node) list(kind repo.Kind) (names []string) {
	entries, err := n.repo.List(n.t.Context(), kind, "")
	must(n.t, err)
	for _, e := range entries {
		names = append(names, e.Name)
	}
	return names
}

// awaitOnly waits until the repository has the parts of these snapshots and of no other.
func (n *node) awaitOnly(snaps ...*Snapshot) {
	n.t.Helper()
	want := map[unit]bool{}
	for _, snap := range snaps {
		mark(want, snap.units())
	}
	testenv.Eventually(n.t, func() error {
		got := map[unit]bool{}
		for _, kind := range []repo.Kind{repo.Manifests, repo.States, repo.Layers} {
			for _, name := range n.list(kind) {
				got[object{kind, name}.unit()] = true
			}
		}
		if !maps.Equal(got, want) {
			return fmt.Errorf("the repository has %v, want %v", got, want)
		}
		return nil
	})
}

func (n *node) gc() Collection {
	n.t.Helper()
	c, err := n.Collect(n.t.Context(), false)
	must(n.t, err)
	return c
}
