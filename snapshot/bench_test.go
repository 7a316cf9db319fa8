package snapshot

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/format"
	"agentenv/repo"
	"agentenv/storage"
)

var manyNames = flag.Int("names", 100_000, "images in BenchmarkLargeRepository's large case")

// fill writes images straight into a repository's directory, unsynced. Each has a layer of its own over a common one.
func fill(b *testing.B, dir string, count int) {
	put := func(kind repo.Kind, name string, v any) {
		data, err := format.Seal(v)
		if v == nil {
			data, err = nil, nil
		}
		must(b, errors.Join(err, os.WriteFile(filepath.Join(dir, string(kind), name), data, 0o600)))
	}
	facts := layerFacts{Stored: storage.Stored{Info: repo.Info{Size: 1}}}
	put(repo.Layers, "common", nil)
	for i := range count {
		id := fmt.Sprintf("%020d", i)
		record := tag{Pointer{Snapshot: id}}
		body, _ := json.Marshal(record)
		put(repo.Layers, id, nil)
		put(repo.Manifests, manifestName(id), document{
			Version: formatVersion, Manifest: Manifest{ID: id, Disk: []string{"common", id}}, Layers: map[string]layerFacts{"common": facts, id: facts},
		})
		put(repo.Images, id+".json", shelved{Version: formatVersion, Pointers: record.Pointers(), Body: body})
	}
}

// BenchmarkLargeRepository shows what grows with the number of images, beside a repository of a hundred.
func BenchmarkLargeRepository(b *testing.B) {
	for _, count := range []int{100, *manyNames} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			dir := b.TempDir()
			r, err := repo.Open(b.Context(), repo.Config{Dir: dir, Owner: "here"})
			must(b, err)
			fill(b, dir, count)
			unix.Sync()
			timed := func(unit string, times int, fn func(int)) {
				start := time.Now()
				for i := range times {
					fn(i)
				}
				b.ReportMetric(time.Since(start).Seconds()*1000/float64(times), unit)
			}
			memory := func() (m runtime.MemStats) {
				runtime.GC()
				runtime.ReadMemStats(&m)
				return m
			}

			var s *Store
			timed("ms/start", 1, func(int) {
				s, err = Open(Config{Repo: r, Layers: &layers{}, Staged: b.TempDir(), Node: "here", Tokens: new(token)})
				must(b, err)
				s.collecting <- struct{}{} // it is timed by itself
				must(b, s.Sweep())
			})
			defer s.Close()
			shelf := SharedShelf[tag](s, repo.Images)
			timed("ms/first-use", 100, func(i int) {
				_, snap, err := shelf.Hold(fmt.Sprintf("%020d", i*(count/100)), func(t tag) string { return t.Snapshot })
				must(b, err)
				snap.Release()
			})
			b.ReportMetric(float64(memory().HeapAlloc)/(1<<20), "MiB-in-use")
			s.stop()
			s.upkeep.Wait()
			<-s.collecting
			timed("ms/collection", 1, func(int) {
				_, err := s.collect(b.Context())
				must(b, err)
			})
			b.ReportMetric(float64(memory().HeapSys)/(1<<20), "MiB-at-peak")
			b.ReportMetric(0, "ns/op")
		})
	}
}
