package layer

import (
	"fmt"
	"io"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"

	"agentenv/internal/buffer"
)

// maxRun is the most uncompressed data that one read of the file covers: the
// largest request of a block device or FUSE, wherever in a block it starts.
const maxRun = 1<<20 + maxBlockSize

// zReader reads the uncompressed contents of a ZFile.
type zReader struct {
	file      io.ReaderAt
	size      int64
	blockSize int64
	blockCRCs bool
	decode    func(src, dst []byte) (int, error)
	starts    blockStarts
}

func openZFile(r io.ReaderAt, size int64) (*zReader, error) {
	f, err := describeZFile(r, size)
	if err != nil {
		return nil, err
	}
	return newZReader(r, f)
}

// newZReader loads the table that f, which has been checked, describes.
func newZReader(r io.ReaderAt, f zFrame) (*zReader, error) {
	z := &zReader{
		file:      r,
		size:      int64(f.size),
		blockSize: int64(f.blockSize),
		blockCRCs: f.blockCRCs,
		decode:    lz4.UncompressBlock,
	}
	if f.algorithm == algorithmZstd {
		z.decode = decodeZstd
	}
	if err := z.readTable(f); err != nil {
		return nil, fmt.Errorf("ZFile table: %w", err)
	}
	return z, nil
}

// blockBounds are those of a block's length as it is stored.
func (z *zReader) blockBounds() (shortest, longest int64) {
	// Neither algorithm expands a block by anything near an eighth.
	shortest, longest = 1, z.blockSize+z.blockSize/8
	if z.blockCRCs {
		shortest += crcSize
	}
	return shortest, longest
}

func (z *zReader) readTable(f zFrame) error {
	shortest, longest := z.blockBounds()
	var crc uint32
	at := int64(zFrameSize)
	z.starts.add(at)
	err := readEntries(z.file, int64(f.tableAt), int64(f.blocks), tableEntrySize, func(chunk []byte) error {
		crc = checksum(crc, chunk)
		for ; len(chunk) > 0; chunk = chunk[tableEntrySize:] {
			length := int64(le.Uint32(chunk))
			if length < shortest || length > longest || at+length > int64(f.tableAt) {
				return corrupt("block at %d cannot be %d bytes long", at, length)
			}
			at += length
			z.starts.add(at)
		}
		return nil
	})
	if err == nil && f.flags&zFlagDigests != 0 && crc != f.tableCRC {
		return corrupt("checksum does not match")
	}
	return err
}

func (z *zReader) ReadAt(p []byte, off int64) (int, error) {
	return readWithin(z.size, p, off, z.fill)
}

func (z *zReader) fill(p []byte, off int64) error {
	for len(p) > 0 {
		n := min(int64(len(p)), maxRun-off%z.blockSize)
		if err := z.readRun(p[:n], off); err != nil {
			return err
		}
		p, off = p[n:], off+n
	}
	return nil
}

// readRun fills p with one read of the file. Whole blocks are decoded in place.
func (z *zReader) readRun(p []byte, off int64) error {
	first, end := off/z.blockSize, divUp(off+int64(len(p)), z.blockSize)
	base := z.starts.at(first)
	length := z.starts.at(end) - base
	buf := buffer.Get(z.blockSize + length)
	defer buffer.Put(buf)
	scratch, run := (*buf)[:z.blockSize], (*buf)[z.blockSize:][:length]
	if err := readFull(z.file, run, base); err != nil {
		return err
	}
	skip := off - first*z.blockSize
	for i := first; i < end; i++ {
		stored := run[z.starts.at(i)-base : z.starts.at(i+1)-base]
		n := min(z.blockSize, z.size-i*z.blockSize)
		if skip == 0 && int64(len(p)) >= n {
			if err := z.decodeBlock(i, stored, p[:n:n]); err != nil {
				return err
			}
			p = p[n:]
			continue
		}
		if err := z.decodeBlock(i, stored, scratch[:n:n]); err != nil {
			return err
		}
		p, skip = p[copy(p, scratch[skip:n]):], 0
	}
	return nil
}

func (z *zReader) decodeBlock(i int64, stored, dst []byte) error {
	if z.blockCRCs {
		n := len(stored) - crcSize
		if checksum(blockCRCSeed, stored[:n]) != le.Uint32(stored[n:]) {
			return corrupt("ZFile block %d fails its checksum", i)
		}
		stored = stored[:n]
	}
	n, err := z.decode(stored, dst)
	if err != nil {
		return corrupt("ZFile block %d: %v", i, err)
	}
	if n != len(dst) {
		return corrupt("ZFile block %d holds %d bytes, not %d", i, n, len(dst))
	}
	return nil
}

// zstdDecoder serves every layer. It starts no goroutine, and never decodes
// more than the destination holds.
var zstdDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecodeAllCapLimit(true))
})

func decodeZstd(src, dst []byte) (int, error) {
	d, err := zstdDecoder()
	if err != nil {
		return 0, err
	}
	out, err := d.DecodeAll(src, dst[:0])
	copy(dst, out) // free when out is dst, which the library does not promise
	return len(out), err
}

// blockStarts holds the position of every block, and of the end of the last,
// in four bytes each.
type blockStarts struct {
	groups []int64  // where each group of blocks starts
	within []uint32 // where each block starts in its group
}

// blocksPerGroup keeps a group of the longest blocks well below 4 GiB.
const blocksPerGroup = 4096

func (s *blockStarts) add(pos int64) {
	if len(s.within)%blocksPerGroup == 0 {
		s.groups = append(s.groups, pos)
	}
	s.within = append(s.within, uint32(pos-s.groups[len(s.groups)-1]))
}

func (s *blockStarts) at(i int64) int64 { return s.groups[i/blocksPerGroup] + int64(s.within[i]) }
