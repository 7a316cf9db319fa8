package e2b

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"

	"agentenv/envd/api"
	"agentenv/internal/ident"
)

// maxOutput bounds what Run accepts from a guest.
const maxOutput = 16 << 20

// Envd calls the daemon in one guest.
type Envd struct {
	HTTP                  *http.Client
	URL, SandboxID, Token string
	// User, if set, is who its processes run as in place of the default user.
	User string
	// NoLogin has the guest's static bash run commands, and read none of the image's scripts first.
	NoLogin bool
}

func (e Envd) request(ctx context.Context, method, path, contentType string, body []byte, flags ...string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, e.URL+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("E2b-Sandbox-Id", e.SandboxID)
	req.Header.Set("E2b-Sandbox-Port", strconv.Itoa(api.Port))
	req.Header.Set("X-Access-Token", e.Token)
	req.Header.Set("Content-Type", contentType)
	if e.User != "" {
		req.SetBasicAuth(e.User, "")
	}
	for _, name := range flags {
		req.Header.Set(name, "1")
	}
	return do(e.HTTP, req)
}

// Health returns nil if the daemon answers.
func (e Envd) Health(ctx context.Context) error {
	resp, err := e.request(ctx, http.MethodGet, "/health", "", nil)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

// Get decodes the JSON that the daemon has at path.
func (e Envd) Get(ctx context.Context, path string, out any) error {
	resp, err := e.request(ctx, http.MethodGet, path, "", nil)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	return json.NewDecoder(io.LimitReader(resp.Body, maxOutput)).Decode(out)
}

// Control calls a control route. It works only on a guest that is reached without the proxy.
func (e Envd) Control(ctx context.Context, route string, in any) error {
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	resp, err := e.request(ctx, http.MethodPost, route, "application/json", body, api.ControlHeader)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

// Init has such a guest accept Token.
func (e Envd) Init(ctx context.Context) error {
	return e.Control(ctx, api.RouteInit, api.Init{
		Clock: api.Clock{UnixNano: time.Now().UnixNano()}, Entropy: ident.Bytes(64), AccessToken: e.Token,
	})
}

// processFrame is a frame of the stream that starting a process gives.
type processFrame struct {
	Event struct {
		Data struct{ Stdout, Stderr []byte }
		End  *struct{ Error string }
	}
	Error *struct{ Code, Message string }
}

// Run runs a command in a login shell, as the SDKs do, and returns its standard
// output. A failed command's error has its standard error.
func (e Envd) Run(ctx context.Context, command string) (string, error) {
	var stdout, stderr []byte
	err := e.Follow(ctx, command, func(out, errOut []byte) error {
		if stdout, stderr = append(stdout, out...), append(stderr, errOut...); len(stdout)+len(stderr) > maxOutput {
			return fmt.Errorf("over %d bytes of output", maxOutput)
		}
		return nil
	})
	if err != nil {
		err = fmt.Errorf("run %q: %w: %q", command, err, stderr[:min(len(stderr), 4096)])
	}
	return string(stdout), err
}

// Follow is Run for a command whose output is wanted as it comes. flags are
// headers to set. The command runs on if ctx ends.
func (e Envd) Follow(ctx context.Context, command string, output func(stdout, stderr []byte) error, flags ...string) error {
	shell, mode := "/bin/bash", "-l"
	if e.NoLogin {
		shell, mode = api.Bash, "-p" // or it would still read $BASH_ENV
	}
	start, err := json.Marshal(map[string]any{
		"process": map[string]any{"cmd": shell, "args": []string{mode, "-c", command}}, "stdin": false,
	})
	if err != nil {
		return err
	}
	body := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(start))), start...)
	resp, err := e.request(ctx, http.MethodPost, "/process.Process/Start", "application/connect+json", body, flags...)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	for {
		frame, err := readFrame(io.LimitReader(resp.Body, maxOutput))
		if err == nil {
			err = output(frame.Event.Data.Stdout, frame.Event.Data.Stderr)
		}
		if err != nil {
			return err
		}
		if end := frame.Event.End; end != nil {
			_, err = io.Copy(io.Discard, io.LimitReader(resp.Body, maxOutput)) // so that the connection can be used again
			if end.Error != "" {
				err = errors.New(end.Error)
			}
			return err
		}
	}
}

func readFrame(r io.Reader) (frame processFrame, err error) {
	var head [5]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return frame, err
	}
	payload, err := io.ReadAll(io.LimitReader(r, int64(binary.BigEndian.Uint32(head[1:]))))
	if err == nil {
		err = json.Unmarshal(payload, &frame)
	}
	if err == nil && frame.Error != nil {
		err = errors.New(frame.Error.Code + ": " + frame.Error.Message)
	}
	return frame, err
}
