package layer

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"
)

const benchSize = 32 << 20

// benchData is pages of which half is noise and half repeats.
func benchData() []byte {
	rng, data := seeded(5), make([]byte, benchSize)
	for off := 0; off < len(data); off += 64 {
		for i := 0; i < 32; i += 8 {
			le.PutUint64(data[off+i:], rng.Uint64())
		}
	}
	return data
}

func benchFile(b *testing.B, data []byte) *os.File {
	f := must(os.Create(filepath.Join(b.TempDir(), "file")))
	b.Cleanup(func() { f.Close() })
	must(f.Write(data))
	return f
}

// benchIO times op at random aligned offsets.
func benchIO(b *testing.B, name string, n int64, op func([]byte, int64) (int, error)) {
	b.Run(fmt.Sprintf("%dKiB/%s", n>>10, name), func(b *testing.B) {
		rng, p := seeded(6), make([]byte, n)
		b.SetBytes(n)
		b.ReportAllocs()
		for b.Loop() {
			must(op(p, n*rng.Int64N(benchSize/n)))
		}
	})
}

// scatter returns layers that each map some random pages of data.
func scatter(data []byte, depth int) []Layer {
	rng, layers := seeded(7), make([]Layer, depth)
	for i := range layers {
		l := full(data)
		l.extents = nil
		for off := int64(0); off < benchSize; off += pageSize * (2 + rng.Int64N(16)) {
			l.extents = append(l.extents, Extent{Offset: off, Length: pageSize})
		}
		layers[i] = l
	}
	return layers
}

func BenchmarkRead(b *testing.B) {
	data := benchData()
	plain := benchFile(b, data)
	staged := NewStack(benchSize, NewHandle(must(OpenSparse(plain)), nil))
	lz4 := NewStack(benchSize, NewHandle(openFile(b, benchFile(b, packed(b, full(data))).Name()), nil))
	v, _ := newVolume(b, lz4, 0)
	must(v.WriteAt(data, 0))
	for _, n := range []int64{4 << 10, 32 << 10, 1 << 20} {
		benchIO(b, "pread", n, plain.ReadAt)
		benchIO(b, "staged", n, staged.ReadAt)
		benchIO(b, "packed", n, lz4.ReadAt)
		benchIO(b, "head", n, v.ReadAt)
	}
}

func BenchmarkWrite(b *testing.B) {
	plain := benchFile(b, nil)
	v, _ := newVolume(b, NewStack(benchSize), 0)
	benchIO(b, "pwrite", pageSize, plain.WriteAt)
	benchIO(b, "head", pageSize, v.WriteAt)
}

func BenchmarkPack(b *testing.B) {
	l := must(OpenSparse(benchFile(b, benchData())))
	b.SetBytes(benchSize)
	b.ReportAllocs()
	for b.Loop() {
		check(Pack(b.Context(), io.Discard, l))
	}
}

func BenchmarkNewStack(b *testing.B) {
	layers := scatter(make([]byte, benchSize), 256)
	for b.Loop() {
		NewStack(benchSize, layers...)
	}
}

func BenchmarkCut(b *testing.B) {
	const ranges = 1000
	v, dir := newVolume(b, NewStack(benchSize), 0)
	path := filepath.Join(dir, "sealed")
	for b.Loop() {
		b.StopTimer()
		for i := range int64(ranges) {
			must(v.WriteAt(zeroPage[:], 2*i*pageSize))
		}
		b.StartTimer()
		h := must(v.Cut(path))
		b.StopTimer()
		check(h.Close())
		check(os.Remove(path))
		b.StartTimer()
	}
}
