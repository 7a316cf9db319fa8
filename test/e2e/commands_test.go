package e2e

import (
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"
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
