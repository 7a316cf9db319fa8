package repo_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/internal/fsutil"
	"agentenv/internal/testenv"
	"agentenv/repo"
)

func mountTmpfs(t *testing.T, size string) string {
	dir := t.TempDir()
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size="+size))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	return dir
}

func TestPosixFullDisk(t *testing.T) {
	cfg, ctx := repo.Config{Dir: mountTmpfs(t, "1m")}, t.Context()
	r := open(t, cfg)
	put(t, r, repo.Templates, "t", []byte("old"))
	_, old, err := r.Load(ctx, repo.Templates, "t")
	must(t, err)
	_, err = r.Put(ctx, repo.Templates, "t", fsutil.Bytes(make([]byte, 2<<20)))
	is(t, err, unix.ENOSPC)
	put(t, r, repo.Layers, "a", make([]byte, 900<<10)) // the failure has given its room back

	is(t, os.WriteFile(filepath.Join(cfg.Dir, "rest"), make([]byte, 1<<20), 0o600), unix.ENOSPC)
	r = open(t, cfg)
	is(t, r.Swap(ctx, repo.Templates, "t", old, []byte("new")), unix.ENOSPC)
	holds(t, r, repo.Templates, "t", []byte("old"))
	must(t, r.Delete(ctx, repo.Layers, "a"))
	must(t, r.Swap(ctx, repo.Templates, "t", old, []byte("new")))
	if left := names(t, r, "tmp", ""); left != nil || !r.Local() {
		t.Fatalf("%v are left; local is %v", left, r.Local())
	}
}

func TestPosixGoneIsNotMissing(t *testing.T) {
	dir := t.TempDir()
	cfg := repo.Config{Dir: filepath.Join(dir, "repo")}
	r := open(t, cfg)
	put(t, r, repo.Layers, "a", []byte("x"))

	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
	allFail(t, r, "")
	must(t, os.Mkdir(cfg.Dir, 0o700)) // a bare mount point
	allFail(t, r, "")
	open(t, cfg)
	allFail(t, r, "another is in its place")
	must(t, unix.Unmount(dir, unix.MNT_DETACH))
	holds(t, r, repo.Layers, "a", []byte("x"))

	must(t, os.RemoveAll(filepath.Join(cfg.Dir, "layers")))
	allFail(t, r, "layers")
}

// tmpfs is one of the filesystems that move a name when it is replaced.
func TestPosixListMissesNothingReplaced(t *testing.T) {
	node, all := nodesOf(t, repo.Config{Dir: mountTmpfs(t, "64m")}), []string{}
	writer, reader := node("a"), node("b")
	for i := range 1000 {
		all = append(all, fmt.Sprintf("%0100d", i))
		put(t, writer, repo.Pins, all[i], nil)
	}
	var stop atomic.Bool
	var writers errgroup.Group
	writers.Go(func() (err error) {
		for i := 0; err == nil && !stop.Load(); i += 7 {
			_, err = writer.Put(t.Context(), repo.Pins, all[i%len(all)], fsutil.Bytes(nil))
		}
		return err
	})
	defer func() { stop.Store(true); must(t, writers.Wait()) }()
	for range 60 {
		if got := names(t, reader, repo.Pins, ""); !slices.Equal(got, all) {
			t.Fatalf("a listing has %d of %d", len(got), len(all))
		}
	}
}

func TestPosixSwapAcrossProcesses(t *testing.T) {
	if dir := os.Getenv("RACE_IN"); dir != "" {
		must(t, increment(t.Context(), open(t, repo.Config{Dir: dir}), 200))
		return
	}
	dir := mountTmpfs(t, "1m")
	var racers errgroup.Group
	for range 3 {
		cmd := exec.Command(os.Args[0], "-test.run", t.Name())
		cmd.Env = append(os.Environ(), "RACE_IN="+dir)
		racers.Go(cmd.Run)
	}
	must(t, racers.Wait())
	holds(t, open(t, repo.Config{Dir: dir}), repo.Claims, "counter", []byte("600"))
}

func TestPosixLayersLeaveThePageCache(t *testing.T) {
	dir := t.TempDir()
	var st unix.Statfs_t
	if must(t, unix.Statfs(dir, &st)); st.Type == unix.TMPFS_MAGIC {
		t.Skip("the files of a tmpfs are its page cache")
	}
	r, data := open(t, repo.Config{Dir: dir}), random(4<<20)
	cached := func(path string) int {
		f, err := os.Open(filepath.Join(dir, path))
		must(t, err)
		defer f.Close()
		m, err := unix.Mmap(int(f.Fd()), 0, len(data), unix.PROT_READ, unix.MAP_SHARED)
		must(t, err)
		pages := make([]byte, len(data)/4096)
		// mincore writes one byte for each page of m, which pages has.
		_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&m[0])), uintptr(len(m)), uintptr(unsafe.Pointer(&pages[0])))
		if must(t, unix.Munmap(m)); errno != 0 {
			t.Fatal(errno)
		}
		return bytes.Count(pages, []byte{1})
	}
	put(t, r, repo.States, "a", data)
	put(t, r, repo.Layers, "a", data)
	must(t, r.ReadAt(t.Context(), repo.Layers, "a", make([]byte, 3<<20), 1234))
	if state, layer := cached("states/a"), cached("layers/a"); state == 0 || layer > 0 {
		t.Fatalf("%d pages of a state are cached, and %d of a layer", state, layer)
	}
}

// unreliable is a network filesystem that fails or hangs when it is told to.
type unreliable struct {
	fuse.RawFileSystem
	hang   sync.RWMutex // held to hang reads and writes
	looked atomic.Pointer[func(name string) syscall.Errno]
	reads  atomic.Int32
}

func (u *unreliable) Lookup(cancel <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if looked := u.looked.Load(); looked != nil {
		if errno := (*looked)(name); errno != 0 {
			return fuse.Status(errno)
		}
	}
	return u.RawFileSystem.Lookup(cancel, in, name, out)
}

func (u *unreliable) Read(cancel <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	u.hang.RLock()
	defer u.hang.RUnlock()
	defer u.reads.Add(1)
	return u.RawFileSystem.Read(cancel, in, buf)
}

func (u *unreliable) Write(cancel <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	u.hang.RLock()
	defer u.hang.RUnlock()
	return u.RawFileSystem.Write(cancel, in, data)
}

// Init keeps the kernel from going round this filesystem to the files beneath.
func (u *unreliable) Init(*fuse.Server) {}

func mountUnreliable(t *testing.T, timeout time.Duration) (*unreliable, *repo.Repo) {
	root, err := fs.NewLoopbackRoot(t.TempDir())
	must(t, err)
	dir, u := t.TempDir(), &unreliable{RawFileSystem: fs.NewNodeFS(root, &fs.Options{})}
	server, err := fuse.NewServer(u, dir, &fuse.MountOptions{DirectMountStrict: true, DisableSplice: true})
	must(t, err)
	go server.Serve()
	must(t, server.WaitMount())
	t.Cleanup(func() { testenv.Eventually(t, server.Unmount) })
	return u, open(t, repo.Config{Dir: dir, Timeout: timeout})
}

func TestPosixHungMount(t *testing.T) {
	u, r := mountUnreliable(t, time.Second)
	put(t, r, repo.Layers, "a", []byte("old"))
	u.hang.Lock()
	free := sync.OnceFunc(u.hang.Unlock)
	defer free()
	buf, reads := make([]byte, 3), u.reads.Load()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	is(t, r.ReadAt(ctx, repo.Layers, "a", buf, 0), context.DeadlineExceeded)
	allFail(t, r, "has not answered in 1s")
	free()
	testenv.Eventually(t, func() error {
		if left := names(t, r, "tmp", ""); left != nil || u.reads.Load() == reads || repo.Stuck(r) > 0 {
			return fmt.Errorf("%d calls are stuck, and %v are left", repo.Stuck(r), left)
		}
		return nil
	})
	// Nothing that was given up has taken effect since.
	if holds(t, r, repo.Layers, "a", []byte("old")); !bytes.Equal(buf, make([]byte, 3)) || r.Local() {
		t.Fatalf("the buffer holds %q; local is %v", buf, r.Local())
	}
}

func TestPosixStaleHandlesAndErrors(t *testing.T) {
	u, r := mountUnreliable(t, 0)
	put(t, r, repo.Layers, "a", []byte("old"))
	fail := func(errno syscall.Errno, times int32) {
		var seen atomic.Int32
		u.looked.Store(new(func(name string) syscall.Errno {
			if name == "a" && seen.Add(1) <= times {
				return errno
			}
			return 0
		}))
	}
	const beyondTheKernel = 6 // which tries once more itself
	fail(unix.ESTALE, beyondTheKernel)
	holds(t, r, repo.Layers, "a", []byte("old"))
	fail(unix.ESTALE, beyondTheKernel)
	must(t, r.ReadAt(t.Context(), repo.Layers, "a", make([]byte, 3), 0))
	fail(unix.ESTALE, beyondTheKernel)
	equal := slices.Equal(names(t, r, repo.Layers, ""), []string{"a"})
	fail(unix.ESTALE, beyondTheKernel)
	put(t, r, repo.Layers, "a", []byte("new"))
	if holds(t, r, repo.Layers, "a", []byte("new")); !equal {
		t.Error("a stale object was not listed")
	}
	fail(unix.EIO, 1000)
	allFail(t, r, "input/output error")
}

func TestPosixLeavesOutStrangers(t *testing.T) {
	dir := t.TempDir()
	r := open(t, repo.Config{Dir: dir})
	for _, name := range []string{".nfs0001", ".DS_Store", "README", "a"} {
		must(t, os.WriteFile(filepath.Join(dir, "layers", name), nil, 0o600))
	}
	must(t, os.Mkdir(filepath.Join(dir, "layers", "old"), 0o700))
	if got := strings.Join(names(t, r, repo.Layers, ""), " "); got != "a" {
		t.Fatal(got)
	}
}

// BenchmarkPosixReadAt's floor is a direct read of a file that is already open.
func BenchmarkPosixReadAt(b *testing.B) {
	dir := b.TempDir()
	r, data := open(b, repo.Config{Dir: dir}), random(64<<20)
	put(b, r, repo.Layers, "a", data)
	f, err := os.OpenFile(filepath.Join(dir, "layers/a"), os.O_RDONLY|unix.O_DIRECT, 0)
	must(b, err)
	defer f.Close()
	for _, size := range []int{64 << 10, 1 << 20} {
		for i, from := range []io.ReaderAt{f, r.Reader(b.Context(), repo.Layers, "a")} {
			b.Run(fmt.Sprintf("%dKiB/%s", size>>10, []string{"floor", "repo"}[i]), func(b *testing.B) {
				b.SetBytes(int64(size))
				for buf, off := make([]byte, size), 0; b.Loop(); off = (off + 7*size) % len(data) {
					_, err := from.ReadAt(buf, int64(off))
					must(b, err)
				}
			})
		}
	}
}
