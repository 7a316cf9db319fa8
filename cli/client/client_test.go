package client

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
	"agentenv/internal/e2b"
	"agentenv/internal/testenv"
)

var must = testenv.Must

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %#v, want %#v", got, want)
	}
}

func failsWith(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
}

// routes is a server that says what a real one cannot be made to, or not cheaply.
type routes map[string]http.HandlerFunc

func says(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, body) }
}

func (r routes) serve(t *testing.T) string {
	mux := http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, req *http.Request) {
		t.Errorf("unexpected %s %s", req.Method, req.URL)
		http.NotFound(w, req)
	})
	for pattern, handler := range r {
		mux.Handle(pattern, handler)
	}
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return server.URL
}

func (r routes) run(t *testing.T, args ...string) (string, error) {
	t.Setenv("E2B_API_URL", r.serve(t))
	t.Setenv("E2B_API_KEY", "key")
	t.Setenv("E2B_SANDBOX_URL", "")
	return execute(t, "", args...)
}

func execute(t *testing.T, input string, args ...string) (string, error) {
	root := &cobra.Command{Use: "aenv", SilenceUsage: true}
	root.AddCommand(append(append(SandboxCommands(), TemplateCommands()...), AuthCommand(), NodeCommand())...)
	session.AddFlags(root)
	var out strings.Builder
	root.SetIn(strings.NewReader(input))
	root.SetOut(&out)
	root.SetErr(io.Discard)
	root.SetArgs(args)
	err := root.ExecuteContext(t.Context())
	return out.String(), err
}

func TestMistakesReachNoServer(t *testing.T) {
	for _, c := range [][]string{
		{"not a sandbox's id", "rm", ""},
		{"not a sandbox's id", "rm", "../templates/base"},
		{"name is empty", "template", "rm", ""},
		{"name is empty", "snapshot", "rm", ""},
		{"filter is empty", "ls", "--template", ""},
		{"filter is empty", "ls", "--state", ""},
		{"filter is empty", "snapshot", "ls", "--sandbox", ""},
		{"it has create, ls, export, rm", "snapshot", "make"},
		{"is empty", "start", ""},
		{"not both", "start", "base", "--image", "debian"},
		{"pause or delete", "start", "--on-timeout", "stop"},
		{"KEY=VALUE", "start", "-m", "team"},
		{"set here", "start", "-e", "AENV_TEST_UNSET"},
		{"table or json", "start", "-o", "yaml"},
		{"number of seconds", "timeout", "a", "1.5"},
		{"number of seconds", "timeout", "a", ""},
		{"number of seconds", "resume", "a", "--timeout", "-1s"},
		{"number of seconds", "timeout", "a", "99999999999999999999"},
		{"usage: aenv exec", "exec", "a", "--"},
		{"not UTF-8", "exec", "a", "ls", "caf\xe9"},
		{"no such file", "upload", "a", filepath.Join(t.TempDir(), "missing")},
		{"not a file or a directory", "upload", "a", os.DevNull},
		{"is empty", "download", "a", ""},
	} {
		t.Run(strings.Join(c[1:3], " "), func(t *testing.T) {
			_, err := routes{}.run(t, c[1:]...)
			failsWith(t, err, c[0])
		})
	}
}

func TestAuthStoresOnlyWhatWorks(t *testing.T) {
	for _, name := range []string{"E2B_API_URL", "E2B_API_KEY", "XDG_CONFIG_HOME"} {
		t.Setenv(name, "")
	}
	t.Setenv("HOME", t.TempDir())
	t.Setenv("AENV_HOME", t.TempDir())
	good := routes{"GET /v2/sandboxes": func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-API-Key") != "right" {
			w.WriteHeader(http.StatusUnauthorized)
		}
		fmt.Fprint(w, `[{"sandboxID":"a"}]`)
	}}.serve(t)
	_, err := execute(t, "\ufeffright\r\n", "auth", good+"/")
	must(t, err)
	_, err = execute(t, "wrong", "auth", good)
	failsWith(t, err, "refuses the key from standard input")
	_, err = execute(t, "right", "auth", routes{"GET /v2/sandboxes": says("<html>")}.serve(t))
	failsWith(t, err, "does not answer as an aenv server does")
	out, err := execute(t, "", "ls", "-q")
	must(t, err)
	equal(t, out, "a\n")
}

func TestListFollowsPagesAndKeepsUnknownFields(t *testing.T) {
	out, err := routes{"GET /v2/sandboxes": func(w http.ResponseWriter, r *http.Request) {
		token := r.FormValue("nextToken")
		if len(token) < 2 {
			w.Header().Set("X-Next-Token", token+"+")
		}
		fmt.Fprintf(w, `[{"sandboxID":%q,"novel":%q}]`, token, r.FormValue("state"))
	}}.run(t, "ls", "--state", "lost")
	must(t, err)
	equal(t, strings.Join(strings.Fields(out), ""), `[{"sandboxID":"","novel":"lost"},{"sandboxID":"+","novel":"lost"},{"sandboxID":"++","novel":"lost"}]`)
}

func TestForkPrintsTheCopiesThatStarted(t *testing.T) {
	out, err := routes{"POST /sandboxes/a/fork": says(`[{"error":{"code":503,"message":"no room"}},{"sandbox":{"sandboxID":"b"}}]`)}.run(t, "fork", "-n", "2", "a")
	equal(t, out, "b\n")
	failsWith(t, err, "1 of 2 copies did not start: no room")
}

func TestFollowingShowsEachEntryOnce(t *testing.T) {
	entry := func(second int, message string) string {
		return fmt.Sprintf(`{"timestamp":"2030-01-01T00:00:0%dZ","message":%q}`, second, message)
	}
	polls := []string{entry(5, "twin"), entry(1, "late") + "," + entry(5, "twin") + "," + entry(5, "twin")}
	out, err := routes{
		"GET /sandboxes/a": func(w http.ResponseWriter, r *http.Request) {
			if len(polls) == 1 {
				http.NotFound(w, r)
			}
		},
		"GET /sandboxes/a/logs": func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprintf(w, `{"logEntries":[%s]}`, polls[0])
			polls = polls[1:]
		},
	}.run(t, "logs", "-f", "a")
	must(t, err)
	equal(t, strings.Fields(out), []string{entry(5, "twin"), entry(1, "late"), entry(5, "twin")})
}

func TestRenewalOutlastsAFailure(t *testing.T) {
	asked, ticks := make(chan seconds), make(chan time.Time)
	url := routes{"POST /sandboxes/a/refreshes": func(w http.ResponseWriter, r *http.Request) {
		var body struct{ Duration seconds }
		_ = json.NewDecoder(r.Body).Decode(&body)
		asked <- body.Duration
		w.WriteHeader(http.StatusServiceUnavailable)
	}}.serve(t)
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	go caller{Client: e2b.NewClient(url, "key"), ctx: ctx}.renew("a", ticks)
	for range 2 {
		ticks <- time.Time{}
		equal(t, <-asked, lease)
	}
}

func TestTheEscapeNeedsALineOfItsOwn(t *testing.T) {
	for typed, want := range map[string]bool{"~.": true, "ls\r\r~.": true, "ls ~.": false, "\r~/.": false, "\r~~.": false} {
		keyboard := strings.NewReader(typed + "more")
		left := make(chan struct{})
		readKeys(iotest.OneByteReader(keyboard), func() { close(left) })
		<-left
		if got := keyboard.Len() > 0; got != want {
			t.Errorf("%q left early: %v", typed, got)
		}
	}
}
