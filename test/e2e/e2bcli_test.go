package e2e

import (
	"bytes"
	"encoding/json"
	"errors"
	"os/exec"
	"strings"
	"testing"
)

// e2bCLI runs E2B's own command line with this input, and returns what it
// printed and its exit code. It looks for updates only on a terminal.
func (s *server) e2bCLI(input string, args ...string) (stdout, stderr string, code int) {
	s.t.Helper()
	cmd := s.sdkProgram("test/sdk/node20", append([]string{node20, "node_modules/.bin/e2b"}, args...)...)
	cmd.Env = append(cmd.Env, "HOME="+s.t.TempDir(), "NO_COLOR=1") // no login of the developer's
	var out, errOut bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &errOut
	if input != "" {
		cmd.Stdin = strings.NewReader(input)
	}
	if err := cmd.Run(); !errors.As(err, new(*exec.ExitError)) {
		must(s.t, err)
	}
	return out.String(), errOut.String(), cmd.ProcessState.ExitCode()
}

func TestE2BCLI(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	sandbox := func(args ...string) string {
		t.Helper()
		stdout, stderr, code := s.e2bCLI("", append([]string{"sandbox"}, args...)...)
		if code != 0 {
			t.Fatalf("e2b sandbox %v exited with %d:\n%s%s", args, code, stdout, stderr)
		}
		return stdout
	}

	created := sandbox("create", "--detach", "--timeout", "3600")
	ids := s.list("")
	equal(t, len(ids), 1)
	id := ids[0]
	equal(t, strings.TrimSpace(created), id)

	type row struct{ SandboxID, Name, State string }
	var listed []row
	must(t, json.Unmarshal([]byte(sandbox("list", "--format", "json")), &listed))
	equal(t, listed, []row{{id, "base", "running"}})

	stdout, stderr, code := s.e2bCLI("piped\n", "sandbox", "exec", id, "tr a-z A-Z; whoami >&2; exit 7")
	equal(t, []any{stdout, stderr, code}, []any{"PIPED\n", "user\nexit status 7\n", 7})

	if logs := sandbox("logs", id); !strings.Contains(logs, "tr a-z A-Z") {
		t.Fatalf("the logs do not show the command:\n%s", logs)
	}

	sandbox("kill", id)
	equal(t, s.list("state=running,paused"), nil)
}
