package e2e

import (
	"regexp"
	"slices"
	"strings"
	"testing"
)

// example runs one of examples/ to its end, and returns the lines that it printed.
func (s *server) example(args ...string) []string {
	s.t.Helper()
	cmd := s.sdkProgram("examples", append([]string{python}, args...)...)
	cmd.Stderr = s.t.Output()
	out, err := cmd.Output()
	must(s.t, err)
	equal(s.t, s.list("state=running,paused"), nil)
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func TestTheRLLoop(t *testing.T) {
	slowInLab(t)
	// The first three attempts are a half-done mend, a whole one and a cheat.
	lines := newServer(t).example("rl_loop.py", "--steps", "1", "--group", "3")
	slices.Sort(lines)
	equal(t, lines, []string{
		"step 1: gut the tests: reward 0",
		"step 1: sort and average: reward 1",
		"step 1: sort: reward 0",
		"step 1: the policy prefers 'sort and average', 52% of the time",
	})
}

func TestForksCloneRunningGenerators(t *testing.T) {
	slow(t)
	draws := regexp.MustCompile(` \(\d[\d.e-]+, \d[\d.e-]+\)`)
	equal(t, draws.ReplaceAllString(strings.Join(newServer(t).example("randomness.py"), "; "), ""),
		"a running process: the same; its SystemRandom: different; after random.seed(): different; a new process: different")
}
