package bench

import (
	"strings"
	"testing"

	"agentenv/vmm"
)

func TestDensityIsJudgedByTheWholeCount(t *testing.T) {
	for _, c := range []struct {
		forks, worked, resumed float64
		missed                 int
	}{{128, 819, 1092, 0}, {129, 819, 1092, 1}, {128, 820, 1093, 2}, {-5, 0, -900, 3}} {
		r := DensityReport{Guests: 16, Guest: vmm.Shape{MemoryMB: 1024}}
		r.Forks.Total, r.Worked.Memory.Total, r.Resumed.Memory.Total = c.forks, c.worked, c.resumed
		r.judge()
		var out strings.Builder
		if err := r.Print(&out); err != nil || strings.Count(out.String(), "MISSED") != c.missed {
			t.Errorf("%+v: %v\n%s", c, err, &out)
		}
	}
}

func TestSumByNameReadsTheKernelsTables(t *testing.T) {
	if got := sumByName("MemFree:   2048 kB\nRssAnon:\t  1024 kB\n", 1<<10); got["MemFree"] != 2 || got["RssAnon"] != 1 {
		t.Errorf("got %v", got)
	}
	if got := sumByName("  pagesets\n    cpu: 0\n      count:    256\n    cpu: 1\n      count:    512\n", 4096)["count"]; got != 3 {
		t.Errorf("got %v", got)
	}
}
