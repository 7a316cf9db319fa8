package layer

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"syscall"
	"testing"
)

func recordCount(zfile []byte) int64 {
	lsmt := unzipped(zfile)
	return int64(le.Uint64(lsmt[len(lsmt)-lsmtFrameSize+lsmtAtCount:]))
}

// striped has data on even pages and zeros on odd ones.
func striped(pages int) []byte {
	data := make([]byte, pages*pageSize)
	for page := 0; page < pages; page += 2 {
		le.PutUint32(data[page*pageSize:], uint32(page+1))
	}
	return data
}

func TestDirtyZerosHideTheOlderPage(t *testing.T) {
	const size, high = 8 << 30, 5 << 30
	f := must(os.Create(filepath.Join(t.TempDir(), "diff")))
	defer f.Close()
	check(f.Truncate(size))
	if extents := must(OpenSparse(f)).Extents(); len(extents) != 0 {
		t.Fatalf("an empty file maps %v", extents)
	}
	ones := bytes.Repeat([]byte{1}, pageSize)
	must(f.WriteAt(slices.Concat(ones, zeroPage[:]), 0))
	must(f.WriteAt(ones, high))

	diff := must(openBytes(packed(t, must(OpenSparse(f)))))
	want := []Extent{{0, pageSize, false}, {pageSize, pageSize, true}, {high, pageSize, false}}
	if diff.Size() != size || !slices.Equal(diff.Extents(), want) {
		t.Fatalf("size %d and extents %v, want %v", diff.Size(), diff.Extents(), want)
	}
	older := bytes.Repeat([]byte{2}, 3*pageSize)
	s := NewStack(size, full(older), diff)
	wantBytes(t, s, 0, slices.Concat(ones, zeroPage[:], older[:pageSize]))
	wantBytes(t, s, high-pageSize, slices.Concat(zeroPage[:], ones, zeroPage[:]))
}

func TestSparseFileCutShortIsAnError(t *testing.T) {
	f := must(os.Create(filepath.Join(t.TempDir(), "diff")))
	defer f.Close()
	must(f.Write(striped(2)))
	l := must(OpenSparse(f))
	check(f.Truncate(100))
	wantErr(t, errOf(l.ReadAt(make([]byte, pageSize), 0)), io.ErrUnexpectedEOF)
	if errOf(OpenSparse(f)) == nil {
		t.Fatal("a file of 100 bytes was accepted")
	}
}

func TestPackLongExtentsRepeatably(t *testing.T) {
	noise := content(seeded(3), 1<<20+sectorSize)
	for i := range noise {
		noise[i] |= 1
	}
	data := bytes.Repeat(noise, 2*maxRecordLength/len(noise)+1)
	file := packed(t, full(data))
	l := must(openBytes(file))
	wantBytes(t, l, 0, data)
	wantBytes(t, l, 777, data[777:])
	if !bytes.Equal(packed(t, l), file) {
		t.Fatal("packing again gave other bytes")
	}
	if empty := must(openBytes(packed(t, NewStack(pageSize)))); empty.Size() != pageSize || len(empty.Extents()) != 0 {
		t.Fatalf("an empty layer came back with size %d and %v", empty.Size(), empty.Extents())
	}
}

func TestZerosStayWithinTheRecordBudget(t *testing.T) {
	const budget = 2 * recordsPerPage
	data := striped(4 * budget)
	var file bytes.Buffer
	must(pack(t.Context(), &file, full(data), nil, budget))
	if n := recordCount(file.Bytes()); n != budget {
		t.Fatalf("%d records for a budget of %d", n, budget)
	}
	ones := full(bytes.Repeat([]byte{1}, len(data)))
	wantBytes(t, NewStack(ones.Size(), ones, must(openBytes(file.Bytes()))), 0, data)
}

// scattered is a 64 GiB layer that maps only zeroed ranges.
type scattered []Extent

func (scattered) Size() int64         { return 64 << 30 }
func (s scattered) Extents() []Extent { return s }
func (scattered) ReadAt(p []byte, _ int64) (int, error) {
	clear(p)
	return len(p), nil
}

func TestOpenAcceptsMoreRecordsThanUpstream(t *testing.T) {
	if testing.Short() {
		t.Skip("builds an index of over a million records")
	}
	l := make(scattered, upstreamRecords+1000)
	for i := range l {
		l[i] = Extent{Offset: int64(i) * 16 * pageSize, Length: pageSize, Zero: true}
	}
	if !slices.Equal(must(openBytes(packed(t, l))).Extents(), l) {
		t.Fatal("the extents changed")
	}
}

// The rules are those of overlaybd's reader that Open does not itself insist on.
func TestPackKeepsUpstreamsRules(t *testing.T) {
	l, _ := sample()
	file := packed(t, l)
	trailer := file[len(file)-zFrameSize:]
	if h, tr := le.Uint64(file[32:]), le.Uint64(trailer[32:]); h != 0x13 || tr != 0x16 {
		t.Errorf("ZFile flags are %#x and %#x", h, tr)
	}
	if le.Uint32(trailer[72:]) != 4096 || trailer[76] != 1 || trailer[88] == 0 {
		t.Error("blocks are not 4 KiB of lz4 with a CRC")
	}
	lsmt := unzipped(file)
	trailer = lsmt[len(lsmt)-4096:]
	indexAt, count := le.Uint64(trailer[32:]), le.Uint64(trailer[40:])
	if le.Uint32(lsmt[28:]) != 7 || le.Uint32(trailer[28:]) != 6 || count%256 != 0 {
		t.Errorf("LSMT flags are %d and %d, with %d records", le.Uint32(lsmt[28:]), le.Uint32(trailer[28:]), count)
	}
	for record := range slices.Chunk(lsmt[indexAt:indexAt+16*count], 16) {
		pos := le.Uint64(record[8:]) &^ (1 << 55)
		if le.Uint64(record) != 1<<50-1 && (pos < 8 || pos > indexAt/512) {
			t.Errorf("record %x points outside the data", record)
		}
	}
}

// shortWriter fails once it has taken room bytes.
type shortWriter struct{ room int }

func (w *shortWriter) Write(p []byte) (int, error) {
	if w.room -= len(p); w.room < 0 {
		return 0, syscall.ENOSPC
	}
	return len(p), nil
}

func TestPackReportsFailures(t *testing.T) {
	l := full(bytes.Repeat(content(seeded(4), 1<<20), 12))
	size := len(packed(t, l))
	for _, room := range []int{0, 1000, size / 2, size - 1} {
		wantErr(t, Pack(t.Context(), &shortWriter{room}, l), syscall.ENOSPC)
	}
	broken := errors.New("unreadable")
	wantErr(t, Pack(t.Context(), io.Discard, hooked{l, func() error { return broken }}), broken)

	ctx, cancel := context.WithCancel(t.Context())
	wantErr(t, Pack(ctx, io.Discard, hooked{l, func() error { cancel(); return nil }}), context.Canceled)

	for _, bad := range []scattered{{{0, 100, true}}, {{512, 512, true}, {0, 512, true}}, {{64 << 30, 512, true}}} {
		if Pack(t.Context(), io.Discard, bad) == nil {
			t.Errorf("extents %v were accepted", bad)
		}
	}
}

type countingReader struct {
	io.ReaderAt
	reads int
}

func (c *countingReader) ReadAt(p []byte, off int64) (int, error) {
	c.reads++
	return c.ReaderAt.ReadAt(p, off)
}

func TestFaultPathReadsOnceAndAllocatesNothing(t *testing.T) {
	data := striped(512)
	file := packed(t, full(data))
	counter := &countingReader{ReaderAt: bytes.NewReader(file)}
	s := NewStack(int64(len(data)), NewHandle(must(Open(counter, int64(len(file)))), nil))
	counter.reads = 0
	wantBytes(t, s, 100, data[100:][:1<<20])
	if counter.reads != 1 {
		t.Errorf("read the file %d times", counter.reads)
	}
	v, _ := newVolume(t, s, 0)
	must(v.WriteAt(data[:pageSize], 2*pageSize))
	p := make([]byte, 8*pageSize)
	if n := testing.AllocsPerRun(100, func() { must(v.ReadAt(p, 100)) }); n > 0 && !raceDetector() {
		t.Errorf("%v allocations a read", n)
	}
}

// raceDetector reports whether it is on. Pools then drop buffers on purpose.
func raceDetector() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
