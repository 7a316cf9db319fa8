package layer

import (
	"bytes"
	"runtime"
	"slices"
	"testing"
	"time"
)

func sealed(tb testing.TB, l Layer) ([]byte, Packed) {
	var file bytes.Buffer
	p := must(PackAndKeep(tb.Context(), &file, l, nil))
	return file.Bytes(), p
}

// decodeChunk is given only the bytes that the index asks for.
func decodeChunk(x *Index, file []byte, n int64) ([]byte, error) {
	at, chunk := x.Stored(n, n+1), make([]byte, min(ChunkSize, x.Length()-n*ChunkSize))
	return chunk, x.Decode(chunk, n, file[at.Offset:][:at.Length], at.Offset)
}

func TestATailIsAllThatOpeningNeeds(t *testing.T) {
	small, _ := sample()
	// The last has an index that starts in one batch and ends in another.
	for _, l := range []Layer{NewStack(pageSize), small, full(content(seeded(2), 3*batchSize+sectorSize)), full(striped(2*batchSize/pageSize - 4))} {
		var file, kept bytes.Buffer
		p := must(PackAndKeep(t.Context(), &file, l, func(n int64, sum, data []byte) {
			if n*ChunkSize != int64(kept.Len()) || [SumSize]byte(sum) != sumOf(data) {
				t.Errorf("chunk %d is out of turn, or has another's sum", n)
			}
			kept.Write(data)
		}))
		if !bytes.Equal(p.Tail, file.Bytes()[p.TailAt:]) || must(FindSeal(bytes.NewReader(file.Bytes()), int64(file.Len()))) != p.Seal {
			t.Fatal("the file does not have the tail and the seal that were returned")
		}
		x := must(ReadTail(p.Tail, p.Seal))
		var decoded []byte
		for n := range divUp(x.Length(), ChunkSize) {
			decoded = append(decoded, must(decodeChunk(x, file.Bytes(), n))...)
		}
		if want := unzipped(file.Bytes()); !bytes.Equal(decoded, want) || !bytes.Equal(kept.Bytes(), want) {
			t.Error("the chunks do not add up to the LSMT file")
		}
		if !slices.Equal(x.Layer(nil).Extents(), must(openBytes(file.Bytes())).Extents()) {
			t.Error("the tail and the file have different extents")
		}
	}
}

func TestOtherFilesHaveNoSeal(t *testing.T) {
	for name, file := range encodings(t) {
		if seal := must(FindSeal(bytes.NewReader(file), int64(len(file)))); (seal != Seal{}) != (name == "lz4") {
			t.Errorf("%s has the seal %+v", name, seal)
		}
	}
}

func TestTheSealCoversAllOfTheTail(t *testing.T) {
	l, _ := sample()
	_, p := sealed(t, l)
	for i := range p.Tail {
		p.Tail[i] ^= 1
		wantErr(t, errOf(ReadTail(p.Tail, p.Seal)), ErrCorrupt)
		p.Tail[i] ^= 1
	}
}

// frugal fails unless parse is quick, and allocates in proportion to its input.
func frugal(t *testing.T, input int, parse func()) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	start := time.Now()
	parse()
	runtime.ReadMemStats(&after)
	// A compressed index may be 255 times as long when it is decoded.
	if n := after.TotalAlloc - before.TotalAlloc; n > 32<<20+uint64(input)<<11 || time.Since(start) > 10*time.Second {
		t.Fatalf("%d bytes took %v and %d bytes of memory", input, time.Since(start), n)
	}
}

// FuzzReadTail makes the seal fit and turns the digests off, as the author of a bad manifest could.
func FuzzReadTail(f *testing.F) {
	l, _ := sample()
	file, p := sealed(f, l)
	f.Add(p.Tail, p.TailAt)
	f.Fuzz(func(t *testing.T, tail []byte, at int64) {
		if tail = slices.Clone(tail); len(tail) >= zFrameSize {
			tail[len(tail)-zFrameSize+zAtFlags] &^= zFlagDigests
		}
		var x *Index
		var err error
		if frugal(t, len(tail), func() { x, err = ReadTail(tail, sealOf(tail, at)) }); err != nil {
			wantErr(t, err, ErrCorrupt)
			return
		}
		must(checkExtents(x.virtual, x.Layer(nil).Extents()))
		for n := range min(divUp(x.Length(), ChunkSize), 100) {
			r := x.Stored(n, n+1)
			if r.Offset < 0 || r.Length <= 0 || r.Offset+r.Length > at+int64(len(tail)) {
				t.Fatalf("chunk %d is stored at %+v", n, r)
			}
			if r.Offset+r.Length <= int64(len(file)) {
				if _, err := decodeChunk(x, file, n); err != nil {
					wantErr(t, err, ErrCorrupt)
				}
			}
		}
	})
}
