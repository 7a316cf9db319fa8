package cache

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/layer"
)

func TestWhatIsPackedNeedsNoFetch(t *testing.T) {
	c, want := newCache(t, t.TempDir(), 16<<20), noise(1, 3<<20+512)
	var file bytes.Buffer
	seal, err := c.Pack(t.Context(), &file, "a", image{bytes.NewReader(want)})
	must(t, err)
	r := serving("a", file.Bytes())
	r.want, r.Seal = want, seal
	wantRequests(t, c, 0, "reading it", func() { open(t, c, r).scan(t, 100_000) })
	// It has 97 chunks of data, and one of index.
	if kept := c.Kept([]string{"a", "b"}); len(kept) != 1 || kept["a"] != 98*chunkSize {
		t.Errorf("the cache says that it keeps %v", kept)
	}

	if c.Evict("a"); c.Has("a") || c.Stats().Used > 64<<10 {
		t.Errorf("%d bytes are left after its eviction", c.Stats().Used)
	}
	wantRequests(t, c, 1, "opening it then", func() { open(t, c, r) })
}

func TestTheLimitHoldsWhileWhatIsInUseIsEvicted(t *testing.T) {
	const limit = 2 << 20
	dir := t.TempDir()
	c := newCache(t, dir, limit)
	var readers []reader
	for i := range uint64(4) {
		readers = append(readers, open(t, c, newRemote(t, fmt.Sprint(i), noise(i, 5<<20))))
	}
	for range 2 {
		for _, r := range readers {
			if _, fetched := cost(c, func() { r.scan(t, 128<<10) }); fetched < r.Object.Size/2 {
				t.Errorf("only %d bytes of %d were fetched", fetched, r.Object.Size)
			}
			if used := onDisk(t, dir); used > limit || used < limit*9/10 {
				t.Fatalf("it has %d bytes on disk, for a limit of %d", used, limit)
			}
		}
	}
}

func TestHotDataOutlivesAScan(t *testing.T) {
	for _, step := range []int{4 << 10, 100 << 10, 1 << 20} {
		c := newCache(t, t.TempDir(), 8<<20)
		hot, cold := open(t, c, newRemote(t, "hot", noise(1, 4<<20))), open(t, c, newRemote(t, "cold", noise(2, 32<<20)))
		hot.scan(t, 64<<10)
		hot.scan(t, 64<<10)
		cold.scan(t, step)
		cold.settle()
		wantRequests(t, c, 0, fmt.Sprintf("the hot layer, after a scan by %d bytes,", step), func() { hot.scan(t, 64<<10) })
	}
}

func TestWhatWasHotGivesWayToWhatIs(t *testing.T) {
	c := newCache(t, t.TempDir(), 4<<20)
	for i := range uint64(3) {
		r := open(t, c, newRemote(t, fmt.Sprint(i), noise(i, 5<<19)))
		for round := 0; ; round++ {
			if requests, _ := cost(c, func() { r.scan(t, 64<<10); r.settle() }); requests == 0 {
				break
			} else if round == 10 {
				t.Fatalf("layer %d still takes %d requests", i, requests)
			}
		}
	}
}

func TestARestartKeepsWhatFits(t *testing.T) {
	dir, r := t.TempDir(), newRemote(t, "a", noise(1, 3<<20))
	for _, run := range []struct {
		limit   int64
		fetches bool
	}{{8 << 20, true}, {8 << 20, false}, {16 << 20, false}, {1 << 20, true}} {
		c := newCache(t, dir, run.limit)
		requests, _ := cost(c, func() {
			opened := open(t, c, r)
			opened.scan(t, 1<<20)
			opened.settle()
		})
		if used := onDisk(t, dir); requests > 0 != run.fetches || used > run.limit {
			t.Errorf("%+v: %d requests, and %d bytes on disk", run, requests, used)
		}
		must(t, c.Close())
	}
}

func TestANameThatIsWrittenAgainHasNoneOfItsOldBytes(t *testing.T) {
	c := newCache(t, t.TempDir(), 8<<20)
	for i := range uint64(4) {
		r := newRemote(t, "a", noise(i, 1<<20))
		if i >= 2 {
			r.Seal, r.Digest = layer.Seal{}, fmt.Sprint(i)
		}
		open(t, c, r).scan(t, 64<<10)
	}
}

func scribble(path string) error {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	info, err := f.Stat()
	for off := int64(7); err == nil && off < info.Size(); off += 1 + info.Size()/300 {
		_, err = f.WriteAt([]byte("damage"), min(off, info.Size()-6))
	}
	return errors.Join(err, f.Close())
}

func TestHarmToItsFilesIsOnlyMisses(t *testing.T) {
	for name, harm := range map[string]func(dir string) error{
		"all deleted":        os.RemoveAll,
		"chunks deleted":     func(dir string) error { return os.Remove(dir + "/chunks") },
		"index deleted":      func(dir string) error { return os.Remove(dir + "/index") },
		"chunks cut":         func(dir string) error { return os.Truncate(dir+"/chunks", 1<<20+100) },
		"index cut":          func(dir string) error { return os.Truncate(dir+"/index", 1000) },
		"chunks overwritten": func(dir string) error { return scribble(dir + "/chunks") },
		"index overwritten":  func(dir string) error { return scribble(dir + "/index") },
	} {
		for _, running := range []bool{true, false} {
			t.Run(fmt.Sprint(name, ", running ", running), func(t *testing.T) {
				dir := filepath.Join(t.TempDir(), "cache")
				c := newCache(t, dir, 4<<20)
				r := open(t, c, newRemote(t, "a", noise(1, 2<<20)))
				r.scan(t, 64<<10)
				r.scan(t, 64<<10)
				r.settle()
				if !running {
					must(t, c.Close())
				}
				must(t, harm(dir))
				if !running {
					c = newCache(t, dir, 4<<20)
					r = open(t, c, r.remote)
				} else if name != "chunks overwritten" { // which shows only at the next check
					r.scan(t, 4<<10)
				}
				for range trustEpochs {
					c.nextEpoch()
				}
				r.scan(t, 4<<10)
				r.settle()
				wantRequests(t, c, 0, "reading it once more", func() { r.scan(t, 4<<10) })
				if used := onDisk(t, dir); used < 2<<20 {
					t.Errorf("the directory has only %d bytes", used)
				}
			})
		}
	}
}

func TestAChunkThatSuitsItsEntryMustStillHaveItsSum(t *testing.T) {
	dir, r := t.TempDir(), newRemote(t, "a", noise(1, 1<<20))
	c := newCache(t, dir, 4<<20)
	opened := open(t, c, r)
	opened.Locate(layer.Range{Offset: 5 * chunkSize, Length: 1}, func(src layer.Source, at layer.Range) {
		c.keep([]key{src.(*chunks).key(at.Offset / chunkSize)}, noise(2, chunkSize), forSelf)
	})
	must(t, c.Close())
	open(t, newCache(t, dir, 4<<20), r).scan(t, 4<<10)
}

func TestAFullDiskIsOnlyMisses(t *testing.T) {
	dir := t.TempDir()
	if err := unix.Mount("small", dir, "tmpfs", 0, "size=4m"); err != nil {
		t.Skipf("mounting a small filesystem needs root: %v", err)
	}
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	must(t, os.WriteFile(dir+"/ballast", make([]byte, 7<<19), 0o600))
	c := newCache(t, dir+"/cache", 64<<20)
	r := open(t, c, newRemote(t, "a", noise(1, 2<<20)))
	for _, step := range []int{1 << 20, 20 << 10} {
		r.scan(t, step)
		if r.settle(); !c.resting.Load() {
			t.Fatal("the disk did not fill")
		}
		c.nextEpoch()
	}
	must(t, os.Remove(dir+"/ballast"))
	r.scan(t, 20<<10)
	r.settle()
	wantRequests(t, c, 0, "reading with room again", func() { r.scan(t, 20<<10) })
}

func TestADirectoryThatWillNotDoIsOnlyMisses(t *testing.T) {
	dir, r := t.TempDir(), newRemote(t, "a", noise(1, 1<<20))
	first := newCache(t, dir, 4<<20)
	open(t, first, r).scan(t, 64<<10)
	for _, bad := range []string{dir, dir + "/index/below-a-file"} {
		c := newCache(t, bad, 1<<20)
		if open(t, c, r).scan(t, 64<<10); c.Stats().Used != 0 {
			t.Errorf("a second cache uses %s", bad)
		}
	}
	wantRequests(t, first, 0, "the first cache", func() { open(t, first, r).scan(t, 64<<10) })
}

// ReadCached puts together what PassCached gives.
func (r reader) ReadCached(p []byte, off int64) bool {
	return r.PassCached(make([]byte, len(p)), off, func(pieces [][]byte) (err error) {
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		defer func() {
			if recover() != nil {
				err = unix.EFAULT
			}
		}()
		copy(p, bytes.Join(pieces, nil))
		return nil
	})
}

func TestLentBytesThatChangeAreDisowned(t *testing.T) {
	c := newCache(t, t.TempDir(), 4<<20)
	r := open(t, c, newRemote(t, "a", noise(1, 1<<20)))
	r.scan(t, 64<<10)
	r.settle()
	r.scan(t, 64<<10)
	for _, evict := range []bool{false, true} {
		buf := make([]byte, 256<<10)
		stood := r.PassCached(buf, 0, func(pieces [][]byte) error {
			if !bytes.Equal(bytes.Join(pieces, nil), r.want[:len(buf)]) || bytes.Equal(buf, r.want[:len(buf)]) {
				t.Error("the bytes are wrong, or were copied")
			}
			if evict {
				c.Evict(r.Name)
			}
			return nil
		})
		if stood == evict {
			t.Errorf("with eviction %v the read gave %v", evict, stood)
		}
	}
}

func TestReadCachedNeverWaits(t *testing.T) {
	c := newCache(t, t.TempDir(), 4<<20)
	if !c.slab.Load().noWait {
		t.Skip("the filesystem cannot refuse a read that would wait")
	}
	r := open(t, c, newRemote(t, "a", noise(1, 1<<20)))
	must(t, r.try(t, 0, 100<<10))
	_, resume := r.stall()
	defer resume()
	for range 2 {
		p := make([]byte, 100<<10)
		if !r.ReadCached(p, 0) || !bytes.Equal(p, r.want[:len(p)]) {
			t.Error("what was just read is not at hand")
		}
		if r.ReadCached(p, 90<<10) || r.ReadCached(p[:1], 900<<10) || r.ReadCached(p, 1<<20-1) {
			t.Error("what was never fetched is at hand")
		}
		c.nextEpoch()
	}
}

// TestModel reads at random through a small cache, beside all that can happen to it.
func TestModel(t *testing.T) {
	const size, limit = 1 << 20, 1 << 20
	dir := filepath.Join(t.TempDir(), "cache")
	c := newCache(t, dir, limit)
	var readers []reader
	for i := range uint64(4) {
		r := newRemote(t, fmt.Sprint(i), noise(i, size))
		if i == 0 {
			r.Seal = layer.Seal{}
		}
		readers = append(readers, open(t, c, r))
		r.set(unreliable(i))
	}
	var workers sync.WaitGroup
	for seed := range uint64(8) {
		workers.Go(func() {
			random, good := rand.New(rand.NewPCG(seed, 0)), 0
			const steps = 1500
			for range steps {
				r, n := readers[random.IntN(len(readers))], 1+random.IntN(1<<random.IntN(18))
				off := random.IntN(size>>random.IntN(3) - n)
				switch choice := random.IntN(400); {
				case choice == 0:
					_ = os.RemoveAll(dir) // it fails if the cache is quicker to make a file
				case choice < 5:
					c.Evict(r.Name)
				case choice < 10:
					c.nextEpoch()
				case choice < 15:
					c.Prefetch(t.Context(), r.Stack, []layer.Range{{Offset: int64(off), Length: int64(n)}})
				case choice < 100:
					if p := make([]byte, n); r.ReadCached(p, int64(off)) && !bytes.Equal(p, r.want[off:off+n]) {
						t.Errorf("the %d cached bytes at %d of %s are wrong", n, off, r.Name)
					}
				case r.try(t, off, n) == nil:
					good++
				}
				if used := c.Stats().Used; used > limit {
					t.Errorf("%d bytes are used", used)
				}
			}
			if good < steps/2 {
				t.Errorf("only %d reads succeeded", good)
			}
		})
	}
	workers.Wait()
	if c.Stats().Hits < 1000 {
		t.Errorf("the cache was hardly used: %+v", c.Stats())
	}
	for _, r := range readers {
		r.set(nil)
		r.settle()
		r.scan(t, 64<<10)
	}
}
