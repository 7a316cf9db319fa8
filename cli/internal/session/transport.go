package session

import (
	"errors"
	"fmt"
	"net"
	"net/http"

	"agentenv/internal/e2b"
)

// Client returns a client of s. Its requests have no time limit but their context's.
func (s Server) Client() *e2b.Client {
	base := http.DefaultTransport.(*http.Transport).Clone()
	base.MaxIdleConnsPerHost = 32
	base.MaxResponseHeaderBytes = 64 << 10
	base.DisableCompression = true // or a few bytes from a guest could stand for many
	return &e2b.Client{URL: s.URL, Key: s.Key, HTTP: &http.Client{
		Transport: transport{base, s},
		// A redirect would carry the key elsewhere, and a guest can answer with one.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// Misdirected says that the server's URL or key is wrong, and where it came from.
type Misdirected struct{ error }

func (m Misdirected) Unwrap() error { return m.error }

type transport struct {
	base   http.RoundTripper
	server Server
}

func (t transport) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := t.base.RoundTrip(req)
	if req.Header.Get("X-API-Key") == "" {
		return resp, err
	}
	if failed, ok := errors.AsType[*net.OpError](err); ok && failed.Op == "dial" {
		return nil, Misdirected{fmt.Errorf("cannot reach the server at %s (from %s): %w", t.server.URL, t.server.URLFrom, failed.Err)}
	}
	if err == nil && resp.StatusCode == http.StatusUnauthorized {
		resp.Body.Close()
		return nil, Misdirected{fmt.Errorf("the server at %s refuses the key from %s", t.server.URL, t.server.KeyFrom)}
	}
	return resp, err
}
