package e2e

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"agentenv/bench"
	"agentenv/image/imagetest"
	"agentenv/internal/testenv"
)

// newBenchHost has a home and no server, since a benchmark starts its own.
func newBenchHost(t *testing.T) *server { return &server{t: t, vmm: testenv.VMM(t), home: t.TempDir()} }

// bench runs `aenv bench` for its report, and checks that it leaves nothing behind.
func (s *server) bench(report any, args ...string) {
	s.t.Helper()
	before := takeInventory(s.t, s)
	cmd := s.command(append(append([]string{"bench"}, args...), "--json")...)
	cmd.Stderr = s.t.Output()
	out, err := cmd.Output()
	must(s.t, errors.Join(err, json.Unmarshal(out, report)))
	must(s.t, takeInventory(s.t, s).differs(before))
	equal(s.t, filesUnder(s.home), nil)
}

func TestBench(t *testing.T) {
	slowInLab(t)
	s := newBenchHost(t)
	parts, rows := "forks,series,burst", 3
	if !testing.Short() {
		parts, rows = parts+",lifecycle,image,dirty,writes", 24
	}
	var report bench.Report
	s.bench(&report, "--parts", parts, "--rounds", "1", "--forks", "2", "--dirty-mb", "8", "--write-mb", "8", "--series", "2", "--burst", "2")
	equal(t, strings.HasPrefix(report.Host.VMM, s.vmm), true)
	equal(t, len(report.Rows), rows)
	for _, row := range report.Rows {
		if row.Aenv.P50 <= 0 || row.Floor == nil && !strings.Contains(row.Operation, "durable") && !strings.Contains(row.Operation, "creates") {
			t.Errorf("%s has no time or no floor", row.Operation)
		}
	}
}

// The counts are the whole host's, and other tests are running, so none is checked.
func TestDensityBenchmarkRuns(t *testing.T) {
	slow(t)
	s := newBenchHost(t)
	var report bench.DensityReport
	s.bench(&report, "density", "--guests", "1", "--reclaim-after", "1s")
	equal(t, len(report.Rows), 3)
	equal(t, report.AsSpecified, false)
	for _, row := range report.Times {
		equal(t, row.Aenv.Samples, 1)
	}
	equal(t, len(report.Times), 4)
}

// The benchmark itself fails unless every copy is listed once, and the newest resumes with its files.
func TestPausedBenchmarkRuns(t *testing.T) {
	slow(t)
	s := newBenchHost(t)
	var report bench.PausedReport
	s.bench(&report, "paused", "--sandboxes", "200", "--rounds", "1")
	equal(t, []int{len(report.Rows), len(report.Checks)}, []int{3, 3})
	for i, count := range []int{2, 20, 200} {
		row := report.Rows[i]
		equal(t, []any{row.Sandboxes, row.Start.Samples, row.Loading.P50 < row.Start.P50}, []any{count, 1, true})
	}
}

// Only the slow tier has the peers. Without them the report must name both.
func TestNetworkBenchmarkRuns(t *testing.T) {
	slowInLab(t)
	s := newBenchHost(t)
	var report bench.NetworkReport
	s.bench(&report, "network", "--parts", bench.PartProxy, "--rounds", "1", "--turn", "200ms", "--streams", "1")
	peers := len(report.Proxy.Peers)
	if peers+len(report.Proxy.NotRun) != 2 || peers < 2 && !testing.Short() {
		t.Errorf("the peers are %v, and %v did not run", report.Proxy.Peers, report.Proxy.NotRun)
	}
	equal(t, len(report.Proxy.Tables), 4)
	for _, table := range report.Proxy.Tables {
		equal(t, len(table.Rows), 3+peers)
		equal(t, len(table.Checks) > 0, peers > 0)
	}
}

func TestBenchStorage(t *testing.T) {
	slow(t)
	s := newBenchHost(t)
	root := filepath.Join(t.TempDir(), "root.tar")
	must(t, os.WriteFile(root, append(imagetest.Debian(t).Layers[0], imagetest.Random("read", 4<<20), imagetest.Random("unread", 64<<20)).Tar(t), 0o600))
	var report bench.StorageReport
	s.bench(&report, "storage", "--parts", "cold,churn", "--root", root, "--command", "cat /read >/dev/null",
		"--starts", "1", "--rounds", "10", "--churn-mb", "2")
	equal(t, strings.HasPrefix(report.Host.VMM, s.vmm), true)

	cold, churn := report.Cold, report.Churn
	between(t, "bytes of the first start", cold.First.Bytes, 4<<20, cold.StoredBytes-60<<20)
	between(t, "bytes of a cold start", cold.Cold.Bytes, 4<<20, cold.StoredBytes-60<<20)
	between(t, "bytes of a warm one", cold.Kept.Bytes, 1, cold.Cold.Bytes/4)
	equal(t, len(churn.RoundsMs), 10)
	between(t, "bytes after the last pause", churn.LastBytes, churn.CompactedBytes, churn.PeakBytes)
	between(t, "bytes of one snapshot", churn.CompactedBytes, 2<<20, 1<<30)
	equal(t, churn.LeftBytes, 0)

	for want, args := range map[string][]string{"not \"nosuch\"": {"--parts", "nosuch"}, "needs --root": {"--parts", "cold"}, "rounds must be": {"--rounds", "1"}} {
		if out, err := s.command(append([]string{"bench", "storage"}, args...)...).CombinedOutput(); err == nil || !strings.Contains(string(out), want) {
			t.Errorf("%q gave %q, %v; want an error with %q", args, out, err, want)
		}
	}
}

func TestBenchDevice(t *testing.T) {
	slow(t)
	if _, err := os.Stat("/dev/ublk-control"); err != nil && !testenv.InLab() {
		t.Skip("it needs ublk; the lab runs it")
	}
	s := newBenchHost(t)
	loops := func() []string {
		attached, err := filepath.Glob("/sys/block/loop*/loop")
		must(t, err)
		return attached
	}
	loopsBefore := loops()
	var report bench.StorageReport
	s.bench(&report, "storage", "--parts", "device", "--turns", "1", "--turn", "100ms")
	equal(t, len(report.Device.Rows), 6)
	for _, row := range report.Device.Rows {
		if min(row.Ublk, row.DirectLoop, row.BufferedLoop) <= 0 {
			t.Errorf("a rate is missing from %+v", row)
		}
	}
	equal(t, loops(), loopsBefore)
}
