package e2e

import (
	"bytes"
	"encoding/json"
	"testing"

	"agentenv/bench"
	"agentenv/internal/testenv"
)

// The counts are the whole host's, and other tests are running, so none is checked.
func TestDensityBenchmarkRuns(t *testing.T) {
	slow(t)
	s := &server{t: t, vmm: testenv.VMM(t), home: t.TempDir()}
	cmd := s.command("bench", "density", "--json", "--guests", "1", "--reclaim-after", "1s")
	var progress bytes.Buffer
	cmd.Stderr = &progress
	out, err := cmd.Output()
	t.Log(&progress)
	must(t, err)
	var report bench.DensityReport
	must(t, json.Unmarshal(out, &report))
	equal(t, len(report.Rows), 3)
	equal(t, report.AsSpecified, false)
	for _, row := range report.Times {
		equal(t, row.Aenv.Samples, 1)
	}
	equal(t, len(report.Times), 4)
}
