package httpapi

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/valyala/fasthttp"

	"agentenv/team"
)

const storedName = "127.0.0.1:1/app:latest"

func (w *world) want(t *testing.T, as, request, status, text string) {
	t.Helper()
	if got := w.ask(as, request); !strings.HasPrefix(got, status) || !strings.Contains(got, text) {
		t.Errorf("%.100s: got %.300s, want %s with %q", request, got, status, text)
	}
}

// list is a JSON array of n strings that differ.
func list(n int, format string) string {
	items := make([]string, n)
	for i := range items {
		items[i] = fmt.Sprintf(format, i)
	}
	data, _ := json.Marshal(items)
	return string(data)
}

// Each request is sent at its limit, where it gets further, and one above.
func TestLimitsAreExactAndNamed(t *testing.T) {
	w := newWorld(t, storedName, team.Operator)
	text := func(n int) string { return strings.Repeat("x", n) }
	create := func(fields string) string { return `POST /v2/sandboxes {"templateID":"nosuch",` + fields + `}` }
	for _, c := range []struct {
		limit   int
		request func(n int) string
	}{
		{65536, func(n int) string { return create(`"metadata":{"a":"` + text(n-1) + `"}`) }},
		{131070, func(n int) string { return create(`"envVars":{"A":"` + text(n-1) + `"}`) }},
		{524288, func(n int) string {
			return create(fmt.Sprintf(`"envVars":{"A":%[1]q,"B":%[1]q,"C":%[1]q,"D":%[1]q,"E":%q}`, text(119_999), text(n-480_001)))
		}},
		{1024, func(n int) string { return create(`"network":{"denyOut":` + list(n, "2001:db8::%d") + `}`) }},
		{256, func(n int) string { return create(`"network":{"httpsPorts":[1` + strings.Repeat(",1", n-1) + `]}`) }},
		{32, func(n int) string { return create(fmt.Sprint(`"cpuCount":`, n)) }},
		{1<<31 - 1, func(n int) string { return create(fmt.Sprint(`"timeout":`, n)) }},
		{255, func(n int) string { return create(`"timeout":1`) + " " + text(n) }},
		{100, func(n int) string { return fmt.Sprintf(`POST /sandboxes/nosuch/fork {"count":%d}`, n) }},
		{128, func(n int) string { return `POST /v3/templates {"name":"` + text(n) + `"}` }},
		{128, func(n int) string { return `POST /sandboxes/nosuch/snapshots {"name":"a:` + text(n) + `"}` }},
		{100, func(n int) string { return `POST /v3/templates {"name":"a","tags":` + list(n, "v%d") + `}` }},
		{100, func(n int) string { return `POST /templates/tags {"target":"saved","tags":` + list(n, "v%d") + `}` }},
		{100, func(n int) string { return `POST /keys {"team":"red","name":"` + text(n) + `"}` }},
		{32, func(n int) string { return `POST /keys {"team":"` + text(n) + `"}` }},
		{1000, func(n int) string { return `POST /storage/verify {"names":` + list(n, "a%d") + `}` }},
		{100, func(n int) string { return fmt.Sprint("GET /v2/sandboxes?limit=", n) }},
		{100, func(n int) string { return fmt.Sprint("GET /snapshots?limit=", n) }},
		{100, func(n int) string { return fmt.Sprint("GET /v2/templates?limit=", n) }},
		{100, func(n int) string { return fmt.Sprint("GET /templates/BUILT/builds/BUILD/logs?limit=", n) }},
		{1000, func(n int) string { return fmt.Sprint("GET /v2/sandboxes/box/logs?limit=", n) }},
		{256, func(n int) string { return "GET /v2/sandboxes/box/logs?search=" + text(n) }},
		{100, func(n int) string { return "GET /sandboxes/metrics?sandbox_ids=" + strings.Repeat("a,", n) }},
		{3600, func(n int) string { return fmt.Sprint("GET /sandboxes/box?waitDurable=", n) }},
	} {
		if got := w.ask(team.Operator, c.request(c.limit)); got[0] != '2' && !strings.HasPrefix(got, "404") {
			t.Errorf("%.100s: at the limit, got %.300s", c.request(c.limit), got)
		}
		w.want(t, team.Operator, c.request(c.limit+1), "400", fmt.Sprint(" ", c.limit))
	}
	steps := func(n int) string {
		return `POST /v2/templates/BUILT/builds/BUILD {"fromTemplate":"nosuch","steps":[` + strings.Repeat(`{"type":"ENV"},`, n-1) + `{"type":"ENV"}]}`
	}
	w.want(t, team.Operator, steps(1001), "400", "the limit is 1000")
	w.want(t, team.Operator, steps(1000), "202", "")
}

func TestEachTeamHasItsOwnRequestRate(t *testing.T) {
	w := newWorldWith(t, func(cfg *Config) { cfg.RequestRate = 1 }, storedName)
	served := 0
	for served < 1000 && strings.HasPrefix(w.ask("red", "GET /sandboxes"), "200") {
		served++
	}
	if served < burstSeconds || served == 1000 {
		t.Fatalf("%d requests were served", served)
	}
	var c fasthttp.RequestCtx
	for i := 0; i < 100 && c.Response.StatusCode() != 429; i++ { // a second may just have passed
		c.Request.SetRequestURI("/sandboxes")
		c.Request.Header.Set("X-API-Key", w.keys["red"])
		w.api(&c)
	}
	if got := c.Response.String(); !strings.Contains(got, "Retry-After: 1\r") || !strings.Contains(got, "limit of 1 requests a second") {
		t.Errorf("got %s", got)
	}
	w.want(t, "red", "DELETE /sandboxes/nosuch", "404", "")
	w.want(t, "red", "GET /health", "204", "")
	w.want(t, "blue", "GET /sandboxes", "200", "")
}

// zeros never ends, and counts what is read of it.
type zeros struct{ read int64 }

func (z *zeros) Read(p []byte) (int, error) {
	clear(p)
	z.read += int64(len(p))
	return len(p), nil
}

func TestUploadsHaveLimits(t *testing.T) {
	put := func(w *world, body io.Reader, length int) string {
		var c fasthttp.RequestCtx
		c.Request.Header.SetMethod("PUT")
		c.Request.SetRequestURI("/uploads/" + someHash)
		c.Request.Header.Set("X-API-Key", w.keys["red"])
		c.Request.SetBodyStream(body, length)
		w.api(&c)
		return fmt.Sprint(c.Response.StatusCode(), " ", string(c.Response.Body()))
	}
	const limit, unknown = 2 << 20, -1
	bounded, unbounded := newWorldWith(t, func(cfg *Config) { cfg.UploadMB = limit >> 20 }, storedName), newWorld(t, storedName)
	for _, c := range []struct {
		*world
		size, mostRead int64
		length         int
		want           string
	}{
		{bounded, limit + 1, 0, limit + 1, "limit of 2 MiB"},
		{bounded, limit + 1, limit + 1, unknown, "limit of 2 MiB"},
		{bounded, 50 * limit, 2 * limit, unknown, "limit of 2 MiB"},
		{unbounded, limit, 0, 1 << 60, "half the server's free disk"},
	} {
		body := new(zeros)
		if got := put(c.world, io.LimitReader(body, c.size), c.length); !strings.HasPrefix(got, "413") || !strings.Contains(got, c.want) || body.read > c.mostRead {
			t.Errorf("%+v: got %s after %d bytes", c, got, body.read)
		}
		c.world.want(t, "red", "HEAD /uploads/"+someHash, "404", "")
	}
	if got := put(bounded, io.LimitReader(new(zeros), limit), limit); got != "204 " {
		t.Errorf("at the limit, got %s", got)
	}
}

func TestUnfinishedWorkIsBoundedForEachTeam(t *testing.T) {
	registry := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	t.Cleanup(registry.Close)
	w := newWorldWith(t, func(cfg *Config) { cfg.Builds.MaxUnfinished, cfg.Images.MaxUnfinished = 1, 1 }, storedName)
	name := strings.TrimPrefix(registry.URL, "http://") + "/"
	for _, c := range []struct{ first, second, end string }{
		{`POST /v3/templates {"name":"a"}`, `POST /v3/templates {"name":"b"}`, "DELETE /templates/a"},
		{`POST /images {"image":"` + name + `a"}`, `POST /images {"image":"` + name + `b"}`, "DELETE /images?image=" + name + "a"},
	} {
		w.want(t, "red", c.first, "202", "")
		w.want(t, "red", c.second, "429", "the limit is 1")
		w.want(t, "blue", c.second, "202", "")
		w.want(t, "red", c.end, "204", "")
		w.want(t, "red", c.second, "202", "")
	}
}

func TestARegistryThatFailsIsNotOurFault(t *testing.T) {
	registry := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) }))
	t.Cleanup(registry.Close)
	w := newWorld(t, storedName)
	for host, want := range map[string]string{"127.0.0.1:1": "cannot reach", strings.TrimPrefix(registry.URL, "http://"): "answered 418"} {
		w.want(t, team.Operator, `POST /sandboxes-cold {"image":"`+host+`/a"}`, "424", want)
	}
}
