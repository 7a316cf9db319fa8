package layer

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

// The model is a byte slice for each of a few windows on a large volume.
const (
	window    = 256 << 10
	modelSize = 256 << 30
)

var windows = [...]int64{0, 4<<30 - window/2, modelSize - window}

type image [len(windows)][]byte

func (m image) clone() image {
	for i := range m {
		m[i] = slices.Clone(m[i])
	}
	return m
}

// snapshot is a stack, and what it must go on reading as.
type snapshot struct {
	stack *Stack
	want  image
}

type model struct {
	t       *testing.T
	rng     *rand.Rand
	dir     string
	volume  *Volume
	want    image
	touched map[int64]bool // sectors, since the last cut
	cuts    []Layer
	history []snapshot
}

func TestModel(t *testing.T) {
	for seed := range uint64(4) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			m := &model{t: t, rng: seeded(seed), touched: map[int64]bool{}}
			m.volume, m.dir = newVolume(t, NewStack(modelSize), 0)
			for i := range m.want {
				m.want[i] = make([]byte, window)
			}
			m.history = []snapshot{{NewStack(modelSize), m.want.clone()}}
			steps := []func(){m.cut, m.replace, m.restore, m.readOld}
			for _, common := range []func(){m.write, m.write, m.zero, m.read} {
				steps = append(steps, slices.Repeat([]func(){common}, 6)...)
			}
			for range 800 {
				steps[m.rng.IntN(len(steps))]()
			}
			m.cut()
			m.verify(must(openBytes(packed(t, NewStack(modelSize, m.cuts...)))), m.want)
			for _, s := range m.history {
				m.verify(s.stack, s.want)
			}
		})
	}
}

// pick chooses a range of a window, aligned to bytes, sectors or pages.
func (m *model) pick() (w int, off, n int64) {
	unit := []int64{1, sectorSize, pageSize}[m.rng.IntN(3)]
	off = roundDown(m.rng.Int64N(window), unit)
	n = min(window-off, roundUp(1+m.rng.Int64N(1<<(6+m.rng.IntN(11))), unit))
	return m.rng.IntN(len(windows)), off, n
}

func (m *model) touch(off, n int64) {
	for s := off / sectorSize; s < divUp(off+n, sectorSize); s++ {
		m.touched[s] = true
	}
}

func (m *model) write() {
	w, off, n := m.pick()
	data := content(m.rng, int(n))
	must(m.volume.WriteAt(data, windows[w]+off))
	copy(m.want[w][off:], data)
	m.touch(windows[w]+off, n)
}

func (m *model) zero() {
	w, off, n := m.pick()
	check(m.volume.Zero(windows[w]+off, n))
	clear(m.want[w][off : off+n])
	m.touch(windows[w]+off, n)
}

func (m *model) read() {
	w, off, n := m.pick()
	wantBytes(m.t, m.volume, windows[w]+off, m.want[w][off:off+n])
}

func (m *model) readOld() {
	s := m.history[m.rng.IntN(len(m.history))]
	for range 20 {
		w, off, n := m.pick()
		wantBytes(m.t, s.stack, windows[w]+off, s.want[w][off:off+n])
	}
}

func (m *model) verify(l Layer, want image) {
	for w, base := range windows {
		wantBytes(m.t, l, base, want[w])
	}
}

// mapsTouched checks that l maps the sectors written since the last cut and no others.
func (m *model) mapsTouched(l Layer) {
	must(checkExtents(l.Size(), l.Extents()))
	var sectors int
	for _, e := range l.Extents() {
		for off := e.Offset; off < e.Offset+e.Length; off += sectorSize {
			if sectors++; !m.touched[off/sectorSize] {
				m.t.Fatalf("offset %d is mapped but was not written", off)
			}
		}
	}
	if sectors != len(m.touched) {
		m.t.Fatalf("%d sectors are mapped, %d were written", sectors, len(m.touched))
	}
}

func (m *model) sealedPath(i int) string { return filepath.Join(m.dir, fmt.Sprint("sealed", i)) }

func (m *model) cut() {
	path := m.sealedPath(len(m.cuts))
	h := cut(m.t, m.volume, path)
	if (h == nil) != (len(m.touched) == 0) {
		m.t.Fatalf("cut gave %v after %d sectors were written", h, len(m.touched))
	}
	if h == nil {
		return
	}
	below := m.history[len(m.history)-1].stack
	for _, l := range []Layer{h, openFile(m.t, path), must(openBytes(packed(m.t, h)))} {
		m.mapsTouched(l)
		m.verify(NewStack(modelSize, below, l), m.want)
	}
	clear(m.touched)
	m.cuts = append(m.cuts, h)
	m.history = append(m.history, snapshot{NewStack(modelSize, below, h), m.want.clone()})
}

func (m *model) replace() {
	if len(m.cuts) == 0 {
		return
	}
	i := m.rng.IntN(len(m.cuts))
	h := m.cuts[i].(*Handle)
	check(h.Replace(must(openBytes(packed(m.t, h))), nil))
	check(os.RemoveAll(m.sealedPath(i)))
}

// restore carries on in a new volume over all the cuts.
func (m *model) restore() {
	m.cut()
	check(m.volume.Close())
	m.volume, _ = newVolume(m.t, NewStack(modelSize, m.cuts...), 0)
}

func TestDeepStackOfUnevenLayers(t *testing.T) {
	const size = 64 * pageSize
	rng := seeded(2)
	want := make([]byte, 2*size)
	var layers []Layer
	for range 300 {
		off, n := sectorSize*rng.Int64N(size/sectorSize), sectorSize*(1+rng.Int64N(16))
		e := Extent{Offset: off, Length: n, Zero: rng.IntN(4) == 0}
		data := make([]byte, off+n) // mostly shorter than the stack, sometimes longer
		if !e.Zero {
			copy(data[off:], content(rng, int(n)))
		}
		copy(want[off:], data[off:])
		layers = append(layers, flat{bytes.NewReader(data), []Extent{e}})
	}
	s := NewStack(size, layers...)
	must(checkExtents(size, s.Extents()))
	wantBytes(t, s, 0, want[:size])
	wantBytes(t, NewStack(size, NewStack(size, layers[:100]...), NewStack(size, layers[100:]...)), 0, want[:size])

	clear(want[size:])
	wantBytes(t, NewStack(2*size, s), 0, want)
}
