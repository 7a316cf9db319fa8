package e2e

import (
	"bufio"
	"os"
	"strings"
	"syscall"
	"testing"
)

// doHarm runs cases of hostile.py.
func doHarm(t *testing.T, cases ...string) {
	var cgroups []string
	t.Cleanup(func() { // once the server has stopped
		for _, dir := range cgroups {
			if _, err := os.Stat(dir); err == nil {
				t.Errorf("%s is left", dir)
			}
		}
	})
	s := newServer(t)
	cgroups = strings.Split(s.read("run/cgroups"), "\n")
	_, err := os.Stat(cgroups[0])
	must(t, err)
	cmd := s.sdkProgram("test/sdk", append([]string{python, "hostile.py"}, cases...)...)
	stdout, err := cmd.StdoutPipe()
	must(t, err)
	cmd.Stderr = cmd.Stdout
	must(t, cmd.Start())
	for lines := bufio.NewScanner(stdout); lines.Scan(); {
		if t.Log(lines.Text()); lines.Text() == "kill the VMM" {
			must(t, syscall.Kill(awaitVMMs(t, 1)[0].pid, syscall.SIGKILL))
		}
	}
	must(t, cmd.Wait())
}

func TestEndingsCanBeToldApart(t *testing.T) {
	slowInLab(t)
	doHarm(t, "endings", "lost")
}

func TestHostileGuestsHarmOnlyThemselves(t *testing.T) {
	slow(t)
	doHarm(t, "cpu", "memory", "disk", "console", "shell", "forks")
}
