package layer

import (
	"bytes"
	"context"
	"fmt"
	"io"
)

// zeroPage is never written.
var zeroPage [pageSize]byte

// Pack writes l to w as LSMT inside an lz4 ZFile. The result maps exactly the
// ranges that l maps, and is the same every time. Beyond a few buffers, Pack
// holds only the index and six bytes for each page stored.
//
// Pages of zeros become zeroed records. overlaybd's own reader loads at most a
// million records, so where more would be needed, zeros are compressed like
// other data instead. Only a layer with more extents than that is beyond it.
func Pack(ctx context.Context, w io.Writer, l Layer) error {
	_, err := PackAndKeep(ctx, w, l, nil)
	return err
}

// Packed is the end of what was packed, and the seal on it.
type Packed struct {
	Seal
	Tail []byte
}

// ChunkFunc is given a chunk's number, sum and bytes, which it must not retain.
type ChunkFunc func(chunk int64, sum, data []byte)

// PackAndKeep is Pack for a caller that will read the result. keep, unless nil, gets each chunk in order.
func PackAndKeep(ctx context.Context, w io.Writer, l Layer, keep ChunkFunc) (Packed, error) {
	packed, err := pack(ctx, w, l, keep, roundDown(upstreamRecords, recordsPerPage))
	if err != nil {
		return Packed{}, fmt.Errorf("pack layer: %w", err)
	}
	return packed, nil
}

// pack aims for an index of no more than budget records.
func pack(ctx context.Context, w io.Writer, l Layer, keep ChunkFunc, budget int64) (Packed, error) {
	size, extents := l.Size(), l.Extents()
	needed, err := checkExtents(size, extents)
	if err != nil {
		return Packed{}, err
	}
	out, err := newZWriter(w, keep)
	if err != nil {
		return Packed{}, err
	}
	defer out.wait()
	p := packer{src: l, out: out, spare: budget - needed}
	if p.spare < 0 { // the aim cannot be met, so only keep the index from growing much
		p.spare = min(budget, maxRecords-needed)
	}
	if _, err := out.Write(lsmtHeader(size)); err != nil {
		return Packed{}, err
	}
	for _, e := range extents {
		if err := p.addExtent(ctx, e); err != nil {
			return Packed{}, err
		}
	}
	out.startTail()
	if err := writeIndex(out, out.size, size, p.spans); err != nil {
		return Packed{}, err
	}
	if err := ctx.Err(); err != nil {
		return Packed{}, err
	}
	return out.finish()
}

// checkExtents holds a layer to its contract, and counts the records it needs as it is.
func checkExtents(size int64, extents []Extent) (records int64, err error) {
	if size < 0 || size > maxVirtualSize {
		return 0, fmt.Errorf("virtual size %d is out of range", size)
	}
	var end int64
	for _, e := range extents {
		if e.Offset < end || e.Length <= 0 || e.Length > size-e.Offset || (e.Offset|e.Length)%sectorSize != 0 {
			return 0, fmt.Errorf("extent of %d bytes at %d is out of order, out of range or not whole sectors", e.Length, e.Offset)
		}
		end = e.Offset + e.Length
		records += recordsFor(e.Length)
	}
	if records > maxRecords {
		return 0, fmt.Errorf("index of %d records is over the limit of %d", records, maxRecords)
	}
	return records, nil
}

// packer copies a layer's data and builds its index.
type packer struct {
	src   Layer
	out   *zWriter
	buf   []byte
	spans []span
	spare int64 // records that may still be spent on cutting zeros out of data
}

func (p *packer) addExtent(ctx context.Context, e Extent) error {
	end := e.Offset + e.Length
	if e.Zero {
		p.spans = appendSpan(p.spans, span{off: e.Offset, end: end, pos: noPos, zero: true})
		return nil
	}
	// A page that is one block of the ZFile is read with one decode and no copy.
	if roundUp(e.Offset, pageSize)+pageSize <= end {
		if _, err := p.out.Write(zeroPage[:(e.Offset-p.out.size)&(pageSize-1)]); err != nil {
			return err
		}
	}
	for off := e.Offset; off < end; {
		if err := ctx.Err(); err != nil {
			return err
		}
		n := min(end, roundDown(off, pageSize)+batchSize) - off
		if int64(len(p.buf)) < n {
			p.buf = make([]byte, min(2*n, batchSize))
		}
		if err := readFull(p.src, p.buf[:n], off); err != nil {
			return err
		}
		if err := p.addData(p.buf[:n], off, e); err != nil {
			return err
		}
		off += n
	}
	return nil
}

// addData takes data, which is part of e, a page at a time.
func (p *packer) addData(data []byte, off int64, e Extent) error {
	for len(data) > 0 {
		page := data[:min(int64(len(data)), pageSize-off%pageSize)]
		s := span{off: off, end: off + int64(len(page)), pos: noPos}
		if s.zero = bytes.Equal(page, zeroPage[:]) && p.affordZeros(off, e); !s.zero {
			s.pos = p.out.size
			if _, err := p.out.Write(page); err != nil {
				return err
			}
		}
		p.spans = appendSpan(p.spans, s)
		data, off = data[len(page):], s.end
	}
	return nil
}

// affordZeros reports whether the page at off may be left out of e, and pays for
// it. A run of zeros cuts e in at most two places, and each cut adds a record at most.
func (p *packer) affordZeros(off int64, e Extent) bool {
	var cuts int64
	switch {
	case e.Length == pageSize && off == e.Offset:
	case off == e.Offset:
		cuts = 1
	case !p.spans[len(p.spans)-1].zero:
		cuts = 2
	}
	if cuts > p.spare {
		return false
	}
	p.spare -= cuts
	return true
}
