package snapshot

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"agentenv/internal/format"
	"agentenv/internal/fsutil"
	"agentenv/repo"
)

// TestStoreKeepsExactlyWhatIsHeld adds, compacts, releases and restarts at random,
// with the storage process's commits failing for a while.
func TestStoreKeepsExactlyWhatIsHeld(t *testing.T) {
	for seed := range uint64(3) {
		n, random := newNode(t), rand.New(rand.NewPCG(seed, 0))
		var held []*Snapshot
		for range 60 {
			switch roll, i := random.IntN(10), random.IntN(len(held)+1); {
			case roll == 0:
				held = n.restart(held...)
				n.layers.set(func() { n.layers.down, n.layers.absorb = random.IntN(2) == 0, random.IntN(4) })
			case i == len(held):
				held = append(held, n.add(nil))
			case roll < 7:
				held = append(held, n.add(held[i]))
			default:
				held[i].Release()
				held = slices.Delete(held, i, i+1)
			}
		}
		n.layers.set(func() { n.layers.down = false })
		held = n.restart(n.restart(held...)...)
		for _, snap := range held {
			must(t, n.whole(snap))
		}
		n.awaitOnly(held...)
		if staged, _ := n.layers.Staged(); len(staged) > 0 {
			t.Fatalf("seed %d: %v are still staged", seed, staged)
		}
	}
}

func TestAbsorbedLayersGoWithTheirLastReader(t *testing.T) {
	n := newNode(t)
	n.layers.absorb = 9
	bottom := n.addDurable(nil)
	first := n.addDurable(bottom)
	second := n.addDurable(first)
	first.Release()
	compacted := second.Compacted()
	if len(second.Memory) != 3 || len(compacted.Memory) != 2 {
		t.Fatalf("%v became %v", second.Memory, compacted.Memory)
	}
	third := n.addDurable(second)
	if len(third.Memory) != 3 {
		t.Fatalf("a capture over a compacted stack has %v", third.Memory)
	}
	must(t, errors.Join(n.whole(second), n.whole(compacted), n.whole(third)))
	third.Release()
	second.Release()
	n.awaitOnly(bottom, compacted)
	compacted.Release()
	bottom.Release()
	n.awaitOnly()
}

func TestALastCaptureIsStoredAfterWhatItsMachineKeptAlive(t *testing.T) {
	defer func(wait time.Duration) { replacedWait = wait }(replacedWait)
	replacedWait = time.Hour
	n := newNode(t)
	n.layers.absorb = 1
	bottom := n.addDurable(nil)
	first := n.addDurable(bottom)
	origin := n.addDurable(first) // a machine that started on it still reads first's layer
	first.Release()

	n.layers.set(func() { n.layers.staged["last"] = true })
	last, err := n.AddTimed(Manifest{ID: "last", Memory: append(slices.Clip(origin.Memory), "last")}, []byte("last"), Timing{Last: true})
	must(t, err)
	brief, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if err := last.Durability.Wait(brief); err == nil {
		t.Fatal("it was stored beside the layer that is about to go")
	}
	origin.Release()
	must(t, last.Durability.Wait(t.Context()))
	if layers := n.list(repo.Layers); slices.Contains(layers, first.Memory[1]) {
		t.Fatalf("the repository still has %s among %v", first.Memory[1], layers)
	}
}

func TestMissingLayerIsALoss(t *testing.T) {
	n := newNode(t)
	snap, err := n.Add(Manifest{ID: "a", Disk: []string{"gone"}}, []byte("a"))
	must(t, err)
	if err := snap.Durability.Wait(t.Context()); !errors.Is(err, ErrLost) || snap.Durability.Durable() {
		t.Fatalf("got %v, want a loss", err)
	}
	if manifests := n.list(repo.Manifests); len(manifests) > 0 {
		t.Fatalf("%v names a layer that is not there", manifests)
	}
}

func (n *node) overwrite(kind repo.Kind, name, content string) {
	_, err := n.repo.Put(n.t.Context(), kind, name, fsutil.Bytes([]byte(content)))
	must(n.t, err)
}

func TestDamagedStateIsRefused(t *testing.T) {
	n := newNode(t)
	snap := n.addDurable(nil)
	n.overwrite(repo.States, snap.ID, "b")
	if _, err := snap.Saved(); err == nil || !strings.Contains(err.Error(), "checksum") {
		t.Fatalf("got %v", err)
	}
}

func sealed(t testing.TB, m Manifest) string {
	data, err := format.Seal(document{Version: formatVersion, Manifest: m})
	must(t, err)
	return string(data)
}

func TestUnreadableManifestIsNoLoss(t *testing.T) {
	n := newNode(t)
	n.collecting <- struct{}{} // or they would be deleted as garbage
	for content, want := range map[string]string{
		`{"version":2,"id":"a"}`:     "upgrade aenv",
		`{"version":1,"id":"a"`:      "damaged",
		`{"id":"a"}`:                 "no format version",
		sealed(t, Manifest{ID: "b"}): `describes snapshot "b"`,
		strings.Replace(sealed(t, Manifest{ID: "a", DiskMB: 7}), ":7", ":8", 1): "checksum is wrong",
		sealed(t, Manifest{ID: "a", DiskMB: -1}):                                "out of range",
		sealed(t, Manifest{ID: "a", Disk: []string{"../x"}}):                    "not a layer",
		sealed(t, Manifest{ID: "a", Disk: []string{"x"}}):                       "does not describe",
		sealed(t, Manifest{ID: "a", Disk: make([]string, maxLayers+1)}):         "the most is",
	} {
		n.overwrite(repo.Manifests, "a.json", content)
		_, err := n.Reclaim(Pointer{Snapshot: "a"})
		if err == nil || errors.Is(err, ErrLost) || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "a.json") {
			t.Errorf("%.80s: got %v, want %q and the file's name", content, err, want)
		}
	}
}

// FuzzManifest seals what it is given, so that the checksum does not hide the rest of the parser.
func FuzzManifest(f *testing.F) {
	f.Add(`{"version":1,"id":"a","cpus":1,"memory":["m"],"layers":{"m":{"size":1,"over":"m","origin":{"key":"k"}}}`)
	f.Add(`{"version":1,"id":"a","disk":["a","b","a"],"layers":{"a":{"size":1,"over":"b"},"b":{"size":1,"over":"a"}}`)
	f.Fuzz(func(t *testing.T, body string) {
		data, _ := format.Seal(rawJSON(body + "}"))
		doc, err := parseDocument("a", data, false)
		if err != nil {
			return
		}
		s := &Store{snapshots: map[string]*Snapshot{}, layers: map[string]*layerRecord{}, derived: map[string]string{}, pins: &pins{all: map[unit]*pin{}}}
		short := s.shortenLocked(s.registerLocked(doc, false).Manifest)
		if !slices.Equal(top(short.Disk), top(doc.Disk)) || len(short.layers()) > len(doc.layers()) {
			t.Fatalf("%v was shortened to %v", doc.layers(), short.layers())
		}
	})
}

type rawJSON string

func (r rawJSON) MarshalJSON() ([]byte, error) { return []byte(r), nil }
