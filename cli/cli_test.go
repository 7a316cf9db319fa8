package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"agentenv/cli/internal/session"
)

var platforms = []string{"linux/amd64", "linux/arm64", "darwin/amd64", "darwin/arm64"}

func goFor(t *testing.T, platform string, args ...string) string {
	t.Helper()
	system, arch, _ := strings.Cut(platform, "/")
	cmd := exec.Command("go", args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), "GOOS="+system, "GOARCH="+arch, "CGO_ENABLED=0"), t.Output()
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("go %s for %s: %v", args[0], platform, err)
	}
	return string(out)
}

// portable is the packages of ours that use nothing of Linux's or x86's. Before
// adding one, run TestBuildsEverywhere.
var portable = regexp.MustCompile(`^agentenv/(cmd/aenv|cli|cli/(client|build|internal)(/.*)?|envd/api|image(/.*)?|internal/(e2b|format|fsutil|ident|sleep|text|undo|version))$`)

func TestClientImportsArePortable(t *testing.T) {
	for _, platform := range platforms[1:] {
		packages := goFor(t, platform, "list", "-deps", "agentenv/cmd/aenv")
		if !strings.Contains(packages, "agentenv/cli/client\n") {
			t.Errorf("the build for %s has no client", platform)
		}
		for name := range strings.FieldsSeq(packages) {
			if strings.HasPrefix(name, "agentenv/") && !portable.MatchString(name) {
				t.Errorf("the build for %s imports %s", platform, name)
			}
		}
	}
}

func TestBuildsEverywhere(t *testing.T) {
	if testing.Short() {
		t.Skip("make test-full runs it")
	}
	for _, platform := range platforms {
		goFor(t, platform, "build", "-o", filepath.Join(t.TempDir(), "aenv"), "agentenv/cmd/aenv")
	}
}

func TestEveryCommandHasAHeading(t *testing.T) {
	var help strings.Builder
	root := newRoot()
	root.SetOut(&help)
	root.SetArgs([]string{"--help"})
	if err := root.Execute(); err != nil || !strings.Contains(help.String(), sandboxes+"\n  start ") || strings.Contains(help.String(), "Additional Commands") {
		t.Fatalf("%v:\n%s", err, help.String())
	}
}

func TestVersion(t *testing.T) {
	for args, want := range map[string]string{"version": "aenv devel (go", "--version": "aenv devel (go", "version --json": `{"version":"devel",`} {
		var out strings.Builder
		root := newRoot()
		root.SetOut(&out)
		root.SetArgs(strings.Fields(args))
		if err := root.Execute(); err != nil || !strings.HasPrefix(out.String(), want) {
			t.Errorf("aenv %s printed %q, %v", args, out.String(), err)
		}
	}
}

func TestStartPullsAnImageOnce(t *testing.T) {
	const image = `{"image":"registry.test/task:1","status":"ready"}`
	var stored []string
	var requests strings.Builder
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		switch r.Method + " " + r.URL.Path {
		case "GET /images":
			fmt.Fprint(w, stored)
		case "POST /images":
			stored = append(stored, image)
			fmt.Fprint(w, image)
		default:
			fmt.Fprint(w, `{"sandboxID":"a"}`)
		}
		requests.Write(body)
	}))
	defer server.Close()
	t.Setenv("HOME", t.TempDir())
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	var out strings.Builder
	for range 2 {
		root := newRoot()
		root.SetOut(&out)
		root.SetArgs(strings.Fields("start -d --image registry.test/task:1 --disk 900 --cpu 3 --api-key k --api-url " + server.URL))
		if err := root.Execute(); err != nil {
			t.Fatal(err)
		}
	}
	const (
		pull   = `{"image":"registry.test/task:1","diskSizeMB":900,"refresh":true}`
		create = `{"envVars":{},"metadata":{"aenv.cpuCount":"3","aenv.diskSizeMB":"900","aenv.image":"registry.test/task:1"},"templateID":"base","timeout":300}`
	)
	if out.String() != "a\na\n" || requests.String() != pull+create+create {
		t.Fatalf("it printed %q after sending %s", out.String(), requests.String())
	}
}

func TestReport(t *testing.T) {
	for _, c := range []struct {
		err    error
		status int
		said   string
	}{
		{nil, 0, ""},
		{session.Exit{Status: 3}, 3, ""},
		{session.Exit{Status: 125, Err: errors.New("a\x1b[2J\nb")}, 125, "aenv: a\\x1b[2J\nb\n"},
		{session.Exit{Status: 125, Err: &fs.PathError{Path: os.Stdout.Name(), Err: syscall.EPIPE}}, 141, ""},
		{fmt.Errorf("send: %w", syscall.EPIPE), 1, "aenv: send: broken pipe\n"},
	} {
		var said strings.Builder
		if status := report(t.Context(), &said, c.err); status != c.status || said.String() != c.said {
			t.Errorf("%v gave %d and %q", c.err, status, said.String())
		}
	}
}
