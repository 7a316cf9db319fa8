package pagecache

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/layer"
)

const (
	size  = 4 << 20
	punch = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
)

// source is a layer in memory that counts what is read from it.
type source struct {
	data    []byte
	extents []layer.Extent
	before  func() error // if set, runs ahead of each read
	bytes   atomic.Int64
	reads   atomic.Int64
}

func newSource(size int) *source {
	s := &source{data: make([]byte, size), extents: []layer.Extent{{Length: int64(size)}}}
	must(rand.NewChaCha8([32]byte{byte(size >> 12)}).Read(s.data))
	return s
}

func (s *source) Size() int64             { return int64(len(s.data)) }
func (s *source) Extents() []layer.Extent { return s.extents }

func (s *source) ReadAt(p []byte, off int64) (int, error) {
	if s.before != nil {
		if err := s.before(); err != nil {
			return 0, err
		}
	}
	s.bytes.Add(int64(len(p)))
	s.reads.Add(1)
	return copy(p, s.data[off:]), nil
}

// stall makes reads announce themselves, then wait for release to be closed.
func (s *source) stall() (entered, release chan struct{}) {
	entered, release = make(chan struct{}, 1024), make(chan struct{})
	s.before = func() error {
		entered <- struct{}{}
		<-release
		return nil
	}
	return entered, release
}

func mounted(t *testing.T) *FS {
	export := must(Mount(filepath.Join(t.TempDir(), "export")))
	t.Cleanup(func() { check(export.Close()) })
	return export
}

func opener(t *testing.T, export *FS, name string, flags int) *client {
	c := newClient(t)
	c.do(request{Op: "open", Path: filepath.Join(export.dir, name), Flags: flags})
	return c
}

func mapper(t *testing.T, export *FS, name string, flags int) *client {
	c := opener(t, export, name, flags)
	c.do(request{Op: "map", N: c.do(request{Op: "size"}).N})
	return c
}

// sees checks what a "read" or a "load" gives.
func (c *client) sees(op string, off int64, want []byte) {
	c.t.Helper()
	if got := c.do(request{Op: op, Off: off, N: int64(len(want))}); !bytes.Equal(got.Data, want) {
		c.t.Fatalf("%s of %d bytes at %d gave other bytes", op, len(want), off)
	}
}

func eventually(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !happened(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func TestMappersSharePagesButNotWrites(t *testing.T) {
	export, src := mounted(t), newSource(size)
	check(export.Share("memory", src))
	first := mapper(t, export, "memory", unix.O_RDONLY)
	first.sees("load", 0, src.data)
	first.do(request{Op: "store", Off: 5000, Data: []byte("private")})
	second := mapper(t, export, "memory", unix.O_RDWR)
	second.sees("load", 0, src.data)
	first.sees("load", 5000, []byte("private"))
	first.kill()
	second.kill()
	opener(t, export, "memory", unix.O_RDONLY).sees("read", 0, src.data)
	if n := src.bytes.Load(); n != size {
		t.Fatalf("read %d bytes of a source of %d", n, size)
	}
}

func TestColdFaultReadsLittle(t *testing.T) {
	export, src := mounted(t), newSource(size)
	check(export.Share("memory", src))
	c := mapper(t, export, "memory", unix.O_RDONLY)
	c.sees("load", size/2, src.data[size/2:][:1])
	if n := c.do(request{Op: "cached"}).N * pageSize; n != readahead {
		t.Fatalf("one fault cached %d bytes", n)
	}
}

func TestSharedFileCannotBeChanged(t *testing.T) {
	export, src := mounted(t), newSource(size)
	check(export.Share("memory", src))
	sibling := mapper(t, export, "memory", unix.O_RDONLY)
	sibling.sees("load", 0, src.data)
	sibling.do(request{Op: "store", Off: size - pageSize, Data: []byte("private")})
	want := slices.Clone(src.data)
	copy(want[size-pageSize:], "private")

	c := opener(t, export, "memory", unix.O_RDWR)
	c.expect(unix.EPERM, request{Op: "truncate", N: pageSize})
	c.expect(unix.EPERM, request{Op: "fallocate", Flags: unix.FALLOC_FL_ZERO_RANGE, N: pageSize})
	c.expect(unix.EPERM, request{Op: "fallocate", Flags: punch, Off: 100, N: 100})
	c.do(request{Op: "fallocate", Flags: punch, Off: pageSize, N: pageSize})
	c.do(request{Op: "fallocate", Flags: punch, Off: size / 2, N: size / 2})
	c.do(request{Op: "fsync"})
	sibling.sees("load", 0, want)

	for _, off := range []int64{0, 3*pageSize + 100, size} {
		c.expect(unix.EPERM, request{Op: "write", Off: off, Data: make([]byte, 2*pageSize)})
	}
	eventually(t, "the refused writes are undone", func() bool {
		return bytes.Equal(sibling.do(request{Op: "load", N: size}).Data, want)
	})
	if n := c.do(request{Op: "size"}).N; n != size {
		t.Fatalf("size is %d", n)
	}
	c.expect(unix.EPERM, request{Op: "open", Path: filepath.Join(export.dir, "memory"), Flags: unix.O_RDWR | unix.O_TRUNC})
}

func TestReadErrorIsNeverZeros(t *testing.T) {
	export, src := mounted(t), newSource(size+512)
	var healed atomic.Bool
	src.before = func() error {
		if healed.Load() {
			return nil
		}
		return errors.New("store is unreachable")
	}
	check(export.Share("memory", src))
	c := mapper(t, export, "memory", unix.O_RDONLY)
	c.expect(unix.EIO, request{Op: "read", N: 1})
	c.expect(unix.EFAULT, request{Op: "load", Off: size / 2, N: 1})
	healed.Store(true)
	c.sees("load", 0, src.data)
}

func TestSlowFileDoesNotStallOthers(t *testing.T) {
	export, slow, fast := mounted(t), newSource(size), newSource(size)
	entered, release := slow.stall()
	defer close(release)
	check(export.Share("slow", slow))
	check(export.Share("fast", fast))
	const waiting = 16 // above the default limit on background requests
	for i := range int64(waiting) {
		mapper(t, export, "slow", unix.O_RDONLY).send(request{Op: "load", Off: i * size / waiting, N: 1})
		<-entered
	}
	mapper(t, export, "fast", unix.O_RDONLY).sees("load", 0, fast.data)
}

func TestRemoveFreesPagesAndTheName(t *testing.T) {
	export, old, next := mounted(t), newSource(size), newSource(pageSize)
	path := filepath.Join(export.dir, "memory")
	check(export.Share("memory", old))
	c := mapper(t, export, "memory", unix.O_RDONLY)
	c.sees("load", 0, old.data)
	inode := c.do(request{Op: "inode", Path: path}).N

	check(export.Remove("memory"))
	if n := c.do(request{Op: "cached"}).N; n != 0 {
		t.Errorf("%d pages are still cached", n)
	}
	c.expect(unix.ENOENT, request{Op: "inode", Path: path})
	check(export.Share("memory", next))
	c.expect(unix.EIO, request{Op: "read", N: 1})
	c.expect(unix.EFAULT, request{Op: "load", N: 1})
	if c.do(request{Op: "inode", Path: path}).N == inode {
		t.Error("the inode number was used again")
	}
	opener(t, export, "memory", unix.O_RDONLY).sees("read", 0, next.data)
}

func TestRemoveWaitsForReads(t *testing.T) {
	export, src := mounted(t), newSource(size)
	entered, release := src.stall()
	check(export.Share("memory", src))
	mapper(t, export, "memory", unix.O_RDONLY).send(request{Op: "load", N: 1})
	<-entered
	readsAtReturn := make(chan int64)
	go func() {
		check(export.Remove("memory"))
		readsAtReturn <- src.reads.Load()
	}()
	next := newSource(pageSize)
	eventually(t, "the name is free", func() bool { return export.Share("memory", next) == nil })
	opener(t, export, "memory", unix.O_RDONLY).sees("read", 0, next.data)
	close(release)
	if <-readsAtReturn == 0 {
		t.Fatal("Remove returned during a read")
	}
}

func TestDropZerosKeepsDataAndPrivatePages(t *testing.T) {
	export, src := mounted(t), newSource(size)
	src.extents = []layer.Extent{{Offset: pageSize + 512, Length: pageSize}, {Offset: size / 2, Length: size / 4, Zero: true}}
	clear(src.data[:pageSize+512])
	clear(src.data[2*pageSize+512:])
	check(export.Share("memory", src))
	c := mapper(t, export, "memory", unix.O_RDONLY)
	c.sees("load", 0, src.data)
	c.do(request{Op: "store", Off: size / 2, Data: []byte("private")})
	check(export.DropZeros("memory"))
	if n := c.do(request{Op: "cached"}).N; n != 2 {
		t.Errorf("%d pages are cached, want the 2 with data", n)
	}
	c.sees("load", size/2, []byte("private"))
	c.sees("load", 0, src.data[:size/2])
}

func exportDisk(t *testing.T, export *FS, src *source, quota int64) *layer.Volume {
	v := must(layer.NewVolume(layer.NewStack(src.Size(), src), filepath.Join(t.TempDir(), "head"), quota))
	t.Cleanup(func() { check(v.Close()) })
	check(export.Disk("disk", v))
	return v
}

func TestDisk(t *testing.T) {
	export, src := mounted(t), newSource(size)
	v := exportDisk(t, export, src, 0)
	c := opener(t, export, "disk", unix.O_RDWR)
	c.sees("read", 0, src.data[:maxIO])
	if n := src.reads.Load(); n > 2 { // two if the buffer starts inside a page
		t.Errorf("a read of %d bytes came in %d pieces", maxIO, n)
	}

	want, data := slices.Clone(src.data), newSource(2*maxIO+pageSize).data
	c.do(request{Op: "write", Off: 777, Data: data})
	copy(want[777:], data)
	c.do(request{Op: "fallocate", Flags: punch, Off: 1000, N: 10000})
	clear(want[1000:11000])
	c.do(request{Op: "fallocate", Flags: unix.FALLOC_FL_ZERO_RANGE, Off: 3 << 20, N: pageSize})
	clear(want[3<<20:][:pageSize])
	c.do(request{Op: "fallocate", Flags: punch, Off: size - 10, N: 100})
	clear(want[size-10:])
	c.expect(unix.ENOSPC, request{Op: "write", Off: size, Data: data[:1]})
	c.expect(unix.ENOSPC, request{Op: "fallocate", Flags: unix.FALLOC_FL_ZERO_RANGE, Off: size, N: 1})
	c.expect(unix.EPERM, request{Op: "truncate", N: 0})

	got := make([]byte, size)
	if must(v.ReadAt(got, 0)); !bytes.Equal(got, want) {
		t.Fatal("the volume lacks writes that have returned")
	}
	c.sees("read", 0, want)
	c.do(request{Op: "fsync"})
	if n := c.do(request{Op: "cached"}).N; n != 0 {
		t.Errorf("%d pages are cached", n)
	}

	check(export.Remove("disk"))
	c.expect(unix.EIO, request{Op: "read", N: 1})
	c.expect(unix.EIO, request{Op: "write", Data: data[:1]})
	c.expect(unix.EIO, request{Op: "fsync"})
}

func TestSyncReportsAnEarlierFailedWrite(t *testing.T) {
	export := mounted(t)
	exportDisk(t, export, newSource(size), pageSize)
	c := opener(t, export, "disk", unix.O_RDWR)
	c.do(request{Op: "write", Data: make([]byte, pageSize)})
	c.expect(unix.ENOSPC, request{Op: "write", Off: pageSize, Data: make([]byte, pageSize)})
	c.expect(unix.ENOSPC, request{Op: "fsync"})
	c.expect(unix.ENOSPC, request{Op: "close"})
}

func TestOtherUsersNeedABindMount(t *testing.T) {
	export, src := mounted(t), newSource(size)
	check(export.Share("memory", src))
	exportDisk(t, export, src, 0)
	jail := filepath.Dir(export.dir)
	check(os.Chmod(jail, 0o755))
	check(os.Chmod(filepath.Dir(jail), 0o755))
	c := newClient(t)
	names := []string{"memory", "disk"}
	for _, name := range names {
		target := filepath.Join(jail, name)
		check(os.WriteFile(target, nil, 0o600))
		c.do(request{Op: "bind", Path: filepath.Join(export.dir, name), Data: []byte(target)})
		t.Cleanup(func() { check(unix.Unmount(target, unix.MNT_DETACH)) })
	}
	c.do(request{Op: "setuid", N: 54321})
	for _, name := range names {
		c.expect(unix.EACCES, request{Op: "open", Path: filepath.Join(export.dir, name)})
		c.do(request{Op: "open", Path: filepath.Join(jail, name), Flags: unix.O_RDWR})
		c.sees("read", 0, src.data)
	}
	c.do(request{Op: "write", Data: []byte("guest")})
	c.do(request{Op: "fallocate", Flags: punch, N: pageSize})
}

func TestNames(t *testing.T) {
	export, src := mounted(t), newSource(pageSize)
	var want []string
	for i := range 500 {
		want = append(want, fmt.Sprint("snapshot-", i))
		check(export.Share(want[i], src))
	}
	if got := newClient(t).do(request{Op: "list", Path: export.dir}).Names; !slices.Equal(got, want) {
		t.Errorf("listed %d names, want %d in order", len(got), len(want))
	}
	for _, name := range []string{"", ".", "..", "a/b", "a\x00"} {
		if export.Share(name, src) == nil {
			t.Errorf("%q was accepted", name)
		}
	}
	if err := export.Share(want[0], src); !errors.Is(err, fs.ErrExist) {
		t.Errorf("sharing twice: %v", err)
	}
	check(export.Remove(want[0]))
	if err := export.Remove(want[0]); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("removing twice: %v", err)
	}
}

func TestCloseWhileBusy(t *testing.T) {
	export, src := mounted(t), newSource(size)
	entered, release := src.stall()
	check(export.Share("memory", src))
	c := opener(t, export, "memory", unix.O_RDONLY)
	c.send(request{Op: "read", N: 1})
	<-entered
	closed := make(chan error)
	go func() { closed <- export.Close() }()
	if c.receive().Errno == 0 {
		t.Error("a read in flight succeeded")
	}
	close(release)
	check(<-closed)
	if left := must(os.ReadDir(export.dir)); len(left) != 0 {
		t.Errorf("the directory holds %v", left)
	}
	if err := export.Share("late", src); !errors.Is(err, fs.ErrClosed) {
		t.Errorf("sharing after Close: %v", err)
	}
}

func TestChildrenDoNotInheritTheConnection(t *testing.T) {
	mounted(t)
	fds := fmt.Sprintf("/proc/%d/fd", newClient(t).cmd.Process.Pid)
	for _, fd := range must(os.ReadDir(fds)) {
		if target, _ := os.Readlink(filepath.Join(fds, fd.Name())); target == "/dev/fuse" {
			t.Fatal("the child holds /dev/fuse")
		}
	}
}

func TestClearDetachesOnlyDeadMounts(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "export")
	check(Clear(dir))
	server, c := newClient(t), newClient(t)
	server.do(request{Op: "serve", Path: dir})
	check(Clear(dir))
	c.do(request{Op: "open", Path: filepath.Join(dir, "memory")})
	if _, err := Mount(dir); !errors.Is(err, unix.EBUSY) {
		t.Fatalf("mounting over a live server: %v", err)
	}

	server.kill()
	if _, err := Mount(dir); !errors.Is(err, unix.ENOTCONN) {
		t.Fatalf("mounting over a dead server: %v", err)
	}
	check(Clear(dir))
	check(Clear(dir))
	check(must(Mount(dir)).Close())
}
