package e2e

import (
	"os"
	"path/filepath"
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

func TestTheManualsPythonRuns(t *testing.T) {
	slow(t)
	s := newServer(t)
	blocks := func(page string) (code []string) {
		text, err := os.ReadFile(filepath.Join(root, page))
		must(t, err)
		for _, match := range regexp.MustCompile("(?s)```python\n(.*?)```").FindAllStringSubmatch(string(text), -1) {
			code = append(code, match[1])
		}
		return code
	}
	equal(t, s.example("-c", blocks("README.md")[0])[0], "hello")
	equal(t, s.example("-c", strings.Join(blocks("docs/recipes.md"), "\n")+"print(observation)"), []string{"41"})
}
