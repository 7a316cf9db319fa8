package e2e

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/testenv"
)

var (
	python     = filepath.Join(root, ".cache/venv/bin/python")
	node20     = filepath.Join(root, ".cache/bin/node20")
	nodeNewest = filepath.Join(root, ".cache/bin/node-newest")
)

// sdkProgram runs in dir, with what `aenv env` prints and no other way to find a server.
func (s *server) sdkProgram(dir string, args ...string) *exec.Cmd {
	exports, err := s.command("env").Output()
	must(s.t, err)
	cmd := exec.CommandContext(s.t.Context(), args[0], args[1:]...)
	cmd.Dir = filepath.Join(root, dir)
	cmd.Env = append(cleanEnv(), strings.Fields(strings.ReplaceAll(string(exports), "export ", ""))...)
	cmd.Env = append(cmd.Env, "PYTHONDONTWRITEBYTECODE=1")
	return cmd
}

func runProgram(cmd *exec.Cmd) error {
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%v: %w\n%s", cmd.Args, err, out)
	}
	return nil
}

func TestExamples(t *testing.T) {
	for _, example := range []struct{ name, runtime, file string }{
		{"Python", python, "fork.py"},
		{"async Python", python, "fork_async.py"},
		{"TypeScript on Node 20", node20, "../test/sdk/node20/build/fork.js"},
		{"TypeScript on the newest Node", nodeNewest, "fork.ts"},
	} {
		t.Run(example.name, func(t *testing.T) {
			slowInLab(t)
			s := newServer(t)
			cmd := s.sdkProgram("examples", example.runtime, example.file, "--restart")
			if testenv.InLab() || testing.Short() {
				cmd.Args = append(cmd.Args, "--children", "3")
			}
			stdin, err := cmd.StdinPipe()
			must(t, err)
			stdout, err := cmd.StdoutPipe()
			must(t, err)
			cmd.Stderr = cmd.Stdout
			must(t, cmd.Start())
			restarts, last := 0, ""
			for lines := bufio.NewScanner(stdout); lines.Scan(); {
				last = lines.Text()
				t.Log(last)
				if strings.HasPrefix(last, "Restart the server") {
					restarts++
					s.restart()
					_, err := io.WriteString(stdin, "\n")
					must(t, err)
				}
			}
			must(t, cmd.Wait())
			equal(t, restarts, 1)
			equal(t, strings.HasPrefix(last, "created "), true)
			equal(t, s.list(""), nil)
		})
	}
}

// A short run brings the deadline forward. A full one waits out the five minutes.
func TestBareCreateExpires(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	script, err := os.ReadFile("../sdk/expiry.mjs") // evaluated, so that it finds each folder's SDK
	must(t, err)
	var all errgroup.Group
	if testenv.InLab() {
		all.SetLimit(1)
	}
	for _, cmd := range []*exec.Cmd{
		s.sdkProgram("test/sdk", python, "expiry.py"),
		s.sdkProgram("test/sdk", python, "expiry.py", "async"),
		s.sdkProgram("test/sdk/node20", node20, "--input-type=module", "-e", string(script)),
		s.sdkProgram("examples", nodeNewest, "--input-type=module", "-e", string(script)),
	} {
		if testing.Short() || testenv.InLab() {
			cmd.Args = append(cmd.Args, "hurry")
		}
		all.Go(func() error { return runProgram(cmd) })
	}
	must(t, all.Wait())
}

func TestSDKFeatures(t *testing.T) {
	slowInLab(t)
	must(t, runProgram(newServer(t).sdkProgram("test/sdk", python, "features.py")))
}
