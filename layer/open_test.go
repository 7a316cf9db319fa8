package layer

import (
	"archive/tar"
	"bytes"
	"errors"
	"runtime"
	"slices"
	"testing"

	"github.com/klauspost/compress/zstd"

	"agentenv/internal/format"
)

func tarred(payload []byte, pax map[string]string) []byte {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	check(w.WriteHeader(&tar.Header{Name: "overlaybd.commit", Size: int64(len(payload)), PAXRecords: pax}))
	must(w.Write(payload))
	check(w.Close())
	return b.Bytes()
}

// zstdFile wraps plain in a ZFile with a complete header and no block CRCs.
func zstdFile(plain []byte, blockSize int) []byte {
	encoder := must(zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1)))
	var blocks, table []byte
	for block := range slices.Chunk(plain, blockSize) {
		stored := encoder.EncodeAll(block, nil)
		blocks, table = append(blocks, stored...), le.AppendUint32(table, uint32(len(stored)))
	}
	f := zFrame{
		flags: flagData | flagSealed | zFlagDigests, algorithm: algorithmZstd, blockSize: uint32(blockSize),
		tableAt: uint64(zFrameSize + len(blocks)), blocks: uint64(len(table) / 4), size: uint64(len(plain)),
		tableCRC: checksum(0, table),
	}
	trailer := f.encode()
	f.flags |= flagHeader | zFlagFinal
	return slices.Concat(f.encode(), blocks, table, trailer)
}

// encodings returns the sample in each nesting of formats.
func encodings(tb testing.TB) map[string][]byte {
	l, _ := sample()
	lz4 := packed(tb, l)
	bare := unzipped(lz4)
	return map[string][]byte{
		"bare":        bare,
		"lz4":         lz4,
		"zstd":        zstdFile(bare, minBlockSize),
		"zstd 16 KiB": zstdFile(bare, 16<<10),
		"zstd 64 KiB": zstdFile(bare, maxBlockSize),
		"tar":         tarred(bare, nil),
		"pax lz4":     tarred(lz4, map[string]string{"comment": "x"}),
	}
}

func TestOpenEveryEncoding(t *testing.T) {
	_, want := sample()
	for name, file := range encodings(t) {
		t.Run(name, func(t *testing.T) {
			l := must(openBytes(file))
			wantBytes(t, l, 0, want)
			wantBytes(t, l, 4000, want[4000:21000])
		})
	}
}

func TestChecksumVectors(t *testing.T) {
	text := []byte("123456789")
	if a, b := checksum(0, text), checksum(blockCRCSeed, text); a != 0x58E3FA20 || b != 0x3C9BD4E0 {
		t.Fatalf("got %#x and %#x", a, b)
	}
}

func TestDamageIsNeverWrongBytes(t *testing.T) {
	l, want := sample()
	file := packed(t, l)
	got := make([]byte, len(want))
	for i := range file {
		bit := byte(1) << (i % 8)
		file[i] ^= bit
		damaged, err := openBytes(file)
		if err == nil {
			_, err = damaged.ReadAt(got, 0)
		}
		if (err == nil && !bytes.Equal(got, want)) || (err != nil && !errors.Is(err, ErrCorrupt)) {
			t.Fatalf("with byte %d damaged, got wrong bytes or the wrong error: %v", i, err)
		}
		file[i] ^= bit
	}
}

func TestNewerVersionsAreNamed(t *testing.T) {
	for encoding, at := range map[string]int{"bare": lsmtAtVersion, "lz4": len(zfileName)} {
		file := encodings(t)[encoding]
		file[at]++
		if _, err := openBytes(file); !errors.Is(err, format.ErrNewer) {
			t.Errorf("%s: got %v", encoding, err)
		}
	}
}

func TestTruncationIsRefused(t *testing.T) {
	for name, file := range encodings(t) {
		const tarEnd = 3 * sectorSize // padding and two empty blocks, which hold nothing
		whole := len(file)
		if isTar(file) {
			whole -= tarEnd
		}
		for n := whole - 1; n >= 0; n -= 61 {
			if _, err := openBytes(file[:n]); !errors.Is(err, ErrCorrupt) {
				t.Fatalf("%s cut to %d of %d bytes: %v", name, n, len(file), err)
			}
		}
	}
}

func TestBadIndexIsRefused(t *testing.T) {
	bare := encodings(t)["bare"]
	trailer := len(bare) - lsmtFrameSize
	index := int(le.Uint64(bare[trailer+lsmtAtIndex:]))
	for name, c := range map[string]struct {
		at    int
		value uint64
	}{
		"unsealed":             {trailer + lsmtAtFlags, flagData | uint64(index)<<32},
		"index in the header":  {trailer + lsmtAtIndex, 0},
		"index past the end":   {trailer + lsmtAtIndex, 1 << 63},
		"count overflows":      {trailer + lsmtAtCount, 1 << 60},
		"count in the trailer": {trailer + lsmtAtCount, recordsPerPage + 1},
		"size too large":       {trailer + lsmtAtSize, 1 << 63},
		"size too small":       {trailer + lsmtAtSize, sectorSize},
		"overlap":              {index + recordSize, 1 << offsetBits},
		"data in the header":   {index + 8, 7},
		"data in the index":    {index + 8, uint64(index / sectorSize)},
		"position overflows":   {index + 8, positionMask},
		"end overflows":        {index + 8, positionMask >> 1},
	} {
		file := slices.Clone(bare)
		le.PutUint64(file[c.at:], c.value)
		if _, err := openBytes(file); !errors.Is(err, ErrCorrupt) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestBadZFileIsRefused(t *testing.T) {
	good := encodings(t)["lz4"]
	trailerAt := len(good) - zFrameSize
	for name, spoil := range map[string]func(*zFrame){
		"algorithm":        func(f *zFrame) { f.algorithm = 3 },
		"dictionary":       func(f *zFrame) { f.dict = true },
		"compressed table": func(f *zFrame) { f.flags |= zFlagCompressedTable },
		"unsealed":         func(f *zFrame) { f.flags &^= flagSealed },
		"no block size":    func(f *zFrame) { f.blockSize = 0 },
		"wrong block size": func(f *zFrame) { f.blockSize, f.size = 2*f.blockSize, 2*f.size },
		"size":             func(f *zFrame) { f.size += pageSize },
		"count":            func(f *zFrame) { f.blocks = 1 << 62 },
		"table offset":     func(f *zFrame) { f.tableAt = 1 << 63 },
		"table checksum":   func(f *zFrame) { f.tableCRC++ },
	} {
		f := must(readZFrame(bytes.NewReader(good), int64(trailerAt), "trailer"))
		spoil(&f)
		if _, err := openBytes(slices.Concat(good[:trailerAt], f.encode())); !errors.Is(err, ErrCorrupt) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

// hollow is a huge file of zeros between a header and a trailer.
type hollow struct{ header, trailer []byte }

const hollowSize = 1 << 40

func (h hollow) ReadAt(p []byte, off int64) (int, error) {
	clear(p)
	switch off {
	case 0:
		copy(p, h.header)
	case hollowSize - int64(len(h.trailer)):
		copy(p, h.trailer)
	}
	return len(p), nil
}

func TestFalseCountsAllocateLittle(t *testing.T) {
	z := zPackedFrame(flagSealed)
	z.tableAt, z.blocks, z.size = hollowSize/2, maxBlocks, maxBlocks*pageSize
	for name, file := range map[string]hollow{
		"LSMT":  {lsmtHeader(1 << 30), lsmtFrame(flagData|flagSealed, lsmtFrameSize, maxRecords, 1<<30)},
		"ZFile": {zPackedFrame(flagHeader).encode(), z.encode()},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Open(file, hollowSize)
		runtime.ReadMemStats(&after)
		if n := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, ErrCorrupt) || n > 1<<20 {
			t.Errorf("%s: %v, after allocating %d bytes", name, err, n)
		}
	}
}

func FuzzOpen(f *testing.F) {
	for _, file := range encodings(f) {
		f.Add(file)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		var l Layer
		var err error
		if frugal(t, len(file), func() { l, err = openBytes(file) }); err != nil {
			wantErr(t, err, ErrCorrupt)
			return
		}
		if _, err := FindSeal(bytes.NewReader(file), int64(len(file))); err != nil {
			wantErr(t, err, ErrCorrupt)
		}
		extents := l.Extents()
		must(checkExtents(l.Size(), extents))
		p := make([]byte, 3*pageSize)
		for _, e := range extents[:min(len(extents), 100)] {
			if _, err := l.ReadAt(p[:min(int64(len(p)), l.Size()-e.Offset)], e.Offset); err != nil {
				wantErr(t, err, ErrCorrupt)
			}
		}
	})
}
