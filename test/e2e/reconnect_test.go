package e2e

import "testing"

func TestReconnectAcrossAPauseAndAFork(t *testing.T) {
	must(t, runProgram(newServer(t).sdkProgram("test/sdk", python, "reconnect.py")))
}
