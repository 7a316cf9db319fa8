package e2e

import (
	"bytes"
	"encoding/json"
	"testing"

	"agentenv/bench"
	"agentenv/internal/testenv"
)

// The benchmark itself fails unless each sandbox is placed by the scheduler, found through the gateway, and listed once and in order.
func TestClusterBenchmarkRuns(t *testing.T) {
	if testenv.InLab() {
		t.Skip("it starts no guest")
	}
	s := &server{t: t, vmm: testenv.VMM(t), home: t.TempDir()}
	cmd := s.command("bench", "cluster", "--json", "--nodes", "30", "--sandboxes", "3000", "--moved", "100", "--templates", "300", "--cache-gb", "16", "--rounds", "1", "--connections", "8")
	var progress bytes.Buffer
	cmd.Stderr = &progress
	out, err := cmd.Output()
	t.Log(&progress)
	must(t, err)
	var report bench.ClusterReport
	must(t, json.Unmarshal(out, &report))
	var met []bool
	for _, c := range report.Checks {
		t.Log(c)
		met = append(met, c.Met)
	}
	equal(t, met[:3], []bool{false, false, true}) // it is too small for the first two
	var writes []float64
	for _, row := range report.Rows {
		if row.Etcd != nil {
			writes = append(writes, row.Etcd.Writes)
		}
	}
	equal(t, writes, []float64{1, 2, 1}) // to pause, to move and to resume
}
