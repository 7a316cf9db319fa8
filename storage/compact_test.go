package storage

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"agentenv/internal/testenv"
	"agentenv/layer"
	"agentenv/repo"
	"agentenv/repo/cache"
)

// outline is a layer that has extents and no bytes.
type outline struct {
	layer.Layer
	extents []layer.Extent
}

func (o outline) Size() int64             { return DiskSize }
func (o outline) Extents() []layer.Extent { return o.extents }

// lineage commits outlines one over another, as a sandbox's captures are.
type lineage struct {
	common  bool
	stack   []layer.Layer // nearest first
	written int64
}

func (l *lineage) commit(t *testing.T, offMB, lengthMB int64) {
	below := make([]Below, len(l.stack))
	for i := range below {
		below[i] = Below{Layer{Stored: Stored{Info: repo.Info{Size: int64(i)}}}, l.common}
	}
	top := outline{extents: []layer.Extent{{Offset: offMB << 20, Length: lengthMB << 20}}}
	merged, n, err := compact(top, below, func(b Layer) (layer.Layer, error) { return l.stack[b.Size], nil })
	testenv.Must(t, err)
	l.stack, l.written = slices.Insert(l.stack[n:], 0, layer.Layer(outline{extents: merged.Extents()})), l.written+dataBytes(merged)
}

func TestCompactionBoundsDepthSpaceAndWork(t *testing.T) {
	const rounds = 500
	random := rand.New(rand.NewPCG(1, 2))
	for name, write := range map[string]func(round int64) (offMB, lengthMB int64){
		"the same place": func(int64) (int64, int64) { return 0, 20 },
		"appending":      func(round int64) (int64, int64) { return 4 * round, 4 },
		"shrinking":      func(round int64) (int64, int64) { return rounds * round / 2, (rounds - round + 1) / 2 },
		"scattered":      func(int64) (int64, int64) { return random.Int64N(2000), 1 + random.Int64N(30) },
	} {
		for _, common := range []bool{false, true} {
			l := lineage{common: common}
			var fresh int64
			for round := range int64(rounds) {
				off, length := write(round)
				l.commit(t, off, length)
				fresh += length << 20
				var stored int64
				for _, lower := range l.stack {
					stored += dataBytes(lower)
				}
				shown := dataBytes(layer.NewStack(DiskSize, l.stack...))
				if len(l.stack) > 2*deepStack || !common && stored > 2*shown {
					t.Fatalf("%s, common %v, round %d: %d layers store %d MiB for %d", name, common, round, len(l.stack), stored>>20, shown>>20)
				}
			}
			if l.written > 12*fresh {
				t.Errorf("%s, common %v: %d MiB were written for %d", name, common, l.written>>20, fresh>>20)
			}
		}
	}
}

func TestAForkDoesNotCopyItsSource(t *testing.T) {
	l := lineage{common: true}
	l.commit(t, 0, 100)
	if l.commit(t, 50, 100); len(l.stack) != 2 {
		t.Fatalf("it has %d layers", len(l.stack))
	}
}

// TestARunningDiskOutlivesWhatIsAbsorbed writes, cuts and commits beside a reader,
// and deletes each layer as soon as another has absorbed it.
func TestARunningDiskOutlivesWhatIsAbsorbed(t *testing.T) {
	const size, sector = 2 << 20, 512
	must, random := testenv.Must, rand.New(rand.NewPCG(3, 4))
	table, store := newTable(t)
	volume, err := layer.NewVolume(layer.NewStack(size), filepath.Join(table.dirs.heads(), "head"), 0)
	must(t, err)
	defer volume.Close()
	a := &attachment{layers: table, volume: volume, cuts: map[string]*layerEntry{}}

	var reading sync.WaitGroup
	var done atomic.Bool
	defer reading.Wait()
	defer done.Store(true)
	reading.Go(func() {
		for p := make([]byte, size); !done.Load(); {
			if _, err := volume.ReadAt(p, 0); err != nil {
				t.Error(err)
				return
			}
		}
	})

	want, got := make([]byte, size), make([]byte, size)
	var stack []Below // nearest first
	for round := range 40 {
		for range 1 + random.IntN(4) {
			off := sector * random.IntN(size/sector)
			p := want[off:min(size, off+sector*(1+random.IntN(600)))]
			if clear(p); random.IntN(4) == 0 {
				must(t, volume.Zero(int64(off), int64(len(p))))
				continue
			}
			copy(p, bytes.Repeat([]byte{byte(round + 1), byte(random.Uint32())}, len(p)/2))
			_, err := volume.WriteAt(p, int64(off))
			must(t, err)
		}
		name := fmt.Sprint("cut", round)
		_, err := a.capture(CaptureArgs{DiskLayer: name})
		must(t, err)
		committed, err := table.commit(t.Context(), CommitArgs{Name: name, Below: stack, Floor: "floor"})
		must(t, err)
		for committed.Over != "" && len(stack) > 0 && stack[0].Name != committed.Over {
			must(t, errors.Join(table.drop(stack[0].Name), store.Delete(t.Context(), repo.Layers, stack[0].Name)))
			stack = stack[1:]
		}
		stack = slices.Insert(stack, 0, Below{Layer: Layer{name, committed.Stored}, Common: random.IntN(3) == 0})

		var layers []layer.Layer
		for _, b := range slices.Backward(stack) {
			e := table.hold(b.Name)
			l, err := table.read(e, b.Stored)
			must(t, err)
			layers = append(layers, l)
			table.release(e) // the volume still has it
		}
		for what, disk := range map[string]io.ReaderAt{"the running disk": volume, "a restored one": layer.NewStack(size, layers...)} {
			if _, err := disk.ReadAt(got, 0); err != nil || !bytes.Equal(got, want) {
				t.Fatalf("round %d: %s is wrong: %v", round, what, err)
			}
		}
	}
	if len(stack) > 2*deepStack || len(a.cuts) != len(stack) {
		t.Fatalf("%d layers are left, and the volume reads %d", len(stack), len(a.cuts))
	}
}

func newTable(t *testing.T) (*layerTable, *repo.Repo) {
	dirs := Dirs(t.TempDir())
	store, err := repo.Open(t.Context(), repo.Config{Dir: dirs.Repo(), Owner: "here"})
	testenv.Must(t, errors.Join(err, os.MkdirAll(dirs.heads(), 0o700), os.MkdirAll(dirs.cuts(), 0o700)))
	packed := &packedLayers{repo: store, cache: cache.New(cache.Config{Dir: dirs.Cache(), Limit: 4 << 20})}
	t.Cleanup(func() { testenv.Must(t, packed.cache.Close()) })
	return &layerTable{ctx: t.Context(), dirs: dirs, packed: packed, entries: map[string]*layerEntry{}}, store
}

func TestARetriedCommitStoresTheSameBytes(t *testing.T) {
	must := testenv.Must
	table, _ := newTable(t)
	volume, err := layer.NewVolume(layer.NewStack(1<<20), filepath.Join(table.dirs.heads(), "head"), 0)
	must(t, err)
	defer volume.Close()
	a := &attachment{layers: table, volume: volume, cuts: map[string]*layerEntry{}}
	for i, name := range []string{"lower", "upper"} {
		_, err := volume.WriteAt(bytes.Repeat([]byte{1}, 4096), int64(i)<<12)
		must(t, err)
		_, err = a.capture(CaptureArgs{DiskLayer: name})
		must(t, err)
	}
	lower, err := table.commit(t.Context(), CommitArgs{Name: "lower"})
	must(t, err)
	args := CommitArgs{Name: "upper", Below: []Below{{Layer: Layer{"lower", lower.Stored}}}, Floor: "floor"}

	givenUp, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := table.commit(givenUp, args); err == nil {
		t.Fatal("the commit succeeded")
	}
	args.Below[0].Common = true // which would now keep it from being absorbed
	if upper, err := table.commit(t.Context(), args); err != nil || upper.Over != "floor" {
		t.Fatalf("got %+v, %v", upper, err)
	}
}
