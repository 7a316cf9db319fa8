package jail

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// A VMM writes its output, the guest's console included, to a file in its directory. Unlike a
// pipe, that never stalls it, needs no reader, and keeps its last words if it dies with no server.
//
// The file is bounded by where the writing begins: consoleRoom short of the largest offset that
// a tmpfs has. Writes beyond that fail, and both VMMs then drop the bytes. A server that is
// there reads the file as it fills, and moves the offset back.
const (
	consoleFile  = "console"
	consoleRoom  = 64 << 10
	consoleStart = math.MaxInt64 - consoleRoom
)

// tailLimit is how much of the end of the output is remembered.
const tailLimit = 2048

// crashLine matches the lines that say why and where a kernel died.
var crashLine = regexp.MustCompile(`(Kernel panic - |BUG: |Oops: |RIP: 0010:)[^\n]{0,200}\n`)

const maxCrashLines = 6

type console struct {
	mu    sync.Mutex
	file  *os.File // shares its offset with the VMM's output; nil once closed
	watch int      // of its next change
	read  int64    // bytes since consoleStart
	tail  []byte
	crash []string // kept apart, since the trace after them pushes them out of tail
}

func createConsole(dir string) (*os.File, error) {
	path := filepath.Join(dir, consoleFile)
	fd, err := unix.Open(path, unix.O_CREAT|unix.O_EXCL|unix.O_RDWR|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, &os.PathError{Op: "create", Path: path, Err: err}
	}
	f := os.NewFile(uintptr(fd), path)
	if _, err := f.Seek(consoleStart, io.SeekStart); err != nil {
		return nil, errors.Join(fmt.Errorf("a VM's directory must be on a tmpfs: %w", err), f.Close())
	}
	return f, nil
}

// leftConsole is what a VMM that has exited wrote in dir, if anything.
func leftConsole(dir string) *console {
	c := &console{}
	if c.file, _ = os.OpenFile(filepath.Join(dir, consoleFile), os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0); c.file != nil {
		c.close()
	}
	return c
}

// follow reads what is new, and has itself called again after the next change.
func (c *console) follow() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.file == nil {
		return
	}
	c.watch = changes().once(c.file, c.follow)
	if c.catchUp(); c.read > consoleRoom/2 {
		// What is written in this instant is lost, and reads as zeros.
		if _, err := c.file.Seek(consoleStart, io.SeekStart); err == nil && c.file.Truncate(0) == nil {
			c.read = 0
		}
	}
}

func (c *console) catchUp() {
	st, err := c.file.Stat()
	if err != nil || !st.Mode().IsRegular() || st.Size() <= consoleStart+c.read {
		return
	}
	fresh := make([]byte, st.Size()-consoleStart-c.read)
	n, _ := c.file.ReadAt(fresh, consoleStart+c.read) // the next change brings another try
	c.read += int64(n)
	all := append(c.tail, bytes.TrimLeft(fresh[:n], "\x00")...)
	for _, match := range crashLine.FindAll(all, -1) {
		if line := string(bytes.TrimSpace(match)); len(c.crash) < maxCrashLines && !slices.Contains(c.crash, line) {
			c.crash = append(c.crash, line)
		}
	}
	c.tail = bytes.Clone(all[max(0, len(all)-tailLimit):])
}

func (c *console) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watch != 0 {
		changes().cancel(c.watch)
	}
	c.catchUp()
	c.file.Close()
	c.file = nil
}

// explain adds to err what became of the VMM, and what it or its guest last said.
func (c *console) explain(err error, fate string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.file != nil {
		c.catchUp()
	}
	if len(c.crash) > 0 {
		return fmt.Errorf("%w; %s after the guest said %q", err, fate, strings.Join(c.crash, "; "))
	}
	return fmt.Errorf("%w; %s, last output %q", err, fate, bytes.TrimSpace(c.tail))
}
