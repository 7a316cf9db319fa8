package machine

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"strings"
	"time"

	"agentenv/envd/api"
)

// stallTimeout is how long a guest may leave a stream untouched, or its end unanswered.
const stallTimeout = 10 * time.Minute

// Send calls a control route with a body of any size, or none. It succeeds only
// if body was read to its end, and an error in reading it is the one returned.
func (m *Machine) Send(ctx context.Context, target string, body io.Reader) error {
	ctx, cancel := m.WhileAlive(ctx)
	defer cancel()
	conn, err := m.awaitEnvd(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	route, _, _ := strings.Cut(target, "?")
	reply := make(chan error, 1)
	go func() {
		err := readReply(conn, route)
		if err != nil {
			conn.Close() // a guest that has refused may read no more
		}
		reply <- err
	}()
	readErr, writeErr := writeChunked(conn, target, body)
	if readErr != nil {
		return readErr
	}
	// A failed write is explained by the reply, which is then on its way or never will be.
	patience := stallTimeout
	if writeErr != nil {
		patience = clockTimeout
	}
	_ = conn.SetReadDeadline(time.Now().Add(patience)) // it fails only once the reply is in
	if err := <-reply; errors.As(err, new(*Refusal)) || err == nil && writeErr == nil {
		return err
	} else if ctx.Err() == nil {
		return m.Explain(errors.Join(err, writeErr))
	}
	return m.Explain(ctx.Err())
}

func writeChunked(conn *Conn, target string, body io.Reader) (readErr, writeErr error) {
	w := bufio.NewWriterSize(conn, 256<<10)
	fmt.Fprintf(w, "POST %s HTTP/1.1\r\nHost: envd\r\n%s: 1\r\nTransfer-Encoding: chunked\r\n\r\n", target, api.ControlHeader)
	chunks, buffer := httputil.NewChunkedWriter(w), make([]byte, 128<<10)
	for body != nil && readErr == nil {
		var n int
		n, readErr = body.Read(buffer)
		_ = conn.SetWriteDeadline(time.Now().Add(stallTimeout)) // the write reports a closed connection
		if _, err := chunks.Write(buffer[:n]); err != nil {
			return nil, err
		}
	}
	if readErr != nil && readErr != io.EOF { //nolint:errorlint // only a bare EOF is a clean end
		return readErr, nil
	}
	_, _ = w.WriteString("0\r\n\r\n") // Flush reports it
	return nil, w.Flush()
}

// Receive calls a control route that answers 200, and gives its body to use.
func (m *Machine) Receive(ctx context.Context, target string, use func(io.Reader) error) error {
	ctx, cancel := m.WhileAlive(ctx)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://envd"+target, nil)
	if err != nil {
		return err
	}
	req.Header.Set(api.ControlHeader, "1")
	resp, err := m.HTTP().Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return refusalOf(resp, req.URL.Path)
	}
	return use(resp.Body)
}

// HTTP returns a client that sends every request to the guest's envd.
func (m *Machine) HTTP() *http.Client {
	return &http.Client{
		Transport: &http.Transport{
			DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxReply,
			DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return m.dial(ctx, api.Port) },
		},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}
