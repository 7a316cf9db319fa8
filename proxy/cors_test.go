package proxy

import (
	"io"
	"net/http"
	"testing"
)

func (c caller) ask(request string) *http.Response {
	c.t.Helper()
	c.say("%s\r\nOrigin: http://page.test\r\n\r\n", request)
	resp, err := http.ReadResponse(c.replies, nil)
	must(c.t, err)
	defer resp.Body.Close()
	_, err = io.Copy(io.Discard, resp.Body)
	must(c.t, err)
	return resp
}

// The server here has no sandboxes, so none of these may look for one.
func TestPagesMayCall(t *testing.T) {
	const preflight = "\r\nAccess-Control-Request-Method: DELETE\r\nAccess-Control-Request-Headers: x-api-key,lang"
	c := call(t)
	for request, want := range map[string][3]string{
		"OPTIONS /sandboxes/a HTTP/1.1\r\nHost: api.test" + preflight:                  {"204 No Content", "*", "x-api-key,lang"},
		"OPTIONS /health HTTP/1.1\r\nHost: 49983-gone.test" + preflight:                {"204 No Content", "*", "x-api-key,lang"},
		"OPTIONS /files?path=a&signature=b HTTP/1.1\r\nHost: api.test" + preflight:     {"204 No Content", "*", "x-api-key,lang"},
		"GET /sandboxes HTTP/1.1\r\nHost: api.test":                                    {"200 OK", "*", ""},
		"GET / HTTP/1.1\r\nHost: api.test\r\nE2b-Sandbox-Id: a\r\nE2b-Sandbox-Port: 0": {"400 Bad Request", "*", ""},
	} {
		resp := c.ask(request)
		got := [3]string{resp.Status, resp.Header.Get("Access-Control-Allow-Origin"), resp.Header.Get("Access-Control-Allow-Headers")}
		if got != want {
			t.Errorf("%q: got %q, want %q", request, got, want)
		}
	}
}
