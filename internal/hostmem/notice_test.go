package hostmem

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/internal/testenv"
)

// A reader fills a real cgroup with cache, so that the kernel has to reclaim.
func TestEachSourceGivesNotice(t *testing.T) {
	m, err := Open()
	testenv.Must(t, err)
	own, v1 := m.OwnCgroup()
	cgroup := testenv.NewCgroup(t, own, v1)
	cgroup.Inside(func() { m, err = Open() })
	testenv.Must(t, err)
	cgroup.Limit(64 * mib)
	holes, err := os.CreateTemp("/var/tmp", "aenv-test-") // holes in a tmpfs, as /tmp may be, are not cached
	testenv.Must(t, err)
	defer os.Remove(holes.Name())
	defer holes.Close()
	testenv.Must(t, holes.Truncate(256*mib))

	sources := m.sources()
	for _, s := range sources {
		defer unix.Close(s.fd)
	}
	silent := slices.DeleteFunc(sources, func(s source) bool { return !strings.HasPrefix(s.name, cgroup.Dir) })
	if len(silent) == 0 {
		t.Fatal("the cgroup has no source")
	}
	ready := func(s source) bool {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(s.fd), Events: s.events}}, 0)
		return n > 0
	}
	if slices.ContainsFunc(silent, ready) {
		t.Fatal("there was notice with no pressure")
	}
	testenv.Eventually(t, func() error {
		testenv.Must(t, exec.Command("sh", "-c", `echo 0 >"$0/cgroup.procs" && exec cat "$1"`, cgroup.Dir, holes.Name()).Run())
		silent = slices.DeleteFunc(silent, func(s source) bool {
			heard := ready(s)
			if heard {
				t.Log("notice from", s.name)
			}
			return heard
		})
		if len(silent) > 0 {
			return fmt.Errorf("no notice from %s", silent[0].name)
		}
		return nil
	})
	if r, err := m.Read(); err != nil || r.Total != 64*mib || r.Cgroup != cgroup.Dir || r.Available < 32*mib {
		t.Fatalf("a cgroup with only cache has %+v, %v", r, err)
	}
}
