package snapshot

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"agentenv/internal/fsutil"
	"agentenv/internal/testenv"
	"agentenv/repo"
	"agentenv/storage"
)

var must = testenv.Must

// layers stands in for the storage process.
type layers struct {
	sync.Mutex
	durable map[string]bool // false while a layer is staged
	down    bool
}

func (l *layers) Commit(name string) (storage.Committed, error) {
	l.Lock()
	defer l.Unlock()
	if l.down {
		return storage.Committed{}, errors.New("the disk is full")
	}
	if _, ok := l.durable[name]; !ok {
		return storage.Committed{Missing: true}, nil
	}
	l.durable[name] = true
	return storage.Committed{Stored: storage.Stored{Info: repo.Info{SHA256: name, Size: 1}}}, nil
}

func (l *layers) Drop(name string) error {
	l.Lock()
	defer l.Unlock()
	delete(l.durable, name)
	return nil
}

func (l *layers) Layers() ([]string, error) {
	l.Lock()
	defer l.Unlock()
	return slices.Sorted(maps.Keys(l.durable)), nil
}

type node struct {
	*Store
	t      *testing.T
	cfg    Config
	layers *layers
}

func newNode(t *testing.T) *node {
	r, err := repo.Open(t.Context(), repo.Config{Dir: t.TempDir()})
	must(t, err)
	n := &node{t: t, layers: &layers{durable: map[string]bool{}}}
	n.cfg = Config{Repo: r, Layers: n.layers, Staged: t.TempDir(), Node: "here"}
	n.open()
	return n
}

func (n *node) open() {
	var err error
	n.Store, err = Open(n.cfg)
	must(n.t, err)
}

// add captures a child of parent, which may be nil. Its state is its id.
func (n *node) add(id string, parent *Snapshot) *Snapshot {
	m := Manifest{ID: id, Memory: []string{id + ".memory"}}
	if parent != nil {
		m.Memory = slices.Concat(parent.Memory, m.Memory)
	}
	n.layers.Lock()
	n.layers.durable[id+".memory"] = false
	n.layers.Unlock()
	snap, err := n.Add(m, []byte(id))
	must(n.t, err)
	return snap
}

// TestStoreKeepsExactlyWhatIsHeld adds, releases and restarts at random, with
// the repository coming and going.
func TestStoreKeepsExactlyWhatIsHeld(t *testing.T) {
	for seed := range uint64(3) {
		n, random := newNode(t), rand.New(rand.NewPCG(seed, 0))
		var held []*Snapshot
		restart := func(down bool) {
			if err := n.Close(); err != nil && !n.layers.down {
				t.Fatal(err)
			}
			n.layers.down = down
			n.open()
			for i, old := range held {
				var err error
				held[i], err = n.Get(old.ID)
				must(t, err)
			}
			must(t, n.Sweep())
		}
		for step := range 60 {
			switch roll, i := random.IntN(10), random.IntN(len(held)+1); {
			case roll == 0:
				restart(random.IntN(2) == 0)
			case i == len(held):
				held = append(held, n.add(fmt.Sprint("s", step), nil))
			case roll < 6:
				held = append(held, n.add(fmt.Sprint("s", step), held[i]))
			default:
				held[i].Release()
				held = slices.Delete(held, i, i+1)
			}
		}
		restart(false)
		must(t, n.Close())

		want := map[string]bool{}
		for _, snap := range held {
			saved, err := snap.Saved()
			if err != nil || string(saved.State) != snap.ID || !snap.Durability.Durable() {
				t.Fatalf("seed %d: %s has state %q, %v, durable %v", seed, snap.ID, saved.State, err, snap.Durability.Durable())
			}
			for _, name := range snap.Memory {
				want[name] = true
			}
		}
		manifests, _ := Names(n.repo, repo.Manifests)
		states, _ := Names(n.repo, repo.States)
		if !maps.Equal(n.layers.durable, want) || len(manifests) != len(held) || len(states) != len(held) {
			t.Fatalf("seed %d: %d held, with layers %v, but there are %v, %v and %v", seed, len(held), want, n.layers.durable, manifests, states)
		}
	}
}

func TestMissingLayerIsALoss(t *testing.T) {
	n := newNode(t)
	snap, err := n.Add(Manifest{ID: "a", Disk: []string{"gone"}}, []byte("a"))
	must(t, err)
	if err := snap.Durability.Wait(t.Context()); !errors.Is(err, ErrLost) || snap.Durability.Durable() {
		t.Fatalf("got %v, want a loss", err)
	}
	if manifests, _ := Names(n.repo, repo.Manifests); len(manifests) > 0 {
		t.Fatalf("%v names a layer that is not there", manifests)
	}
}

func TestDamagedStateIsRefused(t *testing.T) {
	n := newNode(t)
	snap := n.add("a", nil)
	must(t, n.Close())
	_, err := n.repo.Put(context.Background(), repo.States, "a", fsutil.Bytes([]byte("b")))
	must(t, err)
	if _, err := snap.Saved(); err == nil || !strings.Contains(err.Error(), "checksum") {
		t.Fatalf("got %v", err)
	}
}

func TestAnotherNodesSnapshotsAreNotSwept(t *testing.T) {
	n := newNode(t)
	n.add("a", nil)
	must(t, n.Close())
	n.cfg.Node = "a new database"
	n.open()
	must(t, errors.Join(n.Sweep(), n.Close()))
	if _, err := n.Get("a"); err != nil || !n.layers.durable["a.memory"] {
		t.Fatalf("got %v, with layers %v", err, n.layers.durable)
	}
}

func TestUnreadableManifestStopsTheStart(t *testing.T) {
	for content, want := range map[string]string{
		`{"version":2,"id":"a"}`: "upgrade aenv",
		`{"version":1,"id":"a"`:  "damaged",
		`{"id":"a"}`:             "no format version",
		`{"version":1,"id":"b"}`: `describes snapshot "b"`,
	} {
		n := newNode(t)
		_, err := n.repo.Put(context.Background(), repo.Manifests, "a.json", fsutil.Bytes([]byte(content)))
		must(t, err)
		if _, err := Open(n.cfg); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "a.json") {
			t.Errorf("%s: got %v, want %q and the file's name", content, err, want)
		}
	}
}
