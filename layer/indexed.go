package layer

import (
	"io"
	"sync"
)

// indexed is a layer made of one file and a list of where its ranges are stored.
type indexed struct {
	file    io.ReaderAt
	source  Source // if set, it stands in for file
	size    int64
	spans   []span
	extents func() []Extent
}

func newIndexed(file io.ReaderAt, size int64, spans []span) *indexed {
	extents := sync.OnceValue(func() []Extent { return extentsOf(spans) })
	return &indexed{file: file, size: size, spans: spans, extents: extents}
}

func (l *indexed) Size() int64       { return l.size }
func (l *indexed) Extents() []Extent { return l.extents() }

func (l *indexed) ReadAt(p []byte, off int64) (int, error) {
	return readWithin(l.size, p, off, func(p []byte, off int64) error { return l.read(p, off, Access{}) })
}

func (l *indexed) readStored(p []byte, pos int64, a Access) error {
	if l.source != nil {
		return l.source.Read(p, pos, a)
	}
	return plain{l.file}.read(p, pos, a)
}

func (l *indexed) locate(off, end int64, visit func(Source, Range)) {
	for _, s := range overlapping(l.spans, off, end) {
		if s = s.clip(off, end); !s.zero && l.source != nil {
			visit(l.source, Range{s.pos, s.len()})
		}
	}
}

func (l *indexed) read(p []byte, off int64, a Access) error {
	end := off + int64(len(p))
	done := off
	for spans := overlapping(l.spans, off, end); len(spans) > 0; {
		if spans[0].zero {
			spans = spans[1:]
			continue
		}
		first := spans[0].clip(off, end)
		n, stored := storedRun(spans, off, end)
		clear(p[done-off : first.off-off])
		done = min(spans[n-1].end, end)
		run := p[first.off-off : done-off]
		access := a
		if stored < int64(len(run)) {
			access.Loan = nil // the bytes have yet to be spread
		}
		if err := l.readStored(run[:stored], first.pos, access); err != nil {
			return err
		}
		spread(run, first.off, spans[:n], stored)
		spans = spans[n:]
	}
	clear(p[done-off:])
	return nil
}

// storedRun counts the leading spans whose data within [off, end) is one run in
// the file, whatever zeros lie between them, and gives the length of that run.
func storedRun(spans []span, off, end int64) (n int, stored int64) {
	start := spans[0].clip(off, end).pos
	for i, s := range spans {
		if s.zero {
			continue
		}
		if s = s.clip(off, end); s.pos != start+stored {
			break
		}
		n, stored = i+1, stored+s.len()
	}
	return n, stored
}

// spread moves the data of spans, which is packed into p[:stored], to its places
// in p, and clears what lies between. p[0] is at the virtual offset off.
func spread(p []byte, off int64, spans []span, stored int64) {
	// Working backwards, data only lands on bytes that have been moved already.
	for i := len(spans) - 1; stored < int64(len(p)); i-- {
		if spans[i].zero {
			continue
		}
		s := spans[i].clip(off, off+int64(len(p)))
		stored -= s.len()
		copy(p[s.off-off:s.end-off], p[stored:])
		clear(p[s.end-off:])
		p = p[:s.off-off]
	}
}
