package envd_test

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"agentenv/envd/api"
)

func TestBlankGuest(t *testing.T) {
	g := blankGuest(t)
	g.do("GET", "/health", "").want(204, "")
	g.do("GET", "/envs", "").want(503, "no root disk")

	g.machine.fail = fs.ErrNotExist
	g.control(api.RouteRoot, nil).want(500, "does not exist")
	g.do("GET", "/envs", "").want(503, "no root disk")
	g.machine.fail = nil
	g.control(api.RouteRoot, nil).want(204, "")

	// No token is set, so neither an empty one nor a signature made with it will do.
	g.do("GET", "/envs", "", "X-Access-Token", "").want(401, `"code":401`)
	g.do("GET", signed("x", "read", "", "", ""), "", "X-Access-Token", "").want(401, "invalid signature")
}

func TestControlRoutesReachTheMachine(t *testing.T) {
	g := newGuest(t)
	g.control(api.RouteClock, api.Clock{UnixNano: 9}).want(204, "")
	g.control(api.RouteSync, nil).want(204, "")
	g.control(api.RouteSettle, nil).want(204, "")
	g.control(api.RouteReclaim, api.Reclaim{Ranges: 7}).want(200, `"dirty":0`)
	g.control(api.RouteReclaim, "text").want(400, "request body")

	clock, entropy := api.Clock{UnixNano: 1}, []byte("x")
	g.control(api.RouteClock, api.Clock{}).want(400, "unixNano")
	g.control(api.RouteInit, "text").want(400, "request body")
	g.control(api.RouteInit, api.Init{Clock: clock}).want(400, "entropy")
	g.control(api.RouteInit, api.Init{Clock: clock, Entropy: entropy, EnvVars: map[string]string{"A=B": ""}}).want(400, "A=…")
	equal(t, g.machine.calls, []string{"root", "clock 5", "reseed seed", "clock 9", "sync", "settle", "reclaim 7"})
}

func TestControlRoutesAreTheHosts(t *testing.T) {
	g := newGuest(t)
	g.machine.calls = nil
	routes := []string{
		api.RouteRoot, api.RouteInit, api.RouteClock, api.RouteSync, api.RouteDial, api.RouteEvents, api.RouteReclaim, api.RouteSettle,
		api.RouteApply, api.RouteAdapt, api.RouteFreeze, api.RouteCopy, api.RouteExport, api.RouteUser, api.RouteWorkdir,
	}
	for _, route := range routes {
		g.do("POST", route, "{}").want(404, "no route")
		g.do("GET", route, "", api.ControlHeader, "1").want(404, "no route")
	}
	g.do("POST", "/init", "{}").want(404, "no route")

	inside := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}
	g.http = &http.Client{Transport: withToken{&http.Transport{DialContext: inside.DialContext}}}
	g.do("GET", "/envs", "").want(200, "")
	for _, route := range routes {
		g.control(route, api.Clock{UnixNano: 1}).want(404, "no route")
	}
	equal(t, g.machine.calls, nil)
}

func TestInitReplacesTheTokenAndKeepsTheRest(t *testing.T) {
	g := newGuest(t)
	g.init(api.Init{EnvVars: map[string]string{"A": "1", "B": "1"}, DefaultWorkdir: "/usr"})
	g.init(api.Init{EnvVars: map[string]string{"B": "2"}, AccessToken: "next"})
	g.do("GET", "/envs", "").want(401, "access token")
	var env map[string]string
	check(t, json.Unmarshal([]byte(g.do("GET", "/envs", "", "X-Access-Token", "next").want(200, "").body), &env))
	equal(t, env, map[string]string{"A": "1", "B": "2", "E2B_SANDBOX": "true", "E2B_SANDBOX_ID": "sbx", "E2B_TEMPLATE_ID": "tpl"})
	g.init(api.Init{})
	equal(t, g.run("echo $USER $PWD").stdout, "user /usr\n")
}

// send opens a connection from the given address and writes one POST to it.
func (g *guest) send(from, path, headers, body string) (*net.TCPConn, *bufio.Reader) {
	g.Helper()
	c, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}).Dial("tcp", g.addr)
	check(g.T, err)
	g.Cleanup(func() { c.Close() })
	_, err = fmt.Fprintf(c, "POST %s HTTP/1.1\r\nHost: guest\r\nX-Access-Token: %s\r\n%s\r\n\r\n%s", path, token, headers, body)
	check(g.T, err)
	return c.(*net.TCPConn), bufio.NewReader(c)
}

// sendStream is send for a server stream, and reads the head of the response.
func (g *guest) sendStream(from, path, headers, message string) *http.Response {
	g.Helper()
	body := frame(message)
	_, r := g.send(from, path, fmt.Sprintf("%sContent-Type: application/connect+json\r\nContent-Length: %d", headers, len(body)), body)
	resp, err := http.ReadResponse(r, nil)
	check(g.T, err)
	equal(g.T, resp.StatusCode, 200)
	return resp
}

func TestInitAbortsTheHostsConnections(t *testing.T) {
	g := newGuest(t)
	start := func(from, script string) *http.Response {
		return g.sendStream(from, "/process.Process/Start", "", `{"process":{"cmd":"sh","args":["-c","`+script+`"]}}`)
	}
	// Nobody reads this stream, so it is blocked by the time of the restore.
	stale := start("127.0.0.1", "echo $$ > pid; head -c 100000000 /dev/zero; touch done")
	inside := start("127.0.0.2", "until [ -e done ]; do sleep 0.01; done; exit 7")
	g.waitUntilStalled()
	service := listen(t, "127.0.0.1:0")
	_, tunnel := g.dial(service, "")
	far, err := service.Accept()
	check(t, err)
	defer far.Close()

	g.init(api.Init{})

	for _, r := range []io.Reader{stale.Body, tunnel} {
		if _, err := io.Copy(io.Discard, r); !errors.Is(err, syscall.ECONNRESET) {
			t.Fatalf("a stale connection ended with %v, want a reset", err)
		}
	}
	_, err = io.ReadAll(far)
	check(t, err)
	rest, err := io.ReadAll(inside.Body)
	check(t, err)
	if !strings.Contains(string(rest), "exit status 7") {
		t.Fatalf("the stream from inside the guest gave %q", rest)
	}
}

func listen(t *testing.T, addr string) net.Listener {
	l, err := net.Listen("tcp", addr)
	check(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func dialRoute(l net.Listener) string {
	return fmt.Sprintf("%s?port=%d", api.RouteDial, l.Addr().(*net.TCPAddr).Port)
}

// dial opens a tunnel to l. early is sent without waiting for the answer.
func (g *guest) dial(l net.Listener, early string) (*net.TCPConn, *bufio.Reader) {
	g.Helper()
	c, r := g.send("127.0.0.1", dialRoute(l), api.ControlHeader+": 1", early)
	resp, err := http.ReadResponse(r, nil)
	check(g.T, err)
	equal(g.T, resp.StatusCode, 101)
	return c, r
}

func TestDial(t *testing.T) {
	g := newGuest(t)
	for _, addr := range []string{"127.0.0.1:0", "[::1]:0"} {
		service := listen(t, addr)
		c, r := g.dial(service, "early ")
		far, err := service.Accept()
		check(t, err)
		_, err = io.WriteString(c, "late")
		check(t, errors.Join(err, c.CloseWrite()))
		request, err := io.ReadAll(far)
		check(t, err)
		equal(t, string(request), "early late")

		_, err = io.WriteString(far, "after the half-close")
		check(t, errors.Join(err, far.Close()))
		answer, err := io.ReadAll(r)
		check(t, err)
		equal(t, string(answer), "after the half-close")

		service.Close()
		g.control(dialRoute(service), nil).want(502, "not open")
	}
	g.control(api.RouteDial+"?port=70000", nil).want(400, "port")
}

func TestRPCsNeedTheToken(t *testing.T) {
	g := newGuest(t)
	for _, path := range []string{"/process.Process/List", "/process.Process/Start", "/filesystem.Filesystem/Stat"} {
		g.do("POST", path, "{}", "Content-Type", "application/json", "X-Access-Token", "wrong").want(401, `"code":"unauthenticated"`)
	}
	g.do("GET", "/metrics", "", "X-Access-Token", "").want(401, "")
	g.do("POST", "/files/compose", "{}", "X-Access-Token", "").want(401, "")
	g.do("GET", "/health", "", "X-Access-Token", "").want(204, "")
}

func TestCORS(t *testing.T) {
	g := newGuest(t)
	r := g.do("OPTIONS", "/process.Process/Start", "", "X-Access-Token", "", "Origin", "http://localhost",
		"Access-Control-Request-Method", "POST", "Access-Control-Request-Headers", "authorization,x-access-token").want(204, "")
	equal(t, r.header.Get("Access-Control-Allow-Headers"), "authorization,x-access-token")
	equal(t, r.header.Get("Access-Control-Allow-Origin"), "*")
	r = g.do("GET", "/envs", "", "X-Access-Token", "", "Origin", "http://localhost").want(401, "")
	equal(t, r.header.Get("Access-Control-Allow-Origin"), "*")
}

func TestMetrics(t *testing.T) {
	g := newGuest(t)
	for range 2 {
		var m map[string]float64
		check(t, json.Unmarshal([]byte(g.do("GET", "/metrics", "").want(200, "").body), &m))
		for _, key := range []string{"ts", "cpu_count", "mem_used", "mem_cache", "mem_total_mib", "mem_used_mib", "disk_used"} {
			if m[key] <= 0 {
				t.Errorf("%s is %v", key, m[key])
			}
		}
		if pct, ok := m["cpu_used_pct"]; !ok || pct < 0 || pct > 100 || m["mem_used"] > m["mem_total"] || m["disk_used"] > m["disk_total"] {
			t.Errorf("impossible metrics: %v", m)
		}
	}
}
