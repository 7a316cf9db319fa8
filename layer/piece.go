package layer

import (
	"errors"

	"github.com/pierrec/lz4/v4"
)

// Piece is as much of a packed layer's index as is needed to fetch, decode and
// verify a run of its chunks. One who is given it need not load the rest.
type Piece struct {
	At     int64    `json:"at"`     // where the run starts in the file
	Length int64    `json:"length"` // decoded
	Blocks []uint32 `json:"blocks"` // the length of each, as it is stored
	Sums   []byte   `json:"sums"`
}

// Divisible reports whether the index is of a layer that Pack wrote, and so has pieces.
func (x *Index) Divisible() bool {
	return x.sums != nil && x.z.blockSize == pageSize && x.z.blockCRCs
}

// Piece returns that of the chunks [first, end).
func (x *Index) Piece(first, end int64) Piece {
	from, to := first*ChunkSize, min(end*ChunkSize, x.size)
	p := Piece{At: x.Stored(first, end).Offset, Length: to - from, Sums: x.sums[first*SumSize : end*SumSize]}
	for i := from / pageSize; i < divUp(to, pageSize); i++ {
		p.Blocks = append(p.Blocks, uint32(x.z.starts.at(i+1)-x.z.starts.at(i)))
	}
	return p
}

var errPiece = errors.New("that is not a piece of a layer's index")

// Index returns one whose chunks are the piece's, numbered from zero. It maps nothing.
func (p Piece) Index() (*Index, error) {
	if p.At < zFrameSize || p.At > 1<<60 || p.Length <= 0 || p.Length > 1<<40 ||
		int64(len(p.Blocks)) != divUp(p.Length, pageSize) || int64(len(p.Sums)) != divUp(p.Length, ChunkSize)*SumSize {
		return nil, errPiece
	}
	z := &zReader{size: p.Length, blockSize: pageSize, blockCRCs: true, decode: lz4.UncompressBlock}
	shortest, longest := z.blockBounds()
	var at int64
	z.starts.add(at)
	for _, length := range p.Blocks {
		if int64(length) < shortest || int64(length) > longest {
			return nil, errPiece
		}
		at += int64(length)
		z.starts.add(at)
	}
	return &Index{base: p.At, z: z, size: p.Length, sums: p.Sums}, nil
}
