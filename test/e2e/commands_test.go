package e2e

import (
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"

	"agentenv/bench"
	"agentenv/internal/testenv"
)

func TestServeProvesItself(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	s.stop()
	s.args = []string{"--prove"}
	s.start()
	exports, err := s.command("env").Output()
	must(t, err)
	equal(t, strings.Contains(string(exports), "export E2B_SANDBOX_URL="+s.URL+"\n"), true)
	eventually(t, func() error {
		if log := s.read("server.log"); !strings.Contains(log, "hello from user") || !strings.Contains(log, string(exports)) {
			return errors.New("the server has not printed its proof and its exports")
		}
		return nil
	})
	key, err := os.Stat(s.path("api-key"))
	must(t, err)
	equal(t, key.Mode().Perm(), 0o600)

	var findings []struct{ Name, Level string }
	out, err := s.command("doctor", "--json").Output()
	must(t, errors.Join(err, json.Unmarshal(out, &findings)))
	equal(t, len(findings) > 5, true)
}

func TestLogsInJSON(t *testing.T) {
	slow(t)
	s := newServer(t)
	s.stop()
	must(t, os.Remove(s.path("server.log")))
	s.args = []string{"--log-format", "json"}
	s.launch()
	eventually(t, func() error { return s.try("GET", "/ready", nil) })
	b := s.create(nil)
	b.pause()
	equal(t, s.metric("aenv_sandboxes", "state", "paused"), 1)
	b.kill()
	var life []string
	for line := range strings.Lines(s.read("server.log")) {
		var record struct{ Msg, Sandbox string }
		must(t, json.Unmarshal([]byte(line), &record))
		if record.Sandbox == b.ID {
			life = append(life, record.Msg)
		}
	}
	equal(t, life, []string{"sandbox created", "sandbox paused", "sandbox killed"})
}

func TestBench(t *testing.T) {
	slowInLab(t)
	s := &server{t: t, vmm: testenv.VMM(t), home: t.TempDir()}
	before := takeInventory(t, s)
	parts, rows := "forks,series,burst", 3
	if !testing.Short() {
		parts, rows = parts+",lifecycle,image,dirty,writes", 24
	}
	cmd := s.command("bench", "--json", "--parts", parts, "--rounds", "1", "--forks", "2", "--dirty-mb", "8", "--write-mb", "8", "--series", "2", "--burst", "2")
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	var report bench.Report
	must(t, errors.Join(err, json.Unmarshal(out, &report)))
	equal(t, strings.HasPrefix(report.Host.VMM, s.vmm), true)
	equal(t, len(report.Rows), rows)
	for _, row := range report.Rows {
		if row.Aenv.P50 <= 0 || row.Floor == nil && !strings.Contains(row.Operation, "durable") && !strings.Contains(row.Operation, "creates") {
			t.Errorf("%s has no time or no floor", row.Operation)
		}
	}
	must(t, takeInventory(t, s).differs(before))
	equal(t, filesUnder(s.home), nil)
}
