package image

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"
)

// connections is shared, so that the pulls of many images reuse them.
var connections = func() *http.Transport {
	t := http.DefaultTransport.(*http.Transport).Clone()
	t.DisableCompression = true // digests and ranges are of the stored bytes
	t.MaxIdleConnsPerHost = 16
	// A retry must not land on the dead connection that caused it.
	t.HTTP2 = &http.HTTP2Config{SendPingTimeout: 15 * time.Second}
	return t
}()

var (
	errStalled   = errors.New("stalled")
	errPlainHTTP = errors.New("plain HTTP")
)

// guarded carries every request made for one endpoint, redirects and tokens
// included. It refuses plain HTTP where that is not allowed, and ends stalls.
type guarded struct{ at endpoint }

func (g guarded) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(req.Context())
	req = req.Clone(ctx)
	if req.URL.Host == g.at.host && req.URL.Path == "/v2/" && req.Response == nil {
		req.URL.Scheme = g.at.scheme // the library would try both, on any private address
	}
	if !g.at.allows(req.URL) {
		cancel(nil)
		return nil, errPlainHTTP
	}
	w := &watchdog{ctx: ctx, cancel: cancel, timer: time.AfterFunc(patience.stall, func() { cancel(errStalled) })}
	if req.Body != nil && req.Body != http.NoBody {
		req.Body = upload{req.Body, w.timer}
	}
	resp, err := connections.RoundTrip(req)
	if err = w.rest(err); err != nil {
		cancel(nil)
		return nil, err
	}
	if busy := statusOf(resp); busy.transient() { // here, since the library drops Retry-After
		resp.Body.Close()
		cancel(nil)
		return nil, busy
	}
	w.body, resp.Body = resp.Body, w
	return resp, nil
}

// upload is a request's body, which may take any time so long as the server keeps taking it.
type upload struct {
	io.ReadCloser
	stall *time.Timer
}

func (u upload) Read(p []byte) (int, error) {
	if u.stall.Stop() { // or else the answer has come
		defer u.stall.Reset(patience.stall)
	}
	return u.ReadCloser.Read(p)
}

// watchdog is a body that times only the waits for the server, never a slow reader.
type watchdog struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer
	body   io.ReadCloser
}

func (w *watchdog) Read(p []byte) (int, error) {
	w.timer.Reset(patience.stall)
	n, err := w.body.Read(p)
	return n, w.rest(err)
}

func (w *watchdog) rest(err error) error {
	w.timer.Stop()
	if err != nil && errors.Is(context.Cause(w.ctx), errStalled) {
		return errStalled
	}
	return err
}

func (w *watchdog) Close() error {
	defer w.cancel(nil)
	return w.body.Close()
}
