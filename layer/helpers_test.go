package layer

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func seeded(seed uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, 0)) }

// content returns n bytes in runs of zeros, of text and of noise.
func content(rng *rand.Rand, n int) []byte {
	b := make([]byte, n)
	for rest := b; len(rest) > 0; {
		run := rest[:min(len(rest), 1+rng.IntN(3*pageSize))]
		mask := []byte{0, 3, 255}[rng.IntN(3)]
		for i := range run {
			run[i] = byte(rng.Uint32()) & mask
		}
		rest = rest[len(run):]
	}
	return b
}

// flat is a layer in memory. Its data must be zero wherever it stores nothing.
type flat struct {
	*bytes.Reader
	extents []Extent
}

func (f flat) Extents() []Extent { return f.extents }

func full(data []byte) flat {
	return flat{bytes.NewReader(data), []Extent{{Length: int64(len(data))}}}
}

// sample is a small layer with data, a gap and a zeroed range, and its bytes.
func sample() (Layer, []byte) {
	data := content(seeded(1), 8*pageSize)
	clear(data[2*pageSize+sectorSize : 5*pageSize])
	return flat{bytes.NewReader(data), []Extent{
		{Offset: 0, Length: 2*pageSize + sectorSize},
		{Offset: 4 * pageSize, Length: pageSize, Zero: true},
		{Offset: 5 * pageSize, Length: 3 * pageSize},
	}}, data
}

func packed(tb testing.TB, l Layer) []byte {
	var b bytes.Buffer
	check(Pack(tb.Context(), &b, l))
	return b.Bytes()
}

func openBytes(b []byte) (Layer, error) { return Open(bytes.NewReader(b), int64(len(b))) }

func openFile(tb testing.TB, path string) Layer {
	f := must(os.Open(path))
	tb.Cleanup(func() { f.Close() })
	return must(Open(f, must(f.Stat()).Size()))
}

// unzipped is the LSMT file in a ZFile.
func unzipped(b []byte) []byte {
	z := must(openZFile(bytes.NewReader(b), int64(len(b))))
	return read(z, 0, z.size)
}

// read starts from a dirty buffer, so that bytes left unwritten show.
func read(r io.ReaderAt, off, n int64) []byte {
	p := bytes.Repeat([]byte{0xee}, int(n))
	check(readFull(r, p, off))
	return p
}

func wantBytes(tb testing.TB, r io.ReaderAt, off int64, want []byte) {
	tb.Helper()
	got := read(r, off, int64(len(want)))
	if bytes.Equal(got, want) {
		return
	}
	for i := range want {
		if got[i] != want[i] {
			tb.Fatalf("%T: byte %d is %#x, want %#x", r, off+int64(i), got[i], want[i])
		}
	}
}

func newVolume(tb testing.TB, lower *Stack, quota int64) (v *Volume, dir string) {
	dir = tb.TempDir()
	v = must(NewVolume(lower, filepath.Join(dir, "head"), quota))
	tb.Cleanup(func() { check(v.Close()) })
	return v, dir
}

func cut(tb testing.TB, v *Volume, path string) *Handle {
	h := must(v.Cut(path))
	if h != nil {
		tb.Cleanup(func() { check(h.Close()) })
	}
	return h
}

// hooked calls before ahead of each read, and fails with its error.
type hooked struct {
	Layer
	before func() error
}

func (h hooked) ReadAt(p []byte, off int64) (int, error) {
	if err := h.before(); err != nil {
		return 0, err
	}
	return h.Layer.ReadAt(p, off)
}

// stalled returns l with reads that announce themselves, then wait for release to close.
func stalled(l Layer) (_ Layer, entered, release chan struct{}) {
	entered, release = make(chan struct{}, 16), make(chan struct{})
	return hooked{l, func() error {
		entered <- struct{}{}
		<-release
		return nil
	}}, entered, release
}

type closeCount struct{ atomic.Int32 }

func (c *closeCount) Close() error {
	c.Add(1)
	return nil
}
