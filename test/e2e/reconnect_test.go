package e2e

import "testing"

func TestReconnectAcrossAPauseAndAFork(t *testing.T) {
	slowInLab(t)
	must(t, runProgram(newServer(t).sdkProgram("test/sdk", python, "reconnect.py")))
}
