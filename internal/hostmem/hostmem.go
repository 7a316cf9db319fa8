// Package hostmem measures memory as the host's kernel sees it: how much this
// process and its children can still be given, and what a process has.
package hostmem

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Reading is the memory that is left under the host's size and under the limit
// of each cgroup that this process is in, whichever is least. Sizes are bytes.
type Reading struct {
	// Total is the least of those limits, and Used what is not available of it.
	Total, Used int64
	// Cgroup is the directory of the cgroup that sets Total, unless the host does.
	Cgroup string
	// Available can be had at no cost to anyone. Cache that is mapped or dirty is no part of it.
	Available int64
	// Obtainable is what keeps the OOM killer away. To Available it adds half of
	// that cache and of the free swap, which the kernel can use, though slowly.
	Obtainable int64
}

// Meter takes readings. It is safe for concurrent use.
type Meter struct {
	proc    string
	cgroups []cgroup // this process's, then its ancestors
}

// Open finds this process's memory cgroups. Their limits may change later.
func Open() (*Meter, error) { return open("/proc") }

func open(proc string) (*Meter, error) {
	cgroups, err := findCgroups(proc)
	if err != nil {
		return nil, fmt.Errorf("find this process's memory cgroup: %w", err)
	}
	m := &Meter{proc, cgroups}
	_, err = m.Read()
	return m, err
}

// scope is the host or one cgroup.
type scope struct {
	total int64
	spare int64 // free, or cache of any kind
	cache int64 // of files, which the kernel can evict
	busy  int64 // mapped or dirty
	swap  int64 // that it may still use
}

func (s scope) reading() Reading {
	spare := max(0, min(s.spare, s.total))
	busy := min(s.busy, s.cache, spare)
	return Reading{Total: s.total, Used: s.total - spare + busy, Available: spare - busy, Obtainable: spare - busy/2 + max(0, s.swap)/2}
}

// Read takes a reading, from a few small files.
func (m *Meter) Read() (Reading, error) {
	host, err := m.readHost()
	if err != nil {
		return Reading{}, err
	}
	least, swap := host.reading(), m.swapAllowed(host.swap)
	least.Obtainable -= (host.swap - swap) / 2 // it is guests that would have to be paged out
	for _, c := range m.cgroups {
		s, limited, err := c.read(host.total)
		if err != nil {
			return Reading{}, err
		}
		if !limited {
			continue
		}
		s.swap = swap
		r := s.reading()
		if r.Total < least.Total {
			least.Total, least.Used, least.Cgroup = r.Total, r.Used, c.dir
		}
		least.Available, least.Obtainable = min(least.Available, r.Available), min(least.Obtainable, r.Obtainable)
	}
	return least, nil
}

func (m *Meter) readHost() (scope, error) {
	info, err := readTable(filepath.Join(m.proc, "meminfo"))
	if err != nil {
		return scope{}, err
	}
	s := scope{
		total: info.sum("MemTotal:"), spare: info.sum("MemAvailable:"),
		cache: info.sum("Active(file):", "Inactive(file):"), busy: info.sum("Mapped:", "Dirty:", "Writeback:"),
	}
	if s.total == 0 {
		return s, errors.New("/proc/meminfo has no MemTotal")
	}
	if info.sum("SwapFree:") > 0 {
		s.swap = m.diskSwap()
	}
	return s, nil
}

// diskSwap leaves out zram, which frees nothing when pages do not compress.
func (m *Meter) diskSwap() (free int64) {
	swaps, _ := os.ReadFile(filepath.Join(m.proc, "swaps")) // none is the safe guess
	for line := range strings.Lines(string(swaps)) {
		var name, kind string
		var size, used int64
		if _, err := fmt.Sscan(line, &name, &kind, &size, &used); err == nil && !strings.HasPrefix(filepath.Base(name), "zram") {
			free += (size - used) << 10
		}
	}
	return free
}

func (m *Meter) swapAllowed(free int64) int64 {
	if free == 0 || readNumber(filepath.Join(m.proc, "sys/vm/swappiness"), 1) == 0 {
		return 0 // in a cgroup, the kernel then kills sooner than it swaps
	}
	for _, c := range m.cgroups {
		free = min(free, c.swapLeft())
	}
	return max(0, free)
}

// table is a file whose lines are a name, a number and perhaps "kB".
type table []byte

func readTable(path string) (table, error) {
	return appendFile(append(make([]byte, 0, 2048), '\n'), path)
}

// appendFile makes half the system calls of os.ReadFile, which counts when thousands of processes are measured.
func appendFile(data []byte, path string) ([]byte, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer func() { _ = unix.Close(fd) }()
	for {
		data = slices.Grow(data, 32)
		switch n, err := unix.Read(fd, data[len(data):cap(data)]); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return nil, &os.PathError{Op: "read", Path: path, Err: err}
		case n == 0:
			return data, nil
		default:
			data = data[:len(data)+n]
		}
	}
}

// sum adds up, in bytes, those of names that it has.
func (t table) sum(names ...string) (sum int64) {
	for _, name := range names {
		if !strings.HasSuffix(name, ":") {
			name += " "
		}
		_, rest, _ := bytes.Cut(t, []byte("\n"+name))
		line, _, _ := bytes.Cut(rest, []byte("\n"))
		number, kibibytes := bytes.CutSuffix(bytes.TrimSpace(line), []byte(" kB"))
		n, _ := strconv.ParseInt(string(number), 10, 64)
		if kibibytes {
			n <<= 10
		}
		sum += n
	}
	return sum
}

// readNumber gives otherwise for a file that is missing, or says "max".
func readNumber(path string, otherwise int64) int64 {
	data, _ := appendFile(nil, path)
	if n, err := strconv.ParseInt(string(bytes.TrimSpace(data)), 10, 64); err == nil {
		return n
	}
	return otherwise
}
