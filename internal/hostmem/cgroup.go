package hostmem

import (
	"math"
	"os"
	"path/filepath"

	cgroups "agentenv/internal/cgroup"
)

const unlimited = math.MaxInt64

type cgroup struct {
	dir string
	v1  bool
	// hidden is the limit of ancestors that a container cannot see, which only v1 tells.
	hidden int64
}

// OwnCgroup is the directory of this process's memory cgroup, or "" if none is mounted.
func (m *Meter) OwnCgroup() (dir string, v1 bool) {
	if len(m.cgroups) == 0 {
		return "", false
	}
	return m.cgroups[0].dir, m.cgroups[0].v1
}

func findCgroups(proc string) ([]cgroup, error) {
	places, err := cgroups.Find(proc, 0)
	if own, mounted := places[cgroups.Memory]; mounted {
		return lineage(own), nil
	}
	return nil, err
}

func lineage(own cgroups.Place) (all []cgroup) {
	for dir := own.Dir; len(dir) > len(own.Top); dir = filepath.Dir(dir) {
		all = append(all, cgroup{dir, own.V1, unlimited})
	}
	last := cgroup{own.Top, own.V1, unlimited}
	stat, _ := readTable(last.path("memory.stat")) // read reports it, if it matters
	if limit := stat.sum("hierarchical_memory_limit"); limit > 0 && limit < last.limit() {
		last.hidden = limit
	}
	return append(all, last)
}

func (c cgroup) path(file string) string { return c.dir + string(os.PathSeparator) + file }

// limit counts memory.high, since above it guests all but stand still.
func (c cgroup) limit() int64 {
	if c.v1 {
		return min(c.hidden, readNumber(c.path("memory.limit_in_bytes"), unlimited))
	}
	return min(readNumber(c.path("memory.max"), unlimited), readNumber(c.path("memory.high"), unlimited))
}

// read measures a cgroup whose limit is under ceiling.
func (c cgroup) read(ceiling int64) (s scope, limited bool, err error) {
	if s.total = c.limit(); s.total >= ceiling {
		return s, false, nil
	}
	stat, err := readTable(c.path("memory.stat"))
	if c.v1 {
		s.cache, s.busy = stat.sum("total_active_file", "total_inactive_file"), stat.sum("total_mapped_file", "total_dirty", "total_writeback")
		s.spare = s.total - readNumber(c.path("memory.usage_in_bytes"), 0) + s.cache
	} else {
		s.cache, s.busy = stat.sum("active_file", "inactive_file"), stat.sum("file_mapped", "file_dirty", "file_writeback")
		s.spare = s.total - readNumber(c.path("memory.current"), 0) + s.cache + stat.sum("slab_reclaimable")/2
	}
	return s, true, err
}

func (c cgroup) swapLeft() int64 {
	number := func(file string, otherwise int64) int64 { return readNumber(c.path(file), otherwise) }
	if !c.v1 {
		return number("memory.swap.max", unlimited) - number("memory.swap.current", 0)
	}
	if number("memory.swappiness", 1) == 0 {
		return 0
	}
	both := number("memory.memsw.limit_in_bytes", unlimited)
	if both > unlimited/2 {
		return unlimited
	}
	return both - c.limit() - (number("memory.memsw.usage_in_bytes", 0) - number("memory.usage_in_bytes", 0))
}
