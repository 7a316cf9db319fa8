package hostmem

import (
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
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
	all, err := procfs.NewFS(proc)
	if err != nil {
		return nil, err
	}
	self, err := all.Self()
	if err != nil {
		return nil, err
	}
	memberships, err := self.Cgroups()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	mounts, mountErr := self.MountInfo()
	if err := errors.Join(err, mountErr); err != nil {
		return nil, err
	}
	// The controller is in v2 only if no v1 hierarchy has it.
	i := slices.IndexFunc(memberships, func(c procfs.Cgroup) bool { return slices.Contains(c.Controllers, "memory") })
	v1 := i >= 0
	if !v1 {
		if i = slices.IndexFunc(memberships, func(c procfs.Cgroup) bool { return c.HierarchyID == 0 }); i < 0 {
			return nil, nil
		}
	}
	for _, mount := range slices.Backward(mounts) { // a later one may cover an earlier
		if _, memory := mount.SuperOptions["memory"]; v1 && (mount.FSType != "cgroup" || !memory) || !v1 && mount.FSType != "cgroup2" {
			continue
		}
		if below, err := filepath.Rel(mount.Root, memberships[i].Path); err == nil && !strings.HasPrefix(below, "..") {
			return lineage(mount.MountPoint, below, v1), nil
		}
	}
	return nil, nil
}

func lineage(top, below string, v1 bool) (cgroups []cgroup) {
	for ; below != "."; below = filepath.Dir(below) {
		cgroups = append(cgroups, cgroup{filepath.Join(top, below), v1, unlimited})
	}
	last := cgroup{top, v1, unlimited}
	stat, _ := readTable(last.path("memory.stat")) // read reports it, if it matters
	if limit := stat.sum("hierarchical_memory_limit"); limit > 0 && limit < last.limit() {
		last.hidden = limit
	}
	return append(cgroups, last)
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
