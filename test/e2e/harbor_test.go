package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"agentenv/image/imagetest"
)

// harborReward runs the task in test/harbor with one of Harbor's agents.
func (s *server) harborReward(agent string) float64 {
	s.t.Helper()
	jobs := s.t.TempDir()
	cmd := s.sdkProgram("test/harbor", filepath.Join(root, ".cache/harbor/bin/harbor"),
		"run", "--path", "task", "--env", "e2b", "--agent", agent, "--jobs-dir", jobs, "--quiet")
	// Otherwise it reports its use, and LiteLLM downloads a price list.
	cmd.Env = append(cmd.Env, "HARBOR_TELEMETRY=0", "LITELLM_LOCAL_MODEL_COST_MAP=true", "HOME="+s.t.TempDir())
	must(s.t, runProgram(cmd))

	// It exits with 0 even if the trial fails.
	trials, _ := filepath.Glob(filepath.Join(jobs, "*/task__*/result.json"))
	equal(s.t, len(trials), 1)
	data, err := os.ReadFile(trials[0])
	must(s.t, err)
	var trial struct {
		Exception any                                  `json:"exception_info"`
		Verdict   struct{ Rewards map[string]float64 } `json:"verifier_result"`
	}
	must(s.t, json.Unmarshal(data, &trial))
	reward, scored := trial.Verdict.Rewards["reward"]
	if trial.Exception != nil || !scored {
		s.t.Fatalf("the trial did not end with a reward:\n%s", data)
	}
	return reward
}

func TestHarbor(t *testing.T) {
	slow(t)
	registry := imagetest.StartRegistry(t)
	registry.Push(t, "tasks/base:1", imagetest.Debian(t))
	s := newServer(t, "--registry-mirror", "docker.io="+registry.Host)

	equal(t, s.harborReward("oracle"), 1)
	// An agent that does nothing earns nothing, in a new sandbox from the same build.
	equal(t, s.harborReward("nop"), 0)
	var templates []struct{ BuildCount int }
	s.call("GET", "/templates", nil, &templates)
	equal(t, templates, []struct{ BuildCount int }{{1}, {1}}) // base, and the task's
	equal(t, s.list("state=running,paused"), nil)
}
