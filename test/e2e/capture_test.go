package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/testenv"
	"agentenv/layer"
)

type manifest struct {
	CreatedAt    time.Time
	Memory, Disk []string
}

// latestManifest reads the newest snapshot in the repository.
func (s *server) latestManifest() (latest manifest) {
	for _, name := range filesUnder(s.path("repo/snapshots")) {
		var m manifest
		must(s.t, json.Unmarshal([]byte(s.read("repo/snapshots"+name)), &m))
		if m.CreatedAt.After(latest.CreatedAt) {
			latest = m
		}
	}
	return latest
}

// topLayer returns the MiB that the top of a stack holds, and the MiB of its file.
func (s *server) topLayer(stack []string) (holds, stored int64) {
	f, err := os.Open(s.path("repo/layers/" + stack[len(stack)-1]))
	must(s.t, err)
	defer f.Close()
	st, err := f.Stat()
	must(s.t, err)
	l, err := layer.Open(f, st.Size())
	must(s.t, err)
	for _, e := range l.Extents() {
		if !e.Zero {
			holds += e.Length
		}
	}
	return holds >> 20, st.Size() >> 20
}

func between(t *testing.T, what string, got, low, high int64) {
	t.Helper()
	t.Logf("%s: %d", what, got)
	if got < low || got > high {
		t.Fatalf("%s is %d, want %d to %d", what, got, low, high)
	}
}

func TestCapturesAreIncremental(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(nil)
	b.run("yes 'this compresses' | head -c 48M >/dev/shm/text; head -c 16M /dev/shm/text >text; sync")
	b.snapshot()
	b.awaitDurable()
	first := s.latestManifest()
	holds, stored := s.topLayer(first.Memory)
	between(t, "MiB of memory in the first capture", holds, 64, 256)
	between(t, "MiB that it takes as lz4", stored, 0, holds/3)
	holds, _ = s.topLayer(first.Disk)
	between(t, "MiB of disk in the first capture", holds, 16, 20)

	if s.vmm == "qemu" { // whose diffs are against what it was restored from
		b.pause()
		b.resume()
	}
	b.remember("second", 4)
	id := b.snapshot()
	b.awaitDurable()
	second := s.latestManifest()
	holds, _ = s.topLayer(second.Memory)
	between(t, "MiB of memory in the second capture", holds, 4, 32)
	holds, _ = s.topLayer(second.Disk)
	between(t, "MiB of disk in the second capture", holds, 1, 3)

	b.kill()
	clone := s.create(object{"templateID": id})
	clone.recall("text", "second")
	clone.run("yes 'this compresses' | head -c 48M | cmp - /dev/shm/text && cmp -n 16M text /dev/shm/text")
}

// writer rewrites a file's blocks for ever, past the guest's cache, each time with a
// new number. On SIGUSR1 it compares the disk with its memory of what it wrote.
const writer = `
import mmap, os, random, signal
BLOCK, BLOCKS = 65536, 128
fd = os.open("blocks", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
buf, wrote, asked = mmap.mmap(-1, BLOCK), {}, []
content = lambda n: n.to_bytes(8, "little") * (BLOCK // 8)
signal.signal(signal.SIGUSR1, lambda *_: asked.append(1))
n = 0
while not asked:
    n += 1
    at = n - 1 if n <= BLOCKS else random.randrange(BLOCKS)
    buf[:] = content(n)
    os.pwrite(fd, buf, at * BLOCK)
    wrote[at] = n
    # Each write is checked later too, in case the next one would hide its loss.
    at = random.choice(list(wrote))
    os.preadv(fd, [buf], at * BLOCK)
    assert buf[:] == content(wrote[at]), at
    if n == BLOCKS:
        open("pid", "w").write(str(os.getpid()))
    if n % 16 == 0:
        os.makedirs(f"tree/{n % 7}", exist_ok=True)
        with open(f"tree/{n % 7}/{n % 640}", "wb") as f:
            f.write(content(n))
            os.fsync(f.fileno())
for at, number in wrote.items():
    os.preadv(fd, [buf], at * BLOCK)
    assert buf[:] == content(number), at
print("consistent after", n)
`

func TestCaptureDuringDiskWrites(t *testing.T) {
	s := newServer(t)
	source := s.create(object{"envVars": object{"WRITER": writer}})
	source.run(`python -c "$WRITER" >verdict 2>&1 & until [ -s pid -o -s verdict ]; do sleep 0.2; done`)
	family := []box{source}
	for range 2 {
		family = append(family, source.fork(1)...)
		family[len(family)-1].pause() // one writer at a time is load enough
	}
	source.pause()
	writes := map[string]bool{}
	for _, b := range family {
		b.resume()
		verdict := b.run(`kill -USR1 $(cat pid); until [ -s verdict ]; do sleep 0.2; done; cat verdict`)
		if !strings.HasPrefix(verdict, "consistent after") {
			t.Fatal(verdict)
		}
		writes[verdict] = true
		// With the caches gone, every name and block is read from the disk.
		b.run(`sync; sudo sh -c 'echo 3 >/proc/sys/vm/drop_caches'; cat tree/*/* >/dev/null; ! sudo dmesg | grep -iE 'ext4-fs error|i/o error' >&2`)
		b.kill()
	}
	if len(writes) == 1 {
		t.Fatalf("the writer was not running between the captures: %v", writes)
	}
}

// highMemory prints how many of the pages of a process's data lie above 4 GiB,
// beyond the hole that a large guest has for its devices.
const highMemory = `
import mmap, ctypes, struct
with open("/dev/shm/high", "r+b") as f, open("/proc/self/pagemap", "rb") as pagemap:
    m = mmap.mmap(f.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    pagemap.seek(ctypes.addressof(ctypes.c_char.from_buffer(m)) // 4096 * 8)
    entries = struct.unpack(f"{len(m) // 4096}Q", pagemap.read(len(m) // 4096 * 8))
print(sum(e % 2**55 * 4096 >= 2**32 for e in entries))
`

func TestGuestAbove3GiB(t *testing.T) {
	slow(t)
	s := newServer(t, "--base-memory-mb", "4608")
	b := s.create(object{"envVars": object{"HIGH": highMemory}})
	equal(t, b.info().MemoryMB, 4608)
	b.remember("high", 32)
	high, err := strconv.ParseInt(b.run(`sudo python -c "$HIGH"`), 10, 64)
	must(t, err)
	between(t, "pages of its data above 4 GiB", high, 1024, 8192)

	child := b.fork(1)[0]
	child.recall("high")
	b.kill()
	child.remember("more", 8)
	child.pause()
	s.restart()
	child.resume()
	child.recall("high", "more")
}

func TestStreamCarriesOnThroughCaptures(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(nil)
	var stream errgroup.Group
	var out string
	stream.Go(func() (err error) {
		out, err = s.Envd(b.Sandbox).Run(t.Context(), `touch started; i=0; until [ -e stop ]; do echo $((i++)); sleep 0.01; done; touch stopped`)
		return err
	})
	b.run("until [ -e started ]; do sleep 0.1; done")
	b.snapshot()
	child := b.fork(1)[0]
	// The child's copy of the process has lost its reader, and must not be held up by that.
	child.run("touch stop; until [ -e stopped ]; do sleep 0.1; done")
	b.run("touch stop")
	must(t, stream.Wait())
	lines := strings.Fields(out)
	equal(t, len(lines) > 1, true)
	for i, line := range lines {
		equal(t, line, fmt.Sprint(i))
	}
}

func TestFork100(t *testing.T) {
	slow(t)
	if testenv.InLab() {
		t.Skip("the lab has one emulated CPU")
	}
	s := newServer(t)
	source := s.create(nil)
	source.run("echo inherited >/dev/shm/note")
	children := source.fork(100)
	equal(t, len(children), 100)
	for _, child := range children {
		equal(t, child.run("echo $E2B_SANDBOX_ID $(</dev/shm/note)"), child.ID+" inherited")
	}
}
