package cache

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"agentenv/layer"
)

const (
	dataRun = 2 << 20 / chunkSize
	// tailStep is how much of an index is fetched at once. It is all of one for 10 GiB of data.
	tailStep = 16 << 20
)

// Object is a layer file in some store.
type Object struct {
	// Name is what Evict takes. Objects with the same Name and Digest share their
	// chunks, so without a Seal the two must also say who vouches for the bytes.
	Name, Digest string
	Size         int64
	// Seal is zero for a layer that we did not pack. Its own CRCs are then all that verifies it.
	Seal layer.Seal
	// Fetch fills p from the object, trying again as it sees fit, and returns when ctx ends.
	Fetch func(ctx context.Context, p []byte, off int64) error
}

// Opened is a layer that is read through the cache.
type Opened struct {
	Layer layer.Layer
	// Checked reports whether damage to its data can be seen: it has sums, or a CRC on each block.
	Checked bool

	cancel context.CancelCauseFunc
}

// Close fails the reads that are waiting for the store, and all later ones that would.
func (o *Opened) Close() error {
	o.cancel(fs.ErrClosed)
	return nil
}

// Open loads a layer's index: with one request if it is sealed, and with none if
// it is cached. ctx bounds the layer's life. Errors that blame the object's bytes
// wrap layer.ErrCorrupt.
func (c *Cache) Open(ctx context.Context, o Object) (*Opened, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	c.intact()
	read := c.readSealed
	if o.Seal == (layer.Seal{}) {
		read = c.readForeign
	}
	for try := 1; ; try++ {
		x, err := read(ctx, o)
		if err == nil {
			return &Opened{x.Layer(c.newChunks(ctx, o, o.Digest, x, dataRun)), x.Checked(), cancel}, nil
		}
		corrupt := errors.Is(err, layer.ErrCorrupt)
		if corrupt {
			c.Evict(o.Name) // the index was kept before it could be verified
		}
		if !corrupt || try == attempts {
			cancel(err)
			return nil, err
		}
	}
}

func tailDigest(seal layer.Seal) string { return "tail " + seal.TailSHA256 }

func (c *Cache) tailOf(ctx context.Context, o Object) *chunks {
	return c.newChunks(ctx, o, tailDigest(o.Seal), verbatim{o.Seal.TailAt, o.Size}, tailStep/chunkSize)
}

func (c *Cache) readSealed(ctx context.Context, o Object) (*layer.Index, error) {
	if err := o.Seal.Check(o.Size); err != nil {
		return nil, err
	}
	f := c.tailOf(ctx, o)
	if f.length > tailStep { // so that a false seal never becomes a large allocation
		at, err := layer.FindTail(readerAt{f, o.Seal.TailAt}, o.Size)
		if err == nil && at != o.Seal.TailAt {
			err = fmt.Errorf("%w: its index is not where the manifest says", layer.ErrCorrupt)
		}
		if err != nil {
			return nil, err
		}
	}
	tail := make([]byte, f.length)
	if peers := c.currentPeers(); peers != nil && !f.allKept(span{0, chunksIn(f.length)}) {
		return f.borrowTail(peers, tail)
	}
	return f.readTail(tail)
}

func (f *chunks) readTail(tail []byte) (*layer.Index, error) {
	if err := f.Read(tail, 0, layer.Access{Once: true}); err != nil {
		return nil, err
	}
	return layer.ReadTail(tail, f.object.Seal)
}

// maxForeign is more than the largest ZFile.
const maxForeign = 1 << 40

func (c *Cache) readForeign(ctx context.Context, o Object) (*layer.Index, error) {
	if o.Size <= 0 || o.Size > maxForeign {
		return nil, fmt.Errorf("%w: a layer cannot have %d bytes", layer.ErrCorrupt, o.Size)
	}
	f := c.newChunks(ctx, o, "file "+o.Digest, verbatim{0, o.Size}, tailStep/chunkSize)
	// Each header tells where the next is, but most are in these two ranges.
	guess := min(o.Size, o.Size/256+4*chunkSize, tailStep)
	f.Start([]layer.Range{{Length: 1}, {Offset: o.Size - guess, Length: guess}})
	x, err := layer.ReadIndex(readerAt{f, 0}, o.Size)
	if err == nil && x.Length() > maxForeign {
		return nil, fmt.Errorf("%w: a layer cannot hold %d bytes", layer.ErrCorrupt, x.Length())
	}
	return x, err
}

// verbatim is the format of chunks that are just the bytes [from, to) of an object.
type verbatim struct{ from, to int64 }

func (v verbatim) Length() int64            { return v.to - v.from }
func (verbatim) Sum(int64) []byte           { return nil }
func (verbatim) Matches(int64, []byte) bool { return true }

func (v verbatim) Stored(first, end int64) layer.Range {
	return layer.Range{Offset: v.from + first*chunkSize, Length: min(end*chunkSize, v.Length()) - first*chunkSize}
}

func (v verbatim) Decode(dst []byte, chunk int64, stored []byte, at int64) error {
	copy(dst, stored[v.from+chunk*chunkSize-at:])
	return nil
}

// readerAt reads verbatim chunks that start at from, by the object's offsets.
type readerAt struct {
	chunks *chunks
	from   int64
}

func (r readerAt) ReadAt(p []byte, off int64) (int, error) {
	if off -= r.from; off < 0 || off > r.chunks.length-int64(len(p)) {
		return 0, io.ErrUnexpectedEOF
	}
	if err := r.chunks.Read(p, off, layer.Access{Once: true}); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Pack writes l to w as layer.Pack does, and keeps what it writes under name, so
// that opening and reading that object need fetch nothing.
func (c *Cache) Pack(ctx context.Context, w io.Writer, name string, l layer.Layer) (layer.Seal, error) {
	hash := hashOf(name)
	var keys []key
	var batch []byte
	flush := func() {
		c.keep(keys, batch, forLater)
		keys, batch = keys[:0], batch[:0]
	}
	packed, err := layer.PackAndKeep(ctx, w, l, func(n int64, sum, data []byte) {
		keys, batch = append(keys, key{hash, part{le.Uint64(sum), uint32(n)}}), append(batch, data...)
		if len(keys) == dataRun/2 {
			flush()
		}
	})
	if err != nil {
		return layer.Seal{}, err
	}
	flush()
	tail := c.tailOf(ctx, Object{Name: name, Size: packed.TailAt + int64(len(packed.Tail)), Seal: packed.Seal})
	for n := range chunksIn(tail.length) {
		keys = append(keys, tail.key(n))
	}
	c.keep(keys, packed.Tail, forLater)
	return packed.Seal, nil
}
