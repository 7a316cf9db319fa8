// Package deploy tests each way to deploy, in a network namespace with no uplink. The quick
// cases hold the files in deploy/ to the real commands, and the slow ones run them.
package deploy

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"

	"agentenv/internal/isolate"
	"agentenv/internal/testenv"
)

var (
	must = testenv.Must

	root, _ = filepath.Abs("../..")
	aenv    = filepath.Join(root, "bin/aenv")
)

func TestMain(m *testing.M) { isolate.Main(m) }

func slow(t *testing.T) {
	if testing.Short() {
		t.Skip("make test-full runs it")
	}
}

// prepared is the path of something that scripts/deploy-roots.sh has made.
func prepared(t *testing.T, name string) string {
	t.Helper()
	path, err := filepath.EvalSymlinks(filepath.Join(root, ".cache/deploy", name))
	if err != nil {
		t.Fatalf("%v: run `make test-setup SHORT=`", err)
	}
	return path
}

// scratch is a directory in which the prepared trees and the guest's files can be linked.
func scratch(t *testing.T) string {
	dir, err := os.MkdirTemp(prepared(t, "."), "scratch-")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	return dir
}

var foreign = regexp.MustCompile(`(?i)^(e2b_\w+|aenv_\w+|\w+_proxy|make\w+|kubeconfig|version|platforms)=`)

// command has no variable that could send it to another server, or change what it builds.
func command(env []string, name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.Dir, cmd.Env = root, append(slices.DeleteFunc(os.Environ(), foreign.MatchString), env...)
	return cmd
}

// try returns a command's output, without the space around it.
func try(cmd *exec.Cmd) (string, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", cmd, err, out, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := try(cmd)
	must(t, err)
	return out
}

func run(t *testing.T, name string, args ...string) string {
	t.Helper()
	return output(t, command(nil, name, args...))
}

// background runs a command until the test ends, and shows the end of its output if that failed.
// The channel is closed if it exits.
func background(t *testing.T, cmd *exec.Cmd) <-chan struct{} {
	t.Helper()
	log, err := os.CreateTemp(t.TempDir(), "")
	must(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	must(t, cmd.Start())
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		_ = cmd.Wait() // ProcessState tells
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM) // it may have ended
		defer time.AfterFunc(2*time.Minute, func() { _ = cmd.Process.Kill() }).Stop()
		<-exited
		if t.Failed() {
			t.Logf("%s said:\n%s", cmd.Path, run(t, "tail", "-n", "60", log.Name()))
		}
	})
	return exited
}

// await is testenv.Eventually for what takes minutes, and is costly to ask about.
func await(t *testing.T, check func() error) {
	t.Helper()
	for start := time.Now(); ; time.Sleep(time.Second) {
		if err := check(); err == nil {
			return
		} else if time.Since(start) > 10*time.Minute {
			t.Fatal(err)
		}
	}
}

// awaitServer fails at once if what it waits for has exited.
func awaitServer(t *testing.T, exited <-chan struct{}, check func() error) {
	t.Helper()
	await(t, func() error {
		select {
		case <-exited:
			t.Fatal("the server has exited")
		default:
		}
		return check()
	})
}

// probe passes as the kubelet's does, and `curl -f`.
func probe(url string) error {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: 10 * time.Second}
	resp, err := client.Get(url)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode >= http.StatusBadRequest {
		return fmt.Errorf("%s: %s", url, resp.Status)
	}
	return nil
}

func read(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return string(data)
}

func write(t *testing.T, path, text string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(text), 0o644))
}

// decode reads YAML or JSON, and matches keys to fields as JSON does.
func decode(t *testing.T, text string, into any) {
	t.Helper()
	var value any
	must(t, yaml.Unmarshal([]byte(text), &value))
	data, err := json.Marshal(value)
	must(t, err)
	must(t, json.Unmarshal(data, into))
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// client is the variables that point the SDKs and the command line at a server.
type client []string

// newClient takes the key from what `aenv env` printed.
func newClient(t *testing.T, url, exports string) client {
	t.Helper()
	key := regexp.MustCompile(`E2B_API_KEY=\w+`).FindString(exports)
	if key == "" {
		t.Fatalf("there is no key in %q", exports)
	}
	return client{"E2B_API_URL=" + url, "E2B_SANDBOX_URL=" + url, "E2B_VOLUME_API_URL=" + url, key}
}

func (c client) aenv(t *testing.T, args ...string) string {
	t.Helper()
	return output(t, command(c, aenv, args...))
}

// doMainJob prepares a sandbox, forks it, pauses a child and snapshots another, with the Python SDK.
func (c client) doMainJob(t *testing.T) {
	t.Helper()
	t.Log(output(t, command(c, filepath.Join(root, ".cache/venv/bin/python"), "examples/fork.py", "--children", "2")))
}

// A sandbox is given a process whose variables are only in its memory, and later asked for them.
const (
	startWitness = `WITNESS=$(cat /proc/sys/kernel/random/uuid) setsid sleep 99999 >/dev/null 2>&1 </dev/null & until pgrep -x sleep >/dev/null; do :; done`
	askWitness   = `grep -z ^WITNESS= /proc/$(pgrep -x sleep)/environ | tr -d "\0" | grep .`
)

// witness starts such a sandbox, and returns a check that the process still runs.
func (c client) witness(t *testing.T) (id string, check func()) {
	t.Helper()
	id = c.aenv(t, "start", "-d", "--timeout", "1h")
	first := c.aenv(t, "exec", id, "bash", "-c", startWitness+"; "+askWitness)
	return id, func() {
		t.Helper()
		expect(t, "the sandbox's process", c.aenv(t, "exec", id, "bash", "-c", askWitness), first)
	}
}
