package layer

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"io"

	"agentenv/internal/format"
)

// A ZFile is a header, compressed blocks, a table of their lengths and a trailer.
const (
	zfileMagic = "ZFile\x00\x01\x00tuji.yyf@Alibaba"
	// The magic has the version, in the byte after zfileName.
	zfileName    = "ZFile\x00"
	zfileVersion = 1

	zFrameSize  = 512
	zStructSize = 96

	// Byte offsets in a frame.
	zAtStructSize = 24
	zAtDigest     = 28
	zAtFlags      = 32
	zAtTable      = 40
	zAtBlocks     = 48
	zAtSize       = 56
	zAtTableCRC   = 64
	zAtBlockSize  = 72
	zAtAlgorithm  = 76
	zAtUseDict    = 78
	zAtDictSize   = 84
	zAtBlockCRCs  = 88

	zFlagFinal           = 1 << 3 // the header is complete without the trailer
	zFlagDigests         = 1 << 4 // without it the digest, the table's CRC and higher flags are junk
	zFlagCompressedTable = 1 << 5

	algorithmLZ4  = 1
	algorithmZstd = 2

	minBlockSize = 4 << 10
	maxBlockSize = 64 << 10
	// maxBlocks is 512 GiB of the smallest blocks.
	maxBlocks = 1 << 27

	tableEntrySize = 4
	crcSize        = 4
	blockCRCSeed   = 100007
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum is CRC-32C without the usual inversions before and after.
func checksum(seed uint32, b []byte) uint32 { return ^crc32.Update(^seed, castagnoli, b) }

// zFrame is a ZFile's header or trailer.
type zFrame struct {
	flags     uint64
	tableAt   uint64
	blocks    uint64
	size      uint64 // uncompressed
	tableCRC  uint32
	blockSize uint32
	algorithm byte
	dict      bool
	blockCRCs bool
}

func (f zFrame) encode() []byte {
	b := make([]byte, zFrameSize)
	copy(b, zfileMagic)
	le.PutUint32(b[zAtStructSize:], zStructSize)
	le.PutUint64(b[zAtFlags:], f.flags)
	le.PutUint64(b[zAtTable:], f.tableAt)
	le.PutUint64(b[zAtBlocks:], f.blocks)
	le.PutUint64(b[zAtSize:], f.size)
	le.PutUint32(b[zAtTableCRC:], f.tableCRC)
	le.PutUint32(b[zAtBlockSize:], f.blockSize)
	b[zAtAlgorithm] = f.algorithm
	if f.dict {
		b[zAtUseDict] = 1
	}
	if f.blockCRCs {
		b[zAtBlockCRCs] = 1
	}
	le.PutUint32(b[zAtDigest:], checksum(0, b))
	return b
}

func readZFrame(r io.ReaderAt, at int64, name string) (zFrame, error) {
	b := make([]byte, zFrameSize)
	if err := readFull(r, b, at); err != nil {
		return zFrame{}, fmt.Errorf("ZFile %s: %w", name, err)
	}
	if err := format.Check(int(b[len(zfileName)]), zfileVersion); err != nil && bytes.HasPrefix(b, []byte(zfileName)) {
		return zFrame{}, fmt.Errorf("%w: ZFile %s: %w", ErrCorrupt, name, err)
	}
	if !bytes.HasPrefix(b, []byte(zfileMagic)) {
		return zFrame{}, corrupt("no ZFile %s", name)
	}
	f := zFrame{
		flags:     le.Uint64(b[zAtFlags:]),
		tableAt:   le.Uint64(b[zAtTable:]),
		blocks:    le.Uint64(b[zAtBlocks:]),
		size:      le.Uint64(b[zAtSize:]),
		tableCRC:  le.Uint32(b[zAtTableCRC:]),
		blockSize: le.Uint32(b[zAtBlockSize:]),
		algorithm: b[zAtAlgorithm],
		dict:      b[zAtUseDict] != 0 || le.Uint32(b[zAtDictSize:]) != 0,
		blockCRCs: b[zAtBlockCRCs] != 0,
	}
	digest := le.Uint32(b[zAtDigest:])
	le.PutUint32(b[zAtDigest:], 0)
	if f.flags&zFlagDigests != 0 && digest != checksum(0, b) {
		return zFrame{}, corrupt("ZFile %s fails its checksum", name)
	}
	return f, nil
}

// describeZFile returns the frame that has the final values of the ZFile filling r.
func describeZFile(r io.ReaderAt, size int64) (zFrame, error) {
	if size < 2*zFrameSize {
		return zFrame{}, corrupt("%d bytes are too few for a ZFile header and trailer", size)
	}
	f, err := readZFrame(r, 0, "header")
	if err != nil {
		return zFrame{}, err
	}
	if f.flags&flagHeader == 0 {
		return zFrame{}, corrupt("ZFile header has flags %#x", f.flags)
	}
	if f.flags&zFlagFinal == 0 {
		if f, err = readZFrame(r, size-zFrameSize, "trailer"); err != nil {
			return zFrame{}, err
		}
		if f.flags&(flagHeader|flagData|flagSealed) != flagData|flagSealed {
			return zFrame{}, corrupt("ZFile trailer has flags %#x", f.flags)
		}
	}
	return f, f.check(uint64(size - zFrameSize))
}

func (f zFrame) check(trailerAt uint64) error {
	block := uint64(f.blockSize)
	switch {
	case f.algorithm != algorithmLZ4 && f.algorithm != algorithmZstd:
		return corrupt("ZFile compression algorithm %d is unknown", f.algorithm)
	case f.dict:
		return corrupt("ZFile dictionaries are not supported")
	case f.flags&zFlagDigests != 0 && f.flags&zFlagCompressedTable != 0:
		return corrupt("compressed ZFile tables are not supported")
	case block < minBlockSize || block > maxBlockSize || block&(block-1) != 0:
		return corrupt("ZFile block size %d is not a power of two from %d to %d", block, minBlockSize, maxBlockSize)
	case f.blocks > maxBlocks:
		return corrupt("ZFile of %d blocks is over the limit of %d", f.blocks, maxBlocks)
	case f.size > f.blocks*block || f.size+block <= f.blocks*block:
		return corrupt("%d ZFile blocks of %d bytes do not make %d bytes", f.blocks, block, f.size)
	case f.tableAt < zFrameSize || f.tableAt > trailerAt || f.blocks*tableEntrySize > trailerAt-f.tableAt:
		return corrupt("ZFile table of %d entries at %d is not between the header and the trailer", f.blocks, f.tableAt)
	}
	return nil
}
