package pagecache

import (
	"encoding/gob"
	"errors"
	"io"
	"os"
	"os/exec"
	"runtime/debug"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/internal/isolate"
)

// The test process serves the mount, so child processes do all the file access.
const clientVariable = "AENV_PAGECACHE_CLIENT"

func TestMain(m *testing.M) {
	if os.Getenv(clientVariable) != "" {
		obey()
		return
	}
	isolate.Main(m)
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

type request struct {
	Op, Path string
	Flags    int
	Off, N   int64
	Data     []byte
}

type reply struct {
	Errno syscall.Errno // EFAULT stands for SIGBUS
	N     int64
	Data  []byte
	Names []string
}

// client is a child process with one open file and one private mapping of it.
type client struct {
	t        *testing.T
	cmd      *exec.Cmd
	requests *gob.Encoder
	replies  *gob.Decoder
}

func newClient(t *testing.T) *client {
	cmd := exec.Command(must(os.Executable()))
	cmd.Env, cmd.Stderr = append(os.Environ(), clientVariable+"=1"), os.Stderr
	c := &client{t, cmd, gob.NewEncoder(must(cmd.StdinPipe())), gob.NewDecoder(must(cmd.StdoutPipe()))}
	check(cmd.Start())
	t.Cleanup(c.kill)
	return c
}

func (c *client) kill() {
	_ = c.cmd.Process.Kill() // it may be dead already
	_ = c.cmd.Wait()         // which reports the signal
}

func (c *client) send(r request) { check(c.requests.Encode(r)) }

func (c *client) receive() (r reply) {
	check(c.replies.Decode(&r))
	return r
}

// expect runs r, which must end in want.
func (c *client) expect(want syscall.Errno, r request) reply {
	c.t.Helper()
	c.send(r)
	got := c.receive()
	if got.Errno != want {
		c.t.Fatalf("%s %s at %d: got %q, want %q", r.Op, r.Path, r.Off, got.Errno, want)
	}
	return got
}

func (c *client) do(r request) reply {
	c.t.Helper()
	return c.expect(0, r)
}

// obey is the child's main function.
func obey() {
	debug.SetPanicOnFault(true)
	requests, replies := gob.NewDecoder(os.Stdin), gob.NewEncoder(os.Stdout)
	var c child
	for {
		var r request
		if err := requests.Decode(&r); errors.Is(err, io.EOF) {
			return
		}
		var out reply
		if err := c.run(r, &out); err != nil && !errors.As(err, &out.Errno) {
			panic(err)
		}
		check(replies.Encode(out))
	}
}

type child struct {
	fd      int
	mapping []byte
}

func (c *child) run(r request, out *reply) (err error) {
	var n int
	var stat unix.Stat_t
	switch r.Op {
	case "open":
		c.fd, err = unix.Open(r.Path, r.Flags, 0)
	case "close":
		err = unix.Close(c.fd)
	case "inode":
		err = unix.Stat(r.Path, &stat)
		out.N = int64(stat.Ino)
	case "size":
		err = unix.Fstat(c.fd, &stat)
		out.N = stat.Size
	case "read":
		out.Data = make([]byte, r.N)
		n, err = unix.Pread(c.fd, out.Data, r.Off)
		out.Data = out.Data[:max(n, 0)]
	case "write":
		n, err = unix.Pwrite(c.fd, r.Data, r.Off)
		out.N = int64(n)
	case "truncate":
		err = unix.Ftruncate(c.fd, r.N)
	case "fallocate":
		err = unix.Fallocate(c.fd, uint32(r.Flags), r.Off, r.N)
	case "fsync":
		err = unix.Fsync(c.fd)
	case "list":
		dir := must(os.Open(r.Path))
		out.Names, err = dir.Readdirnames(0)
		check(dir.Close())
	case "bind":
		err = unix.Mount(r.Path, string(r.Data), "", unix.MS_BIND, "")
	case "setuid":
		err = syscall.Setuid(int(r.N))
	case "serve":
		err = must(Mount(r.Path)).Share("memory", newSource(pageSize))
	default:
		err = c.runMapped(r, out)
	}
	return err
}

func (c *child) runMapped(r request, out *reply) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			if _, fault := cause.(interface{ Addr() uintptr }); !fault {
				panic(cause)
			}
			err = unix.EFAULT
		}
	}()
	switch r.Op {
	case "map":
		c.mapping, err = unix.Mmap(c.fd, 0, int(r.N), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	case "load":
		out.Data = make([]byte, r.N)
		copy(out.Data, c.mapping[r.Off:])
	case "store":
		copy(c.mapping[r.Off:], r.Data)
	case "cached":
		out.N, err = c.cachedPages()
	default:
		panic("unknown request " + r.Op)
	}
	return err
}

// cachedPages counts the file's pages in the page cache.
func (c *child) cachedPages() (int64, error) {
	var stat unix.Cachestat_t
	err := unix.Cachestat(uint(c.fd), &unix.CachestatRange{}, &stat, 0)
	return int64(stat.Cache), err
}
