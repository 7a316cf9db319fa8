package e2e

import (
	"bytes"
	"encoding/json"
	"testing"

	"agentenv/bench"
	"agentenv/internal/testenv"
)

// Only the slow tier has the peers. Without them the report must name both.
func TestNetworkBenchmarkRuns(t *testing.T) {
	slowInLab(t)
	s := &server{t: t, vmm: testenv.VMM(t), home: t.TempDir()}
	cmd := s.command("bench", "network", "--json", "--parts", bench.PartProxy, "--rounds", "1", "--turn", "200ms", "--streams", "1")
	var progress bytes.Buffer
	cmd.Stderr = &progress
	out, err := cmd.Output()
	t.Log(&progress)
	must(t, err)
	var report bench.NetworkReport
	must(t, json.Unmarshal(out, &report))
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
