// Package e2b is a small client of the E2B protocol, for the parts of aenv that
// use a server or a guest as any user would.
package e2b

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"agentenv/envd/api"
)

// Client calls one server.
type Client struct {
	URL, Key string
	HTTP     *http.Client
	// Partial, if set, is called with the HeaderUnreachable of each successful reply to Call or List that has one.
	Partial func(nodes string)
}

// HeaderUnreachable is how a gateway names the nodes that a reply had to do without, joined by commas.
const HeaderUnreachable = "X-Unreachable-Nodes"

func (c *Client) notePartial(resp *http.Response) {
	if nodes := resp.Header.Get(HeaderUnreachable); nodes != "" && c.Partial != nil {
		c.Partial(nodes)
	}
}

// NewClient returns a client that goes to url directly, whatever proxy the environment names.
func NewClient(url, key string) *Client {
	return &Client{URL: url, Key: key, HTTP: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 128}}}
}

// Error is a reply that is not a success.
type Error api.Error

func (e *Error) Error() string { return fmt.Sprintf("%d: %s", e.Code, e.Message) }

// Call makes an API request. in and out are JSON bodies, and either may be nil.
func (c *Client) Call(ctx context.Context, method, path string, in, out any) error {
	var body []byte
	if in != nil {
		var err error
		if body, err = json.Marshal(in); err != nil {
			return err
		}
	}
	req, err := http.NewRequestWithContext(ctx, method, c.URL+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("X-API-Key", c.Key)
	req.Header.Set("Content-Type", "application/json")
	resp, err := do(c.HTTP, req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	c.notePartial(resp)
	if out == nil {
		_, err = io.Copy(io.Discard, resp.Body)
		return err
	}
	return json.NewDecoder(resp.Body).Decode(out)
}

func do(client *http.Client, req *http.Request) (*http.Response, error) {
	resp, err := client.Do(req)
	if err != nil || resp.StatusCode < http.StatusMultipleChoices {
		return resp, err
	}
	defer resp.Body.Close()
	var failure struct{ Message string }
	_ = json.NewDecoder(io.LimitReader(resp.Body, 64<<10)).Decode(&failure) // the status stands without it
	return nil, fmt.Errorf("%s %s: %w", req.Method, req.URL.Path, &Error{Code: resp.StatusCode, Message: failure.Message})
}

// Sandbox is a sandbox as create, connect and fork describe it.
type Sandbox struct {
	ID           string `json:"sandboxID"`
	AccessToken  string `json:"envdAccessToken"`
	TrafficToken string `json:"trafficAccessToken"`
}

// Path is the sandbox's route.
func (s Sandbox) Path() string { return "/sandboxes/" + s.ID }

// Create starts a sandbox. request is a NewSandbox object.
func (c *Client) Create(ctx context.Context, request map[string]any) (s Sandbox, err error) {
	err = c.Call(ctx, http.MethodPost, "/v2/sandboxes", request, &s)
	return s, err
}

// Fork starts count copies of s that live for seconds. It returns those that
// started, and an error if any did not.
func (c *Client) Fork(ctx context.Context, s Sandbox, count, seconds int) (children []Sandbox, err error) {
	var results []struct {
		Sandbox Sandbox
		Error   *Error
	}
	err = c.Call(ctx, http.MethodPost, s.Path()+"/fork", map[string]int{"count": count, "timeout": seconds}, &results)
	for _, r := range results {
		if r.Error != nil {
			err = r.Error
		} else {
			children = append(children, r.Sandbox)
		}
	}
	return children, err
}

// Rollback resets s, in place, to a snapshot or a template.
func (c *Client) Rollback(ctx context.Context, s Sandbox, snapshotID string) error {
	return c.Call(ctx, http.MethodPost, s.Path()+"/rollback", map[string]string{"snapshotID": snapshotID}, nil)
}

// Envd returns a client of the sandbox's daemon, through the server's proxy.
func (c *Client) Envd(s Sandbox) Envd {
	return Envd{HTTP: c.HTTP, URL: c.URL, SandboxID: s.ID, Token: s.AccessToken}
}
