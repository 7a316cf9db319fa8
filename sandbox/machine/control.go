package machine

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"agentenv/envd/api"
	"agentenv/internal/ident"
	"agentenv/internal/sleep"
	"agentenv/internal/stage"
	"agentenv/snapshot"
)

// maxReply bounds what is read of a control reply: the guest is not trusted.
const maxReply = 16 << 10

// clockTolerance is how far behind a guest's clock may be left. The time that
// it is told is stale by however long the request takes to be served.
const clockTolerance = 250 * time.Millisecond

// Init gives the guest an identity, the time and fresh entropy.
func (m *Machine) Init(ctx context.Context, identity api.Init) error {
	identity.Entropy = ident.Bytes(64)
	m.sandbox.Store(identity.SandboxID != "")
	m.current.Defaults = m.current.Defaults.With(defaultsOf(identity))
	var sent time.Time
	err := m.control(ctx, api.RouteInit, func() any {
		sent = time.Now()
		identity.UnixNano = sent.UnixNano()
		return identity
	})
	if err != nil || time.Since(sent) <= clockTolerance {
		return err
	}
	return m.setClock(ctx)
}

func defaultsOf(identity api.Init) snapshot.Defaults {
	return snapshot.Defaults{Env: identity.EnvVars, User: identity.DefaultUser, Workdir: identity.DefaultWorkdir}
}

// CorrectClock sets the guest's clock if freezes may have left it far enough
// behind to matter. The caller must not let a capture overlap it, or that
// snapshot would set the old time when restored.
func (m *Machine) CorrectClock() error {
	if m.frozenFor <= clockTolerance {
		return nil
	}
	defer stage.Time("clock", stage.Guest)()
	ctx, cancel := context.WithTimeout(context.Background(), clockTimeout)
	defer cancel()
	err := m.setClock(ctx)
	if err == nil {
		m.frozenFor = 0
	}
	return err
}

func (m *Machine) setClock(ctx context.Context) (err error) {
	for range 3 {
		var sent time.Time
		err = m.control(ctx, api.RouteClock, func() any {
			sent = time.Now()
			return api.Clock{UnixNano: sent.UnixNano()}
		})
		if err != nil || time.Since(sent) <= clockTolerance {
			break
		}
	}
	return err
}

// control calls one of envd's control routes, waiting for envd to listen if need
// be. body, which may be nil, is called at the last moment.
func (m *Machine) control(ctx context.Context, route string, body func() any) (err error) {
	ctx, cancel := m.WhileAlive(ctx)
	defer cancel()
	conn := m.conns.takeIdle()
	if conn == nil {
		if conn, err = m.awaitEnvd(ctx); err != nil {
			return err
		}
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	defer func() {
		// A new connection costs a guest more than a request does, and the user's first is about to come.
		if conn.reusable = stop() && err == nil; conn.reusable {
			conn.Recycle()
		} else {
			conn.Close()
		}
	}()
	var payload []byte
	if body != nil {
		if payload, err = json.Marshal(body()); err != nil {
			return err
		}
	}
	if err := writeControl(conn, route, payload); err != nil {
		return errors.Join(ctx.Err(), err)
	}
	if err := readReply(conn, route); err != nil {
		return errors.Join(ctx.Err(), err)
	}
	return nil
}

// Refusal is envd's answer to a control call that failed.
type Refusal api.Error

func (r *Refusal) Error() string { return strings.ToValidUTF8(r.Message, "?") }

func readReply(r io.Reader, route string) error {
	resp, err := http.ReadResponse(bufio.NewReader(io.LimitReader(r, maxReply)), nil)
	if err != nil {
		return fmt.Errorf("envd %s: %w", route, err)
	}
	if resp.StatusCode == http.StatusNoContent || resp.StatusCode == http.StatusSwitchingProtocols {
		return nil
	}
	return refusalOf(resp, route)
}

func refusalOf(resp *http.Response, route string) error {
	var failure Refusal
	_ = json.NewDecoder(io.LimitReader(resp.Body, maxReply)).Decode(&failure) // the status stands without it
	failure.Code = resp.StatusCode
	if failure.Code != http.StatusBadRequest && failure.Code != http.StatusInsufficientStorage {
		failure.Message = fmt.Sprintf("envd %s: status %d: %q", route, failure.Code, failure.Message)
	}
	return &failure
}

func writeControl(w io.Writer, target string, payload []byte) error {
	request := fmt.Appendf(nil, "POST %s HTTP/1.1\r\nHost: envd\r\n%s: 1\r\nContent-Length: %d\r\n\r\n", target, api.ControlHeader, len(payload))
	_, err := w.Write(append(request, payload...))
	return err
}

// awaitEnvd dials until envd listens. After a restore it does at once.
func (m *Machine) awaitEnvd(ctx context.Context) (*Conn, error) {
	for {
		attempt, cancel := context.WithTimeout(ctx, 3*time.Second) // before TCP's retries grow far apart
		conn, err := m.dial(attempt, api.Port)
		cancel()
		if err == nil || errors.Is(err, ErrStopped) {
			return conn, err
		}
		if !sleep.For(ctx, 20*time.Millisecond) {
			return nil, fmt.Errorf("envd is not listening: %w", err)
		}
	}
}
