package envd_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"

	"agentenv/envd"
	"agentenv/envd/api"
	"agentenv/envd/proto/filesystempb"
	"agentenv/envd/proto/processpb"
	"agentenv/internal/isolate"
)

func TestMain(m *testing.M) { isolate.Main(m) }

// token is the one of E2B's published signature vector.
const token = "0tQG31xiMp0IOQfaz9dcwi72L1CPo8e0"

// machine records what the control routes ask for. The real one would set this host's clock.
type machine struct {
	mu    sync.Mutex
	calls []string
	fail  error
	// disk is what WithDisk mounts.
	disk string
}

func (m *machine) record(format string, args ...any) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.calls = append(m.calls, fmt.Sprintf(format, args...))
	return m.fail
}

func (m *machine) MountRoot() error           { return m.record("root") }
func (m *machine) SetClock(t time.Time) error { return m.record("clock %d", t.UnixNano()) }
func (m *machine) Reseed(b []byte) error      { return m.record("reseed %s", b) }
func (m *machine) Sync() error                { return m.record("sync") }

func (m *machine) DropCaches() error { return m.record("drop") }

func (m *machine) Settle(context.Context) error { return m.record("settle") }

func (m *machine) Reclaim(r api.Reclaim) (api.Reclaimed, error) {
	return api.Reclaimed{}, m.record("reclaim %d", r.Ranges)
}

func (m *machine) WithDisk(use func(string) error) error {
	return cmp.Or(m.record("mount"), use(m.disk), m.record("unmount"))
}

func (m *machine) Freeze() (func() error, error) {
	return func() error { return m.record("thaw") }, m.record("freeze")
}

// guest is a daemon on loopback, with clients. Its accounts are root and user.
type guest struct {
	closes *atomic.Int32 // of the connections of a guest from dialing
	*testing.T
	machine                           *machine
	addr, url, root, home, etc, tools string
	http                              *http.Client
	process                           processpb.ProcessClient
	fs                                filesystempb.FilesystemClient
}

// blankGuest has neither root disk nor identity.
func blankGuest(t *testing.T) *guest {
	dir := t.TempDir()
	g := &guest{T: t, machine: &machine{disk: t.TempDir()}, root: dir, home: dir + "/home", etc: dir + "/etc", tools: dir + "/tools"}
	check(t, errors.Join(os.Chmod(filepath.Dir(dir), 0o755), os.Chmod(dir, 0o755), os.Mkdir(g.home, 0o755), os.Chown(g.home, 1234, 2345)))
	g.put(g.etc+"/passwd", "# accounts\nbroken\nroot:x:0:0::"+dir+":/bin/sh\nuser:x:1234:2345::"+g.home+":/bin/sh\n")
	g.put(g.etc+"/group", "root:x:0:\nstaff:x:2345:\nextra:x:77:other,user\nnear:x:78:username\n")
	server, err := envd.Listen(envd.Config{
		Machine: g.machine, Listen: "127.0.0.1:0", Host: netip.MustParseAddr("127.0.0.1"), Root: dir, ToolsPath: []string{g.tools},
	})
	check(t, err)
	served := make(chan error)
	go func() { served <- server.Serve() }()
	t.Cleanup(func() {
		check(t, server.Close())
		<-served
	})
	g.addr = server.Addr().String()
	g.url = "http://" + g.addr
	g.http = &http.Client{Transport: withToken{&http.Transport{DisableCompression: true}}}
	g.process = processpb.NewProcessClient(g.http, g.url, connect.WithProtoJSON())
	g.fs = filesystempb.NewFilesystemClient(g.http, g.url, connect.WithProtoJSON())
	return g
}

func newGuest(t *testing.T) *guest {
	g := blankGuest(t)
	g.control(api.RouteRoot, nil).want(204, "")
	g.init(api.Init{DefaultUser: "user"})
	return g
}

// withToken adds the token to requests that do not say otherwise.
type withToken struct{ *http.Transport }

func (w withToken) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Header.Values("X-Access-Token") == nil {
		r = r.Clone(r.Context())
		r.Header.Set("X-Access-Token", token)
	}
	return w.Transport.RoundTrip(r)
}

// init completes init and sends it over a new connection, as the host does after a restore.
func (g *guest) init(init api.Init) {
	g.Helper()
	g.initAs("sbx", init)
}

func (g *guest) initAs(id string, init api.Init) {
	g.Helper()
	init.UnixNano, init.Entropy, init.SandboxID, init.TemplateID = 5, []byte("seed"), id, "tpl"
	if init.AccessToken == "" {
		init.AccessToken = token
	}
	g.http.CloseIdleConnections()
	g.control(api.RouteInit, init).want(204, "")
}

func (g *guest) control(route string, body any) reply {
	g.Helper()
	data, err := json.Marshal(body)
	check(g.T, err)
	return g.do("POST", route, string(data), api.ControlHeader, "1")
}

type reply struct {
	t      *testing.T
	status int
	header http.Header
	body   string
}

// do makes a plain request. headers are pairs of name and value.
func (g *guest) do(method, path, body string, headers ...string) reply {
	g.Helper()
	req, err := http.NewRequestWithContext(g.Context(), method, g.url+path, strings.NewReader(body))
	check(g.T, err)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	resp, err := g.http.Do(req)
	check(g.T, err)
	defer resp.Body.Close()
	var got bytes.Buffer
	_, err = io.Copy(&got, resp.Body)
	check(g.T, err)
	return reply{g.T, resp.StatusCode, resp.Header, got.String()}
}

func (r reply) want(status int, part string) reply {
	r.t.Helper()
	if r.status != status || !strings.Contains(r.body, part) {
		r.t.Fatalf("got %d %q, want %d with %q", r.status, r.body, status, part)
	}
	return r
}

func (g *guest) put(path, content string) {
	g.Helper()
	check(g.T, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644)))
}

func (g *guest) get(path string) string {
	g.Helper()
	data, err := os.ReadFile(path)
	check(g.T, err)
	return string(data)
}

// call makes a unary RPC that must succeed.
func call[Req, Res any](g *guest, method func(context.Context, *connect.Request[Req]) (*connect.Response[Res], error), req *Req) *Res {
	g.Helper()
	res, err := method(g.Context(), connect.NewRequest(req))
	check(g.T, err)
	return res.Msg
}

// refused makes a unary RPC that must fail with code.
func refused[Req, Res any](g *guest, code connect.Code, method func(context.Context, *connect.Request[Req]) (*connect.Response[Res], error), req *Req) {
	g.Helper()
	_, err := method(g.Context(), connect.NewRequest(req))
	wantCode(g.T, err, code)
}

func wantCode(t *testing.T, err error, code connect.Code) {
	t.Helper()
	if err == nil || connect.CodeOf(err) != code {
		t.Fatalf("got %v, want %v", err, code)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %#v, want %#v", got, want)
	}
}

// eventually waits for something that has no event to wait on.
func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// frame wraps a JSON message for a Connect stream.
func frame(message string) string {
	n := len(message)
	return string([]byte{0, byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)}) + message
}
