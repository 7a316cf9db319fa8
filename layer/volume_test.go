package layer

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"agentenv/internal/fsutil"
)

func wantErr(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

func errOf[T any](_ T, err error) error { return err }

func TestRewritesTakeNoQuota(t *testing.T) {
	const quota = 4 * pageSize
	v, dir := newVolume(t, NewStack(1<<30), quota)
	for i := range 10 {
		data := bytes.Repeat([]byte{byte(i + 1)}, quota)
		check(v.Zero(0, v.Size()))
		must(v.WriteAt(data, pageSize))
		must(v.WriteAt(data[:100], pageSize+7))
		wantBytes(t, v, pageSize, data)
	}
	before := must(os.Stat(filepath.Join(dir, "head")))
	cut(t, v, filepath.Join(dir, "sealed"))
	if !os.SameFile(before, must(os.Stat(filepath.Join(dir, "sealed")))) {
		t.Fatal("the sealed layer is a copy of the head")
	}
	must(v.WriteAt(make([]byte, quota), 0))
}

func TestFailedWriteIsSticky(t *testing.T) {
	page := make([]byte, pageSize)
	broken := errors.New("lower layer is unreachable")
	for name, c := range map[string]struct {
		fail func(*Volume) error
		want error
	}{
		"quota":        {func(v *Volume) error { return errOf(v.WriteAt(page, pageSize)) }, ErrQuota},
		"quota ENOSPC": {func(v *Volume) error { return errOf(v.WriteAt(page, pageSize)) }, syscall.ENOSPC},
		"lower read":   {func(v *Volume) error { return v.Zero(pageSize+1, 1) }, broken},
		"head file": {func(v *Volume) error {
			defer v.head.file.Close()
			v.head.file = must(os.Open(v.head.path))
			return errOf(v.WriteAt(page, 0))
		}, syscall.EBADF},
	} {
		t.Run(name, func(t *testing.T) {
			lower := hooked{full(make([]byte, 1<<20)), func() error { return broken }}
			v, dir := newVolume(t, NewStack(lower.Size(), lower), pageSize)
			must(v.WriteAt(page, 0))
			wantErr(t, c.fail(v), c.want)
			check(v.Zero(0, pageSize))
			wantErr(t, v.Err(), c.want)
			wantErr(t, errOf(v.Cut(filepath.Join(dir, "sealed"))), c.want)
		})
	}
}

func TestVolumeBounds(t *testing.T) {
	v, dir := newVolume(t, NewStack(pageSize), 0)
	for _, off := range []int64{-1, pageSize - 1, 1<<63 - 1} {
		if errOf(v.WriteAt([]byte("ab"), off)) == nil || v.Zero(off, 2) == nil {
			t.Errorf("a write at %d was accepted", off)
		}
	}
	if n, err := v.ReadAt(make([]byte, 10), pageSize-4); n != 4 || !errors.Is(err, io.EOF) {
		t.Errorf("read across the end: %d, %v", n, err)
	}
	if h := cut(t, v, filepath.Join(dir, "sealed")); h != nil {
		t.Error("refused writes made a layer")
	}
	wantErr(t, errOf(NewVolume(NewStack(pageSize), filepath.Join(dir, "head"), 0)), fs.ErrExist)
	if errOf(NewVolume(NewStack(100), filepath.Join(dir, "odd"), 0)) == nil {
		t.Error("a size of 100 was accepted")
	}
}

func TestFailedCutChangesNothing(t *testing.T) {
	v, dir := newVolume(t, NewStack(1<<20), 0)
	want := make([]byte, v.Size())
	for off := 0; off < len(want); off += 2 * sectorSize {
		want[off] = 1
		must(v.WriteAt(want[off:off+1], int64(off)))
	}
	taken := filepath.Join(dir, "taken")
	check(os.WriteFile(taken, []byte("another layer"), 0o600))
	wantErr(t, errOf(v.Cut(taken)), fs.ErrExist)
	wantErr(t, errOf(v.Cut(filepath.Join(dir, "missing", "sealed"))), fs.ErrNotExist)
	wantBytes(t, v, 0, want)

	// The index shrinks, so the file must too.
	clear(want)
	check(v.Zero(0, v.Size()))
	copy(want[sectorSize:], "after")
	must(v.WriteAt([]byte("after"), sectorSize))
	cut(t, v, filepath.Join(dir, "sealed"))
	wantBytes(t, openFile(t, filepath.Join(dir, "sealed")), 0, want)
}

func TestCloseRemovesOnlyTheHead(t *testing.T) {
	v, dir := newVolume(t, NewStack(1<<20), 0)
	must(v.WriteAt([]byte("kept"), 0))
	h := cut(t, v, filepath.Join(dir, "sealed"))
	must(v.WriteAt([]byte("lost"), 0))
	check(v.Close())
	if left := must(os.ReadDir(dir)); len(left) != 1 || left[0].Name() != "sealed" {
		t.Fatalf("left %v", left)
	}
	wantBytes(t, h, 0, []byte("kept"))
	wantErr(t, errOf(v.ReadAt(make([]byte, 1), 0)), fs.ErrClosed)
	wantErr(t, errOf(v.WriteAt(make([]byte, 1), 0)), fs.ErrClosed)
	wantErr(t, errOf(v.Cut(filepath.Join(dir, "late"))), fs.ErrClosed)
}

// Writers fill neighbouring slots that share sectors, while the volume is cut
// and its layers are replaced. No write may be lost, or split by a cut.
func TestCutIsAtomicAgainstWriters(t *testing.T) {
	const writers, slot = 4, 1300
	v, dir := newVolume(t, NewStack(1<<20), 0)
	var stop atomic.Bool
	var wg sync.WaitGroup
	defer wg.Wait()
	defer stop.Store(true)
	for w := range int64(writers) {
		wg.Go(func() {
			for i := 0; !stop.Load(); i++ {
				data := bytes.Repeat([]byte{byte(i)}, slot)
				must(v.WriteAt(data, w*slot))
				if !bytes.Equal(read(v, w*slot, slot), data) {
					t.Errorf("writer %d lost write %d", w, i)
					return
				}
			}
		})
	}
	stack := NewStack(v.Size())
	for cuts := 0; cuts < 60 && !t.Failed(); {
		h := cut(t, v, filepath.Join(dir, fmt.Sprint(cuts)))
		if h == nil {
			continue
		}
		cuts++
		check(h.Replace(must(openBytes(packed(t, h))), nil))
		stack = NewStack(v.Size(), stack, h)
		for w := range int64(writers) {
			wantBytes(t, stack, w*slot, bytes.Repeat(read(stack, w*slot, 1), slot))
		}
	}
}

func TestSlowLowerLayerDoesNotHoldUpCut(t *testing.T) {
	lower, entered, release := stalled(full(make([]byte, 1<<20)))
	v, dir := newVolume(t, NewStack(lower.Size(), lower), 0)
	var wg sync.WaitGroup
	wg.Go(func() { read(v, 0, 1) })
	wg.Go(func() { must(v.WriteAt([]byte("edge"), 1)) })
	<-entered
	<-entered
	must(v.WriteAt(make([]byte, pageSize), pageSize))
	cut(t, v, filepath.Join(dir, "sealed"))
	close(release)
	wg.Wait()
	wantBytes(t, v, 1, []byte("edge"))
}

func TestReadCachedGivesTheBytesOrDeclines(t *testing.T) {
	const size = 16 * pageSize
	want := content(seeded(3), size)
	slow, _, _ := stalled(flat{bytes.NewReader(want), []Extent{{Offset: size - pageSize, Length: pageSize}}})
	v, dir := newVolume(t, NewStack(size, slow), 0)
	clear(want[:2*pageSize])
	must(v.WriteAt(want[2*pageSize:size-pageSize], 2*pageSize))
	if !fsutil.Peek(v.head.file.Fd(), make([]byte, 1), lsmtFrameSize) {
		t.Skip("the filesystem cannot refuse a read that would wait")
	}
	cut(t, v, filepath.Join(dir, "cut"))
	copy(want[5*pageSize-7:], "in the head, across sectors")
	must(v.WriteAt(want[5*pageSize-7:][:100], 5*pageSize-7))
	clear(want[7*pageSize : 8*pageSize])
	check(v.Zero(7*pageSize, pageSize))

	p := bytes.Repeat([]byte{0xee}, size-pageSize)
	if !readCached(v, p, 0) || !bytes.Equal(p, want[:len(p)]) {
		t.Error("a gap, a cut, the head and zeros are not all at hand")
	}
	if readCached(v, p, 1) || readCached(v, p[:2], size-1) || readCached(v, p[:1], -1) {
		t.Error("a slow layer, or what is out of range, is at hand")
	}
	v.gate.Lock()
	if readCached(v, p, 0) {
		t.Error("it read during a cut")
	}
	v.gate.Unlock()
	if check(v.Close()); readCached(v, p, 0) {
		t.Error("it read after Close")
	}
}

func readCached(v *Volume, p []byte, off int64) bool {
	return v.PassCached(make([]byte, len(p)), off, func(pieces [][]byte) error {
		copy(p, bytes.Join(pieces, nil))
		return nil
	})
}
