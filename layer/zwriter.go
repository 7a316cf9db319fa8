package layer

import (
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync"

	"github.com/pierrec/lz4/v4"
)

const (
	batchSize = 256 * pageSize
	// maxCompressors leaves most of a large host to its guests.
	maxCompressors = 4
)

// zWriter streams an lz4 ZFile of one page a block. Batches of blocks are
// compressed in the background and written in order by the calling goroutine.
type zWriter struct {
	w     io.Writer
	size  int64 // uncompressed bytes accepted
	pos   int64 // bytes written to w
	table []byte
	ring  []batch
	next  int // the batch being filled; the one after it is the oldest

	sums   []byte
	chunks int64     // passed to keep
	keep   ChunkFunc // may be nil

	tailBlock int64 // the block with which the tail starts
	tail      []byte
}

// batch belongs to its compressor while done counts one.
type batch struct {
	done          sync.WaitGroup
	plain, stored []byte
	table, sums   []byte
	err           error
}

// newZWriter writes the header. The caller must end with wait, and before that
// with finish if all went well.
func newZWriter(w io.Writer, keep ChunkFunc) (*zWriter, error) {
	z := &zWriter{w: w, keep: keep, tailBlock: maxBlocks, ring: make([]batch, min(runtime.GOMAXPROCS(0), maxCompressors)+1)}
	return z, z.emit(zPackedFrame(flagHeader).encode())
}

func zPackedFrame(flags uint64) zFrame {
	return zFrame{flags: flags | flagData | zFlagDigests, blockSize: pageSize, algorithm: algorithmLZ4, blockCRCs: true}
}

func (z *zWriter) Write(p []byte) (int, error) {
	if z.size += int64(len(p)); z.size > maxBlocks*pageSize {
		return 0, fmt.Errorf("a layer stores at most %d bytes", maxBlocks*pageSize)
	}
	for rest := p; len(rest) > 0; {
		b := &z.ring[z.next]
		if b.plain == nil {
			b.plain = make([]byte, 0, batchSize)
		}
		n := min(len(rest), batchSize-len(b.plain))
		b.plain, rest = append(b.plain, rest[:n]...), rest[n:]
		if len(b.plain) < batchSize {
			break
		}
		if err := z.rotate(); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// rotate starts compressing the current batch, and writes the oldest to take its place.
func (z *zWriter) rotate() error {
	if b := &z.ring[z.next]; len(b.plain) > 0 {
		b.done.Go(b.compress)
	}
	z.next = (z.next + 1) % len(z.ring)
	b := &z.ring[z.next]
	b.done.Wait()
	if b.err != nil || len(b.plain) == 0 {
		return b.err
	}
	z.note(b)
	err := z.emit(b.stored)
	b.plain, b.stored, b.table, b.sums = b.plain[:0], b.stored[:0], b.table[:0], b.sums[:0]
	return err
}

// note takes from a batch what the end of the file and keep need.
func (z *zWriter) note(b *batch) {
	tail := b.stored
	for entry := range slices.Chunk(b.table, tableEntrySize) {
		if int64(len(z.table)) < z.tailBlock*tableEntrySize {
			tail = tail[le.Uint32(entry):]
		}
		z.table = append(z.table, entry...)
	}
	z.tail, z.sums = append(z.tail, tail...), append(z.sums, b.sums...)
	if z.keep == nil {
		return
	}
	for chunk := range slices.Chunk(b.plain, ChunkSize) {
		z.keep(z.chunks, z.sums[z.chunks*SumSize:][:SumSize], chunk)
		z.chunks++
	}
}

// startTail says that the tail begins with the next byte written.
func (z *zWriter) startTail() { z.tailBlock = z.size / pageSize }

func (b *batch) compress() {
	// With room for the worst case, lz4 encodes even what it cannot shrink.
	bound := lz4.CompressBlockBound(pageSize)
	if need := int(divUp(int64(len(b.plain)), pageSize)) * (bound + crcSize); cap(b.stored) < need {
		b.stored = make([]byte, 0, need)
	}
	for rest := b.plain; len(rest) > 0; {
		block := rest[:min(len(rest), pageSize)]
		dst := b.stored[len(b.stored):][:bound]
		n, err := lz4.CompressBlock(block, dst, nil)
		if err != nil {
			b.err = fmt.Errorf("compress: %w", err)
			return
		}
		b.stored = le.AppendUint32(b.stored[:len(b.stored)+n], checksum(blockCRCSeed, dst[:n]))
		b.table = le.AppendUint32(b.table, uint32(n+crcSize))
		rest = rest[len(block):]
	}
	for chunk := range slices.Chunk(b.plain, ChunkSize) {
		sum := sumOf(chunk)
		b.sums = append(b.sums, sum[:]...)
	}
}

// finish writes the remaining blocks, the table, the sums and the trailer.
func (z *zWriter) finish() (Packed, error) {
	for range z.ring {
		if err := z.rotate(); err != nil {
			return Packed{}, err
		}
	}
	trailer := zPackedFrame(flagSealed)
	trailer.tableAt = uint64(z.pos)
	trailer.blocks = uint64(len(z.table) / tableEntrySize)
	trailer.size = uint64(z.size)
	trailer.tableCRC = checksum(0, z.table)
	blocks := len(z.tail)
	tailAt := z.pos - int64(blocks)
	tail := slices.Concat(z.tail, z.table, z.sums, le.AppendUint64([]byte(footerMagic), uint64(tailAt)), trailer.encode())
	return Packed{sealOf(tail, tailAt), tail}, z.emit(tail[blocks:])
}

// wait returns once no compressor is running.
func (z *zWriter) wait() {
	for i := range z.ring {
		z.ring[i].done.Wait()
	}
}

func (z *zWriter) emit(p []byte) error {
	n, err := z.w.Write(p)
	z.pos += int64(n)
	return err
}
