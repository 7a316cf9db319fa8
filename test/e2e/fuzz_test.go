package e2e

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"agentenv/image/imagetest"
)

var (
	fuzzSeed    = flag.Int("schemathesis.seed", 1, "what TestSchemathesis draws its requests from")
	operationID = regexp.MustCompile(`operationId: (\w+)(\s+tags: \[cluster\])?`)
)

func TestSchemathesis(t *testing.T) {
	slowInLab(t)
	registry := imagetest.StartRegistry(t)
	registry.Push(t, "app", imagetest.Scratch())
	s := newServer(t, "--registry-mirror", "docker.io="+registry.Host) // a plan may name no image
	team := s.newTeam("fuzz")
	s.call("PATCH", "/quotas/fuzz", object{"runningSandboxes": 4, "cpuCount": 8, "memoryMB": 4096}, nil)

	// unserved are the operations that need not succeed: a node cannot forget itself, and a short run boots no kernel.
	phases, examples, budget, unserved := "examples,coverage,fuzzing", 50, 4, []string{"forgetNode"}
	if testing.Short() {
		phases, examples, budget, unserved = "fuzzing", 8, 1, append(unserved, "createFromImage", "exportSnapshot")
	}
	file, dir := filepath.Join(root, "docs/openapi.yaml"), t.TempDir()
	cmd := exec.CommandContext(t.Context(), filepath.Join(root, ".cache/schemathesis/bin/schemathesis"),
		"--config-file", filepath.Join(root, "test/fuzz/schemathesis.toml"), "run", file, "--url", s.URL, "--no-color", "--exclude-tag", "cluster",
		"--phases", phases, "--max-examples", fmt.Sprint(examples), "--seed", fmt.Sprint(*fuzzSeed),
		"--checks", "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,response_schema_conformance")
	cmd.Dir = dir
	cmd.Env = append(cleanEnv(), "PYTHONDONTWRITEBYTECODE=1", "PYTHONPATH="+filepath.Join(root, "test/fuzz"),
		"FUZZ_URL="+s.URL, "FUZZ_OPERATOR_KEY="+s.Key, "FUZZ_TEAM_KEY="+team.Key, "FUZZ_REGISTRY="+registry.Host,
		"FUZZ_TALLY="+filepath.Join(dir, "tally"), fmt.Sprint("FUZZ_BUDGET=", budget), fmt.Sprint("FUZZ_BOOTS=", !testing.Short()))
	must(t, runProgram(cmd))

	tally, err := os.ReadFile(filepath.Join(dir, "tally"))
	must(t, err)
	statuses := map[string]int{}
	for line := range strings.Lines(string(tally)) {
		statuses[strings.Fields(line)[1]]++
	}
	t.Logf("%d requests, by status: %v", strings.Count(string(tally), "\n"), statuses)
	described, err := os.ReadFile(file)
	must(t, err)
	for _, match := range operationID.FindAllStringSubmatch(string(described), -1) {
		if match[2] == "" && !strings.Contains("\n"+string(tally), "\n"+match[1]+" 2") && !slices.Contains(unserved, match[1]) {
			t.Errorf("%s never succeeded, so only its refusals were tried", match[1])
		}
	}
	// A fork's reply may hide a 500, and a panic has no reply.
	if fault := regexp.MustCompile(`.*a request (failed|panicked).*`).FindString(s.read("server.log")); fault != "" {
		t.Error(fault)
	}
	team.call("DELETE", "/templates/saved", nil, nil) // it has more tags than a page
}
