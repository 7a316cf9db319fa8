package layer

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"

	"agentenv/internal/format"
)

// An LSMT file is a header, data, an index of records and a trailer. The header
// and the trailer are two frames of one layout, and the trailer is the one to trust.
const (
	lsmtMagic = "LSMT\x00\x01\x02\x00\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a"

	lsmtVersion    = 1
	lsmtFrameSize  = 4096
	lsmtStructSize = 390

	// Byte offsets in a frame.
	lsmtAtStructSize = 24
	lsmtAtFlags      = 28
	lsmtAtIndex      = 32
	lsmtAtCount      = 40
	lsmtAtSize       = 48
	lsmtAtUUID       = 56
	lsmtAtParent     = 93
	lsmtAtVersion    = 132

	// noUUID is spelled out, since overlaybd logs an error for a field that is blank.
	noUUID = "00000000-0000-0000-0000-000000000000"
)

// Flags that LSMT and ZFile frames have in common.
const (
	flagHeader = 1 << iota
	flagData
	flagSealed
)

// A record is two words that count in sectors: the virtual offset under the
// length, then the position in the file under the zeroed bit.
const (
	recordSize   = 16
	offsetBits   = 50
	offsetMask   = 1<<offsetBits - 1 // as an offset, it marks padding
	zeroedBit    = 1 << 55
	positionMask = zeroedBit - 1

	maxRecordLength = (1<<(64-offsetBits) - 1) * sectorSize
	maxVirtualSize  = offsetMask * sectorSize

	// recordsPerPage is the multiple to which an index is padded.
	recordsPerPage = pageSize / recordSize
	// upstreamRecords is the largest index that overlaybd's own reader loads.
	upstreamRecords = 1_000_000
	// maxRecords gives each page of 128 GiB a record of its own.
	maxRecords = 1 << 25
)

// ioChunk is how much of an index or a table is read or written at a time. They
// are checked as they arrive, so a false count never becomes an allocation.
const ioChunk = 256 << 10

var le = binary.LittleEndian

// readLSMT loads the virtual size and the index of the sealed layer that fills r.
func readLSMT(r io.ReaderAt, size int64) (int64, []span, error) {
	if size < 2*lsmtFrameSize {
		return 0, nil, corrupt("%d bytes are too few for an LSMT header and trailer", size)
	}
	trailerAt := size - lsmtFrameSize
	trailer, err := readLSMTFrame(r, trailerAt, "trailer", flagHeader|flagData|flagSealed, flagData|flagSealed)
	if err != nil {
		return 0, nil, err
	}
	indexAt, count, virtual := le.Uint64(trailer[lsmtAtIndex:]), le.Uint64(trailer[lsmtAtCount:]), le.Uint64(trailer[lsmtAtSize:])
	switch {
	case count > maxRecords:
		return 0, nil, corrupt("index of %d records is over the limit of %d", count, maxRecords)
	case indexAt < lsmtFrameSize || indexAt > uint64(trailerAt) || count*recordSize > uint64(trailerAt)-indexAt:
		return 0, nil, corrupt("index of %d records at %d is not between the header and the trailer", count, indexAt)
	case virtual > maxVirtualSize:
		return 0, nil, corrupt("virtual size %d is too large", virtual)
	}
	spans, err := readIndex(r, int64(indexAt), int64(count))
	if err != nil {
		return 0, nil, err
	}
	var end int64
	if len(spans) > 0 {
		end = spans[len(spans)-1].end
	}
	if virtual == 0 { // overlaybd lets a layer leave the size to others in its stack
		return end, spans, nil
	}
	if end > int64(virtual) {
		return 0, nil, corrupt("index reaches %d, past the virtual size %d", end, virtual)
	}
	return int64(virtual), spans, nil
}

// readLSMTFrame reads a frame whose flags, under mask, must equal want.
func readLSMTFrame(r io.ReaderAt, at int64, name string, mask, want uint32) ([]byte, error) {
	frame := make([]byte, lsmtFrameSize)
	if err := readFull(r, frame, at); err != nil {
		return nil, fmt.Errorf("LSMT %s: %w", name, err)
	}
	if !bytes.HasPrefix(frame, []byte(lsmtMagic)) {
		return nil, corrupt("no LSMT %s", name)
	}
	if err := format.Check(int(frame[lsmtAtVersion]), lsmtVersion); err != nil {
		return nil, fmt.Errorf("%w: LSMT %s: %w", ErrCorrupt, name, err)
	}
	if flags := le.Uint32(frame[lsmtAtFlags:]); flags&mask != want {
		return nil, corrupt("LSMT %s has flags %#x", name, flags)
	}
	return frame, nil
}

func readIndex(r io.ReaderAt, at, count int64) ([]span, error) {
	var spans []span
	var end, padding int64
	err := readEntries(r, at, count, recordSize, func(chunk []byte) error {
		for ; len(chunk) > 0; chunk = chunk[recordSize:] {
			s, ok := decodeRecord(chunk)
			switch {
			case !ok:
				if padding++; padding > upstreamRecords {
					return corrupt("over %d records are padding", upstreamRecords)
				}
				continue
			case s.off < end:
				return corrupt("record at %d is out of order or overlaps another", s.off)
			case !s.zero && (s.pos < lsmtFrameSize || s.pos > at-s.len()):
				return corrupt("record at %d points outside the data", s.off)
			}
			spans, end = appendSpan(spans, s), s.end
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("LSMT index: %w", err)
	}
	return spans, nil
}

// readEntries passes count entries of a fixed size to visit, some at a time.
func readEntries(r io.ReaderAt, at, count, size int64, visit func(chunk []byte) error) error {
	buf := make([]byte, min(count*size, ioChunk))
	for end := at + count*size; at < end; at += ioChunk {
		chunk := buf[:min(end-at, ioChunk)]
		if err := readFull(r, chunk, at); err != nil {
			return err
		}
		if err := visit(chunk); err != nil {
			return err
		}
	}
	return nil
}

// decodeRecord returns false for padding. A position too large for an int64 comes out negative.
func decodeRecord(b []byte) (span, bool) {
	virtual, stored := le.Uint64(b), le.Uint64(b[8:])
	off, length := int64(virtual&offsetMask), int64(virtual>>offsetBits)
	s := span{off: off * sectorSize, end: (off + length) * sectorSize, pos: noPos, zero: stored&zeroedBit != 0}
	if !s.zero {
		s.pos = int64(stored&positionMask) * sectorSize
	}
	return s, off != offsetMask && length != 0
}

// recordsFor is the number of records that a range of this length takes.
func recordsFor(length int64) int64 { return divUp(length, maxRecordLength) }

// lsmtFrame encodes a frame. It gives no UUIDs, so that equal layers have equal digests.
func lsmtFrame(flags uint32, indexAt, count, size int64) []byte {
	frame := make([]byte, lsmtFrameSize)
	copy(frame, lsmtMagic)
	le.PutUint32(frame[lsmtAtStructSize:], lsmtStructSize)
	le.PutUint32(frame[lsmtAtFlags:], flags)
	le.PutUint64(frame[lsmtAtIndex:], uint64(indexAt))
	le.PutUint64(frame[lsmtAtCount:], uint64(count))
	le.PutUint64(frame[lsmtAtSize:], uint64(size))
	copy(frame[lsmtAtUUID:], noUUID)
	copy(frame[lsmtAtParent:], noUUID)
	frame[lsmtAtVersion], frame[lsmtAtVersion+1] = lsmtVersion, 1
	return frame
}

func lsmtHeader(size int64) []byte { return lsmtFrame(flagHeader|flagData|flagSealed, 0, 0, size) }

// writeIndex ends a layer: w is at indexAt, and gets the index and the trailer.
func writeIndex(w io.Writer, indexAt, size int64, spans []span) error {
	var records int64
	for _, s := range spans {
		records += recordsFor(s.len())
	}
	count := roundUp(records, recordsPerPage)
	if count > maxRecords {
		return fmt.Errorf("index of %d records is over the limit of %d", count, maxRecords)
	}
	buf := make([]byte, 0, min(count*recordSize, ioChunk)+pageSize+lsmtFrameSize)
	for _, s := range spans {
		for off := s.off; off < s.end; off += maxRecordLength {
			if buf = appendRecord(buf, s.clip(off, off+maxRecordLength)); len(buf) < ioChunk {
				continue
			}
			if _, err := w.Write(buf); err != nil {
				return err
			}
			buf = buf[:0]
		}
	}
	for range count - records {
		buf = le.AppendUint64(le.AppendUint64(buf, offsetMask), 0)
	}
	_, err := w.Write(append(buf, lsmtFrame(flagData|flagSealed, indexAt, count, size)...))
	return err
}

func appendRecord(b []byte, s span) []byte {
	stored := uint64(s.pos / sectorSize)
	if s.zero { // overlaybd wants even these to point into the data
		stored = zeroedBit | lsmtFrameSize/sectorSize
	}
	b = le.AppendUint64(b, uint64(s.off/sectorSize)|uint64(s.len()/sectorSize)<<offsetBits)
	return le.AppendUint64(b, stored)
}
