package layer

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
)

// ChunkSize is the unit in which a layer's LSMT bytes are verified and cached.
const ChunkSize = 32 << 10

// Between its ZFile's table and trailer, where overlaybd does not look, a packed
// layer has the start of each chunk's SHA-256 and then a footer. Its tail is all
// from the first block of the LSMT index on, which is all that opening it needs.
const (
	// SumSize is the length of a chunk's sum.
	SumSize = 16

	footerMagic = "aenvsum1"
	footerSize  = 16 // the magic, and where the tail starts

	// MaxTail is more than the tail of the largest layer.
	MaxTail = 3 << 29
)

// Seal vouches for a packed layer's tail, and through the sums there for each of its bytes.
type Seal struct {
	TailAt     int64  `json:"tailAt,omitempty"`
	TailSHA256 string `json:"tailSha256,omitempty"`
}

func sumOf(chunk []byte) [SumSize]byte {
	sum := sha256.Sum256(chunk)
	return [SumSize]byte(sum[:SumSize])
}

func sealOf(tail []byte, at int64) Seal {
	sum := sha256.Sum256(tail)
	return Seal{at, hex.EncodeToString(sum[:])}
}

// Check refuses a seal that no layer file of this size can have.
func (s Seal) Check(size int64) error {
	if s.TailAt < zFrameSize || s.TailAt > size || size-s.TailAt < footerSize+zFrameSize || size-s.TailAt > MaxTail {
		return corrupt("a file of %d bytes cannot have its tail at %d", size, s.TailAt)
	}
	return nil
}

// FindTail returns where the tail of a layer file starts, or zero if Pack did not write it.
func FindTail(r io.ReaderAt, size int64) (int64, error) {
	if size < footerSize+2*zFrameSize {
		return 0, corrupt("%d bytes are too few for a layer", size)
	}
	footer := make([]byte, footerSize)
	if err := readFull(r, footer, size-zFrameSize-footerSize); err != nil || string(footer[:len(footerMagic)]) != footerMagic {
		return 0, err
	}
	at := int64(le.Uint64(footer[len(footerMagic):]))
	return at, Seal{TailAt: at}.Check(size)
}

// FindSeal recovers the seal that Pack gave a layer file. It is zero for any other file.
func FindSeal(r io.ReaderAt, size int64) (Seal, error) {
	at, err := FindTail(r, size)
	if err != nil || at == 0 {
		return Seal{}, err
	}
	h := sha256.New()
	err = readEntries(r, at, size-at, 1, func(part []byte) error {
		_, err := h.Write(part)
		return err
	})
	if err != nil {
		return Seal{}, err
	}
	return Seal{at, hex.EncodeToString(h.Sum(nil))}, nil
}

// ReadTail makes the index of a packed layer from its tail, which it does not keep.
func ReadTail(tail []byte, seal Seal) (*Index, error) {
	size := seal.TailAt + int64(len(tail))
	if err := seal.Check(size); err != nil {
		return nil, err
	}
	if sealOf(tail, seal.TailAt) != seal {
		return nil, corrupt("its index does not have the digest that was recorded")
	}
	r := excerpt{tail, seal.TailAt}
	f, err := readZFrame(r, size-zFrameSize, "trailer")
	if err != nil {
		return nil, err
	}
	footerAt := uint64(size - zFrameSize - footerSize)
	if err := f.check(footerAt); err != nil {
		return nil, err
	}
	sumsAt, chunks := f.tableAt+f.blocks*tableEntrySize, divUp(int64(f.size), ChunkSize)
	if f.tableAt < uint64(seal.TailAt) || footerAt-sumsAt != uint64(chunks*SumSize) {
		return nil, corrupt("its tail does not hold a table and %d sums", chunks)
	}
	x := &Index{size: int64(f.size), sums: make([]byte, chunks*SumSize)}
	copy(x.sums, tail[int64(sumsAt)-seal.TailAt:])
	if x.z, err = newZReader(r, f); err != nil {
		return nil, err
	}
	if x.virtual, x.spans, err = readLSMT(x.z, x.size); err != nil {
		return nil, err
	}
	x.z.file = nil
	return x, nil
}

// excerpt is a part of a file, held in memory.
type excerpt struct {
	data []byte
	at   int64
}

func (w excerpt) ReadAt(p []byte, off int64) (int, error) {
	if off -= w.at; off < 0 || off > int64(len(w.data)-len(p)) {
		return 0, fmt.Errorf("%w: it points outside the bytes at hand", ErrCorrupt)
	}
	return copy(p, w.data[off:]), nil
}
