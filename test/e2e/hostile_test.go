package e2e

import (
	"bufio"
	"syscall"
	"testing"
)

// doHarm runs cases of hostile.py.
func doHarm(t *testing.T, cases ...string) {
	cmd := newServer(t).sdkProgram("test/sdk", append([]string{python, "hostile.py"}, cases...)...)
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
