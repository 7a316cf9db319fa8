package e2e

import (
	"bytes"
	"encoding/json"
	"testing"

	"agentenv/bench"
	"agentenv/internal/testenv"
)

// The benchmark itself fails unless every copy is listed once, and the newest resumes with its files.
func TestPausedBenchmarkRuns(t *testing.T) {
	slow(t)
	s := &server{t: t, vmm: testenv.VMM(t), home: t.TempDir()}
	cmd := s.command("bench", "paused", "--json", "--sandboxes", "200", "--rounds", "1")
	var progress bytes.Buffer
	cmd.Stderr = &progress
	out, err := cmd.Output()
	t.Log(&progress)
	must(t, err)
	var report bench.PausedReport
	must(t, json.Unmarshal(out, &report))
	equal(t, []int{len(report.Rows), len(report.Checks)}, []int{3, 3})
	for i, count := range []int{2, 20, 200} {
		row := report.Rows[i]
		equal(t, []any{row.Sandboxes, row.Start.Samples, row.Loading.P50 < row.Start.P50}, []any{count, 1, true})
	}
}
