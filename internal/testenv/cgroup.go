package testenv

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// Cgroup is a memory cgroup that a test has made.
type Cgroup struct {
	Dir string
	t   testing.TB
	own string
	v1  bool
}

// NewCgroup makes a cgroup of 1 GiB with no swap, as near to own as it can be.
// The test fails if the kernel kills in it.
func NewCgroup(t testing.TB, own string, v1 bool) Cgroup {
	t.Helper()
	if own == "" {
		t.Fatal("no memory cgroup is mounted")
	}
	// In v2 only the root may have both processes and children with limits.
	parent := own
	if _, err := os.Stat(filepath.Join(own, "cgroup.type")); !v1 && err == nil {
		parent = filepath.Dir(own)
	}
	if !v1 {
		Must(t, os.WriteFile(filepath.Join(parent, "cgroup.subtree_control"), []byte("+memory"), 0))
	}
	dir, err := os.MkdirTemp(parent, "aenv-test-")
	Must(t, err)
	c := Cgroup{dir, t, own, v1}
	t.Cleanup(func() {
		if counts, err := os.ReadFile(c.file("memory.oom_control", "memory.events")); !strings.Contains(string(counts), "\noom_kill 0\n") {
			t.Errorf("the OOM killer acted: %s %v", counts, err)
		}
		Eventually(t, func() error { return removeCgroup(dir, t.Failed()) })
	})
	c.Limit(1 << 30)
	_ = os.WriteFile(c.file("memory.swappiness", "memory.swap.max"), []byte("0"), 0) // a kernel may have no swap
	return c
}

// removeCgroup can take those below it too, which a server that a failed test has killed leaves behind.
func removeCgroup(dir string, below bool) error {
	entries, _ := os.ReadDir(dir) // the removal reports it
	for _, entry := range entries {
		if below && entry.IsDir() {
			_ = removeCgroup(filepath.Join(dir, entry.Name()), below) // likewise
		}
	}
	return os.Remove(dir)
}

func (c Cgroup) file(v1, v2 string) string {
	return filepath.Join(c.Dir, map[bool]string{true: v1, false: v2}[c.v1])
}

// Limit changes its limit. v1 refuses until enough cache has gone.
func (c Cgroup) Limit(bytes int64) {
	Eventually(c.t, func() error {
		return os.WriteFile(c.file("memory.limit_in_bytes", "memory.max"), fmt.Append(nil, bytes), 0)
	})
}

// Inside runs do with this process in the cgroup. What it starts stays there.
func (c Cgroup) Inside(do func()) {
	join := func(dir string) { Must(c.t, os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)) }
	join(c.Dir)
	defer join(c.own)
	do()
}
