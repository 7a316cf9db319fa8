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
	Error *struct{ Message string }
}

// Run runs a command in a login shell, as the SDKs do, and returns its standard
// output. A failed command's error has its standard error.
func (e Envd) Run(ctx context.Context, command string) (string, error) {
	start, err := json.Marshal(map[string]any{
		"process": map[string]any{"cmd": "/bin/bash", "args": []string{"-l", "-c", command}}, "stdin": false,
	})
	if err != nil {
		return "", err
	}
	body := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(start))), start...)
	resp, err := e.request(ctx, http.MethodPost, "/process.Process/Start", "application/connect+json", body)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	var stdout, stderr []byte
	for stream := io.LimitReader(resp.Body, maxOutput); ; {
		frame, err := readFrame(stream)
		if err != nil {
			return string(stdout), fmt.Errorf("run %q: %w", command, err)
		}
		stdout, stderr = append(stdout, frame.Event.Data.Stdout...), append(stderr, frame.Event.Data.Stderr...)
		if end := frame.Event.End; end != nil {
			_, err = io.Copy(io.Discard, stream) // so that the connection can be used again
			if end.Error != "" {
				err = fmt.Errorf("run %q: %s: %q", command, end.Error, stderr)
			}
			return string(stdout), err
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
		err = errors.New(frame.Error.Message)
	}
	return frame, err
}
