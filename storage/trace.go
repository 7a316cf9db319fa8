package storage

import (
	"errors"
	"maps"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"agentenv/internal/format"
	"agentenv/layer"
)

const (
	traceVersion = 1
	tracePage    = 4096

	maxTracePages = 256 << 20 / tracePage
	maxTraceRuns  = 1 << 15
	maxTraceBytes = 1 << 20 // as it is stored
)

// trace is the pages of a stack that a start read, in the order of their first reading.
// It is only ever a hint.
type trace struct {
	Version int        `json:"version"`
	Runs    [][2]int64 `json:"runs"` // the first page, and how many
}

func parseTrace(data []byte) (t trace, err error) {
	if len(data) > maxTraceBytes {
		return trace{}, errors.New("it is too large")
	}
	if err := format.Open(data, traceVersion, &t); err != nil {
		return trace{}, err
	}
	room := int64(maxTracePages)
	for i, run := range t.Runs {
		if i == maxTraceRuns || run[0] < 0 || run[0] >= 1<<40 || run[1] <= 0 || run[1] > room {
			return trace{}, errors.New("its pages are out of range")
		}
		room -= run[1]
	}
	return t, nil
}

func (t trace) ranges() []layer.Range {
	ranges := make([]layer.Range, len(t.Runs))
	for i, run := range t.Runs {
		ranges[i] = layer.Range{Offset: run[0] * tracePage, Length: run[1] * tracePage}
	}
	return ranges
}

// pageSet has a bit for each page, 64 to an entry.
type pageSet map[int64]uint64

// add reports whether the page is new.
func (s pageSet) add(page int64) bool {
	old, bit := s[page/64], uint64(1)<<(page%64)
	s[page/64] = old | bit
	return old&bit == 0
}

// without counts the pages that other lacks.
func (s pageSet) without(other pageSet) (n int) {
	for at, word := range s {
		n += bits.OnesCount64(word &^ other[at])
	}
	return n
}

func (t trace) pages() pageSet {
	s := pageSet{}
	for _, run := range t.Runs {
		for page := range run[1] {
			s.add(run[0] + page)
		}
	}
	return s
}

// recorder makes a trace of the reads that it is shown. It is safe for concurrent use.
type recorder struct {
	// progress counts new pages for all the stacks of a start, since a guest that is
	// waiting for its memory reads nothing of its disk, and has not finished with it.
	progress *atomic.Int64

	mu    sync.Mutex
	runs  [][2]int64
	seen  pageSet
	count int
}

func newRecorder(progress *atomic.Int64) *recorder {
	return &recorder{progress: progress, seen: pageSet{}}
}

func (r *recorder) see(read layer.Range) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for page := read.Offset / tracePage; page*tracePage < read.Offset+read.Length; page++ {
		if r.count == maxTracePages || len(r.runs) == maxTraceRuns {
			break
		}
		if !r.seen.add(page) {
			continue
		}
		if n := len(r.runs) - 1; n >= 0 && r.runs[n][0]+r.runs[n][1] == page {
			r.runs[n][1]++
		} else {
			r.runs = append(r.runs, [2]int64{page, 1})
		}
		r.count++
		r.progress.Add(1)
	}
}

func (r *recorder) soFar() trace {
	r.mu.Lock()
	defer r.mu.Unlock()
	return trace{traceVersion, slices.Clone(r.runs)}
}

// improve returns what has been recorded, if old lacks enough of it to be worth replacing.
// A start that was cut short has little that old lacks, and so leaves it alone.
func (r *recorder) improve(old trace) (_ trace, better bool) {
	r.mu.Lock()
	t, seen, count := trace{traceVersion, slices.Clone(r.runs)}, maps.Clone(r.seen), r.count
	r.mu.Unlock()
	known := old.pages()
	return t, 16*seen.without(known) > max(count, known.without(nil))
}
