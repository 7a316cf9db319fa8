package httpapi

import (
	"strings"
	"testing"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/envd/api"
	"agentenv/sandbox"
)

// ask sends a request to h, and returns the reply. headers are names and values in turn.
func ask(h fasthttp.RequestHandler, request, body string, headers ...string) (int, string) {
	var c fasthttp.RequestCtx
	method, uri, _ := strings.Cut(request, " ")
	c.Request.Header.SetMethod(method)
	c.Request.SetRequestURI(uri)
	c.Request.SetBodyString(body)
	for i := 0; i < len(headers); i += 2 {
		c.Request.Header.Set(headers[i], headers[i+1])
	}
	h(&c)
	return c.Response.StatusCode(), string(c.Response.Body())
}

func TestRefusalsNameTheirCause(t *testing.T) {
	h := New(t.Context(), Config{Sandboxes: &sandbox.Manager{}, Key: "k"})
	network := func(fields string) string { return `{"templateID":"base","network":{` + fields + `}}` }
	for _, c := range []struct {
		status              int
		text, request, body string
	}{
		{400, "maskRequestHost must", "POST /v2/sandboxes", network(`"maskRequestHost":"a\r\nX: y"`)},
		{400, "maskRequestHost has number", "POST /v2/sandboxes", network(`"maskRequestHost":1`)},
		{400, "not 0", "POST /v2/sandboxes", network(`"httpsPorts":[443,0]`)},
		{400, "not 65536", "POST /v2/sandboxes", network(`"httpsPorts":[65536]`)},
		{400, "envd's port", "POST /v2/sandboxes", network(`"httpsPorts":[49983]`)},
		{400, "has 257 ports", "POST /v2/sandboxes", network(`"httpsPorts":[` + strings.Repeat("1,", 256) + `1]`)},
		{400, "not support mcp", "POST /v2/sandboxes", `{"templateID":"base","mcp":{}}`},

		{400, "start must", "GET /sandboxes/a/logs?start=-1", ""},
		{400, "limit must", "GET /v2/sandboxes/a/logs?limit=1001", ""},
		{400, "cursor must", "GET /v2/sandboxes/a/logs?cursor=now", ""},
		{400, "direction must", "GET /v2/sandboxes/a/logs?direction=up", ""},
		{400, "level must", "GET /v2/sandboxes/a/logs?level=fatal", ""},
		{400, "search is over", "GET /v2/sandboxes/a/logs?search=" + strings.Repeat("x", 257), ""},
		{400, "end must", "GET /sandboxes/a/metrics?end=1.5", ""},
		{400, "is after end", "GET /sandboxes/a/metrics?start=2&end=1", ""},
		{400, "not 0", "GET /sandboxes/metrics", ""},
		{400, "not 101", "GET /sandboxes/metrics?sandbox_ids=" + strings.Repeat("a,", 101), ""},
		{200, `{"sandboxes":{}}`, "GET /sandboxes/metrics?sandbox_ids=a,b", ""},

		// An id may begin as /sandboxes/metrics does.
		{404, "sandbox was not found", "GET /sandboxes/me", ""},
		{404, "sandbox was not found", "GET /sandboxes/metricsx", ""},
		{404, "sandbox was not found", "GET /sandboxes/metricsx/metrics", ""},
		{404, "sandbox was not found", "GET /sandboxes/mx/logs", ""},
		{404, "sandbox was not found", "GET /v2/sandboxes/mx/logs", ""},
	} {
		if status, body := ask(h, c.request, c.body, "X-API-Key", "k"); status != c.status || !strings.Contains(body, c.text) {
			t.Errorf("%.60s %.80s: got %d %s, want %d with %q", c.request, c.body, status, body, c.status, c.text)
		}
	}
}

func TestHostMasks(t *testing.T) {
	for mask, valid := range map[string]bool{
		"localhost": true, "localhost:${PORT}": true, "${PORT}-app.example.com:443": true, "[::1]:${PORT}": true, "127.0.0.1": true,
		"a b": false, "a\n": false, "a:": false, ":80": false, "a:0": false, "a:65536": false, "a:1${PORT}": false,
		"http://a": false, "a/b": false, "u@a": false, "${HOST}": false, "bücher.example": false, strings.Repeat("a", 254): false,
	} {
		if err := (ingress{MaskRequestHost: mask}).check(); (err == nil) != valid {
			t.Errorf("%q: got %v, want valid to be %v", mask, err, valid)
		}
	}
}

func TestLogQueries(t *testing.T) {
	for parameters, want := range map[string]string{
		"":                                    "a b ab c",
		"cursor=2":                            "b ab c",
		"cursor=2&limit=1":                    "b",
		"limit=0":                             "",
		"direction=backward&limit=2":          "c ab",
		"direction=backward&cursor=2":         "b a",
		"level=warn":                          "ab c",
		"search=a&direction=backward&limit=1": "ab",
		"search=A":                            "",
	} {
		var entries []sandbox.Entry
		for i, message := range []string{"a", "b", "ab", "c"} {
			at := time.UnixMilli(int64(i + 1)).Add(time.Microsecond)
			entries = append(entries, sandbox.Entry{Event: api.Event{Time: at, Level: sandbox.Levels[i], Message: message}})
		}
		var c fasthttp.RequestCtx
		c.Request.SetRequestURI("/?" + parameters)
		q, err := parseLogQuery(&c)
		var got []string
		for _, entry := range q.choose(entries) {
			got = append(got, entry.Message)
		}
		if err != nil || strings.Join(got, " ") != want {
			t.Errorf("%s: got %q and %v, want %q", parameters, got, err, want)
		}
	}
}

func TestAGuestsFieldsCannotPassForTheHosts(t *testing.T) {
	fields := map[string]string{"logger": "host", "level": "x", "message": "x", "timestamp": "x", "pid": "7"}
	got := viewSandboxLog(sandbox.Entry{Guest: true, Event: api.Event{Level: "info", Message: "ran", Fields: fields}}).line()
	if want := `{"level":"info","logger":"envd","message":"ran","pid":"7"}`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
