package e2e

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"agentenv/envd/api"
	"agentenv/envd/identity"
	"agentenv/envd/wire"
	"agentenv/host/guest"
	"agentenv/internal/testenv"
)

// runInterpreterSDKs runs the programs of all three SDKs. args are the Python one's.
func runInterpreterSDKs(t *testing.T, program func(dir string, args ...string) *exec.Cmd, args ...string) {
	script, err := os.ReadFile("../sdk/interpreter.mjs") // evaluated, so that it finds each folder's SDK
	must(t, err)
	must(t, runProgram(program("test/sdk", append([]string{python, "interpreter.py"}, args...)...)))
	must(t, runProgram(program("test/sdk/node20", node20, "--input-type=module", "-e", string(script))))
	must(t, runProgram(program("test/sdk/newest", nodeNewest, "--input-type=module", "-e", string(script))))
}

// The image takes minutes to build, so a short run has the server, and its kernels, on the host.
func TestInterpreterServer(t *testing.T) {
	if testenv.InLab() {
		t.Skip("no VMM takes part")
	}
	testInterpreterServer(t, python, "-P", "-m", "aenv_interpreter", "--home", t.TempDir())
}

func testInterpreterServer(t *testing.T, command ...string) {
	apiURL := serveIdentities(t)
	var log bytes.Buffer
	server := exec.Command(command[0], command[1:]...)
	server.Env = []string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + t.TempDir(), "LANG=C.UTF-8",
		"PYTHONPATH=" + filepath.Join(root, "host/guest"), "PYTHONDONTWRITEBYTECODE=1",
	}
	server.Stdout, server.Stderr = &log, &log
	must(t, server.Start())
	defer func() {
		_ = server.Process.Signal(syscall.SIGTERM) // if it has exited, its status says why
		if err := server.Wait(); err != nil || log.Len() > 0 {
			t.Errorf("the server ended with %v, and said:\n%s", err, &log)
		}
		eventually(t, func() error {
			if left := descendants(t); len(left) > 0 {
				return fmt.Errorf("what the kernels started is still running: %v", left)
			}
			return nil
		})
	}()
	eventually(t, func() error { return exec.Command("sh", "-c", guest.InterpreterReady).Run() })
	runInterpreterSDKs(t, func(dir string, args ...string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
		cmd.Dir = filepath.Join(root, dir)
		cmd.Env = append(cleanEnv(), "E2B_API_URL="+apiURL, "E2B_SANDBOX_URL=http://127.0.0.1:49999",
			"E2B_API_KEY=e2b_"+strings.Repeat("0", 40), "PYTHONDONTWRITEBYTECODE=1")
		return cmd
	})
}

// serveIdentities stands in for the API and for envd. Each create gives the one
// running interpreter a new identity, as a restore does. It returns the API's URL.
func serveIdentities(t *testing.T) string {
	store, routes := identity.NewStore(t.TempDir()), http.NewServeMux()
	create := func(w http.ResponseWriter, r *http.Request) {
		init := api.Init{SandboxID: strings.ToLower(rand.Text()), AccessToken: rand.Text()}
		if err := json.NewDecoder(r.Body).Decode(&init); err != nil {
			t.Error(err)
		}
		store.Apply(&init)
		wire.Reply(w, http.StatusCreated, object{
			"sandboxID": init.SandboxID, "envdAccessToken": init.AccessToken,
			"envdVersion": api.Version, "templateID": "code-interpreter-v1", "clientID": "",
		})
	}
	routes.HandleFunc("POST /sandboxes", create)
	routes.HandleFunc("POST /v2/sandboxes", create)
	routes.HandleFunc("DELETE /sandboxes/{id}", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })
	routes.HandleFunc("GET /envs", func(w http.ResponseWriter, r *http.Request) {
		if err := store.CheckToken(r); err != nil {
			wire.Fail(w, err)
			return
		}
		wire.Reply(w, http.StatusOK, store.Env())
	})
	listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", api.Port))
	must(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: routes}}
	server.Start()
	t.Cleanup(server.Close)
	return server.URL
}

func TestInterpreterTemplate(t *testing.T) {
	slow(t)
	if testenv.InLab() {
		t.Skip("it is too slow when emulated twice over")
	}
	s := newServer(t)
	s.create(object{"templateID": "code-interpreter-v1"}).kill() // emulated, making the template outlasts an SDK's patience
	runInterpreterSDKs(t, s.sdkProgram, "guest")
}
