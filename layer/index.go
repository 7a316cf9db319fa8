package layer

import (
	"io"
	"math"
)

// Index is all of a layer file but its data. With it a cache can fetch any of
// the file's chunks, check them, and serve the layer from what it keeps.
type Index struct {
	base    int64    // of the payload in the file, past any tar header
	z       *zReader // nil for bare LSMT; it has no file
	size    int64    // of the LSMT bytes
	sums    []byte   // nil unless the index was sealed
	virtual int64
	spans   []span
}

// Length is the number of LSMT bytes, which is what the chunks add up to.
func (x *Index) Length() int64 { return x.size }

// Checked reports whether damage to a chunk can be seen: there are sums, or a CRC on each block.
func (x *Index) Checked() bool { return x.sums != nil || x.z != nil && x.z.blockCRCs }

// Sum returns the sum of a chunk, or nil if the index has none.
func (x *Index) Sum(chunk int64) []byte {
	if x.sums == nil {
		return nil
	}
	return x.sums[chunk*SumSize:][:SumSize]
}

// Matches reports whether data has the sum of a chunk, if the index has sums.
func (x *Index) Matches(chunk int64, data []byte) bool {
	return x.sums == nil || sumOf(data) == [SumSize]byte(x.Sum(chunk))
}

// Stored returns the range of the file that the chunks [first, end) are decoded from.
func (x *Index) Stored(first, end int64) Range {
	from, to := first*ChunkSize, min(end*ChunkSize, x.size)
	if x.z != nil {
		from, to = x.z.starts.at(from/x.z.blockSize), x.z.starts.at(divUp(to, x.z.blockSize))
	}
	return Range{x.base + from, to - from}
}

// Decode fills dst, which has the length of the chunk, from the part of the file
// that starts at the offset at, and verifies it.
func (x *Index) Decode(dst []byte, chunk int64, stored []byte, at int64) error {
	if err := readFull(x.decoder(excerpt{stored, at}), dst, chunk*ChunkSize); err != nil {
		return err
	}
	if !x.Matches(chunk, dst) {
		return corrupt("chunk %d does not have the sum that was recorded", chunk)
	}
	return nil
}

// decoder reads the LSMT bytes of file.
func (x *Index) decoder(file io.ReaderAt) io.ReaderAt {
	if x.base != 0 {
		file = io.NewSectionReader(file, x.base, math.MaxInt64-x.base)
	}
	if x.z == nil {
		return file
	}
	z := *x.z
	z.file = file
	return &z
}

// Layer returns the layer whose LSMT bytes src has.
func (x *Index) Layer(src Source) Layer {
	l := newIndexed(nil, x.virtual, x.spans)
	l.source = src
	return l
}
