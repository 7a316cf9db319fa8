package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/undo"
	"agentenv/layer"
	"agentenv/repo"
	"agentenv/repo/cache"
)

const (
	stackLayers = 32
	stackBytes  = 256 << 20
)

// StackReport sets cached reads through a stack of layers beside pread on a flat file with the same bytes.
type StackReport struct {
	Layers int   `json:"layers"`
	Bytes  int64 `json:"bytes"`
	// Pieces is how many runs of one layer's bytes the stack is made of.
	Pieces int         `json:"pieces"`
	Reads  []StackRead `json:"reads"`
}

// StackRead has the medians of the turns. Ratio is that of each turn to the floor's turn beside it.
type StackRead struct {
	Name      string  `json:"name"`
	Bytes     int     `json:"bytes"`
	PerSecond float64 `json:"perSecond"`
	Floor     float64 `json:"floorPerSecond"`
	Ratio     float64 `json:"ratio"`
}

func (s StackReport) print(table io.Writer) {
	fmt.Fprintf(table, "\nStack: one thread reads %.0f MiB, which are cached and in memory, from %d pieces of %d layers\n", mebibytes(s.Bytes), s.Pieces, s.Layers)
	fmt.Fprintln(table, "read\ta second\tMiB/s\tflat file, MiB/s\t/ flat file")
	for _, r := range s.Reads {
		size := mebibytes(int64(r.Bytes))
		fmt.Fprintf(table, "%s\t%.0f\t%.0f\t%.0f\t%.2f\n", r.Name, r.PerSecond, r.PerSecond*size, r.Floor*size, r.Ratio)
	}
}

func (r *storageRun) stack(ctx context.Context, dir string) (err error) {
	var cleanup undo.Stack
	defer func() { err = errors.Join(err, cleanup.Run()) }()
	r.sayf("stacking %d layers", stackLayers)
	stack, flat, err := makeStack(ctx, dir, &cleanup)
	if err != nil {
		return err
	}
	report := &StackReport{Layers: stackLayers, Bytes: stackBytes}
	stack.Locate(layer.Range{Length: stackBytes}, func(layer.Source, layer.Range) { report.Pieces++ })
	fd := int(flat.Fd())
	floor := func(p []byte, off int64) (int, error) { return unix.Pread(fd, p, off) }
	if err := sameBytes(stack.ReadAt, floor); err != nil {
		return err
	}
	unix.Sync() // or writing back would compete with the turns

	random, next := rand.New(rand.NewPCG(1, 1)), int64(0)
	for _, load := range []struct {
		StackRead
		place func() int64
	}{
		{StackRead{Name: "4 KiB, random", Bytes: 4 << 10}, func() int64 { return random.Int64N(stackBytes>>12) << 12 }},
		{StackRead{Name: "1 MiB, sequential", Bytes: 1 << 20}, func() int64 { next = (next + 1<<20) % stackBytes; return next }},
	} {
		var ours, floors, ratios []float64
		p := make([]byte, load.Bytes)
		for range r.Turns {
			a, oursErr := rateInMemory(stack.ReadAt, p, load.place, r.Turn)
			b, floorErr := rateInMemory(floor, p, load.place, r.Turn)
			if err := errors.Join(oursErr, floorErr, ctx.Err()); err != nil {
				return err
			}
			ours, floors, ratios = append(ours, a), append(floors, b), append(ratios, a/b)
		}
		load.PerSecond, load.Floor, load.Ratio = median(ours), median(floors), median(ratios)
		report.Reads = append(report.Reads, load.StackRead)
	}
	r.report.Stack = report
	return nil
}

type readFunc func(p []byte, off int64) (int, error)

// rateInMemory is readRate for a turn that read nothing from a disk. The kernel may take a
// file's pages at any time, and a floor that waited for them would flatter the stack.
func rateInMemory(read readFunc, p []byte, place func() int64, turn time.Duration) (float64, error) {
	for range 10 {
		before := blocksRead()
		if rate, err := readRate(read, p, place, turn); err != nil || blocksRead() == before {
			return rate, err
		}
		for off, all := int64(0), make([]byte, 1<<20); off < stackBytes; off += int64(len(all)) {
			if _, err := read(all, off); err != nil {
				return 0, err
			}
		}
	}
	return 0, errors.New("the host does not keep the files in memory")
}

func blocksRead() int64 {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage) // fails only on a bad pointer
	return usage.Inblock
}

// readRate returns reads a second.
func readRate(read readFunc, p []byte, place func() int64, turn time.Duration) (float64, error) {
	const batch = 64 // between looks at the clock
	for start, count := time.Now(), batch; ; count += batch {
		for range batch {
			if n, err := read(p, place()); n != len(p) {
				return 0, errors.Join(io.ErrUnexpectedEOF, err)
			}
		}
		if took := time.Since(start); took >= turn {
			return float64(count) / took.Seconds(), nil
		}
	}
}

func sameBytes(a, b readFunc) error {
	p, q := make([]byte, 1<<20), make([]byte, 1<<20)
	for off := int64(0); off < stackBytes; off += int64(len(p)) {
		_, aErr := a(p, off)
		_, bErr := b(q, off)
		if err := errors.Join(aErr, bErr); err != nil {
			return err
		}
		if !bytes.Equal(p, q) {
			return fmt.Errorf("the stack and the flat file differ in the MiB at %d", off)
		}
	}
	return nil
}

// patch is a layer of some ranges of an image.
type patch struct {
	*bytes.Reader
	extents []layer.Extent
}

func (p patch) Extents() []layer.Extent { return p.extents }

// scatter picks about a layer's share of the disk, in writes that are as often of 4 KiB as of any power of two up to 1 MiB.
func scatter(random *rand.Rand) (extents []layer.Extent) {
	const meanWrite = (2<<20 - 4<<10) / 9
	const meanGap = (stackLayers - 1) * meanWrite
	for end := int64(0); ; {
		e := layer.Extent{Offset: end + random.Int64N(2*meanGap>>12)<<12, Length: 4 << 10 << random.IntN(9)}
		if end = e.Offset + e.Length; end > stackBytes {
			return extents
		}
		extents = append(extents, e)
	}
}

// makeStack commits layers to a repository, the lowest of which is full, and opens them through
// an empty cache as the storage process does.
func makeStack(ctx context.Context, dir string, cleanup *undo.Stack) (*layer.Stack, *os.File, error) {
	store, err := repo.Open(ctx, repo.Config{Dir: filepath.Join(dir, "repo"), Owner: "bench"})
	if err != nil {
		return nil, nil, err
	}
	kept := cache.New(cache.Config{Dir: filepath.Join(dir, "cache"), Limit: 4 * stackBytes})
	cleanup.Push(kept.Close)
	noise := rand.NewChaCha8([32]byte{})
	image, extents := make([]byte, stackBytes), []layer.Extent{{Length: stackBytes}}
	var layers []layer.Layer
	for i := range stackLayers {
		for _, e := range extents {
			_, _ = noise.Read(image[e.Offset:][:e.Length]) // it cannot fail
		}
		opened, err := commitAndOpen(ctx, store, kept, fmt.Sprint("layer-", i), patch{bytes.NewReader(image), extents})
		if err != nil {
			return nil, nil, err
		}
		handle := layer.NewHandle(opened.Layer, opened)
		cleanup.Push(handle.Close)
		layers, extents = append(layers, handle), scatter(rand.New(noise))
	}
	flat, err := os.Create(filepath.Join(dir, "flat"))
	if err != nil {
		return nil, nil, err
	}
	cleanup.Push(flat.Close)
	for part := range slices.Chunk(image, 1<<20) {
		if _, err := flat.Write(part); err != nil {
			return nil, nil, err
		}
	}
	return layer.NewStack(stackBytes, layers...), flat, nil
}

func commitAndOpen(ctx context.Context, store *repo.Repo, kept *cache.Cache, name string, l layer.Layer) (*cache.Opened, error) {
	var packed layer.Packed
	info, err := store.Put(ctx, repo.Layers, name, func(w io.Writer) (err error) {
		packed, err = layer.PackAndKeep(ctx, w, l, nil)
		return err
	})
	if err != nil {
		return nil, err
	}
	return kept.Open(ctx, cache.Object{
		Name: name, Digest: info.SHA256, Size: info.Size, Seal: packed.Seal,
		Fetch: func(ctx context.Context, p []byte, off int64) error {
			return store.ReadAt(ctx, repo.Layers, name, p, off)
		},
	})
}
