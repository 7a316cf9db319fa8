// Package httpapi is E2B's control plane: its routes, shapes and errors.
//
// A request is checked whole before anything is done, so a refused one changes
// nothing. Unknown fields are ignored. A known field whose behaviour aenv lacks
// is refused unless it is empty or at its default. A status that the SDKs retry
// (429, 502 to 504) is never sent after a side effect.
package httpapi

import (
	"context"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"slices"
	"time"

	"github.com/fasthttp/router"
	"github.com/valyala/fasthttp"

	"agentenv/image"
	"agentenv/sandbox"
	"agentenv/sandbox/admission"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/template"
	"agentenv/template/build"
	"agentenv/template/images"
	"agentenv/template/uploads"
	"agentenv/vmm"
)

// Config is what the API serves.
type Config struct {
	Sandboxes *sandbox.Manager
	Snapshots *snapshot.Store
	Storage   *storage.Client
	Templates *template.Catalog
	Builds    *build.Service
	Images    *images.Library
	Uploads   *uploads.Store
	Runtime   *machine.Runtime
	Admission *admission.Controller
	Key       string
	// Domain is what sandboxes' host names end in. It may have a port.
	Domain string
	// Node is reported as the clientID.
	Node string
	// AutoPause is what expiry does to a sandbox whose create did not say.
	AutoPause bool
	// Retention is how long such a sandbox may stay paused. Zero is for ever.
	Retention time.Duration
	// Shape is that of a build that does not choose one, and MaxMemoryMB the most that any may choose.
	Shape       vmm.Shape
	MaxMemoryMB int
}

type server struct {
	Config
	stopping context.Context
	replies  replies
}

// A handler replies, or returns the error to reply with.
type handler func(*fasthttp.RequestCtx) error

// New returns the API. Calls that only wait give up when ctx ends.
func New(ctx context.Context, cfg Config) fasthttp.RequestHandler {
	s := &server{Config: cfg, stopping: ctx}
	r := router.New()
	r.RedirectTrailingSlash, r.RedirectFixedPath, r.HandleOPTIONS = false, false, false
	r.NotFound = serve(func(c *fasthttp.RequestCtx) error {
		return fail(fasthttp.StatusNotFound, "there is no route %s %.200s", c.Method(), c.URI().PathOriginal())
	})
	r.MethodNotAllowed = serve(func(c *fasthttp.RequestCtx) error {
		return fail(fasthttp.StatusMethodNotAllowed, "%.200s does not take %s", c.URI().PathOriginal(), c.Method())
	})
	for _, route := range slices.Concat(s.routes(), s.nodeRoutes(), s.telemetryRoutes()) {
		r.Handle(route.method, route.path, timed(route, serve(route.handle)))
	}
	return serve(func(c *fasthttp.RequestCtx) error {
		if string(c.URI().PathOriginal()) == "/health" && c.IsGet() {
			return noContent(c)
		}
		if err := s.authenticate(c); err != nil {
			return err
		}
		if feature := missingFeature(string(c.URI().PathOriginal())); feature != "" {
			return unsupported(feature)
		}
		r.Handler(c)
		return nil
	})
}

func (s *server) authenticate(c *fasthttp.RequestCtx) error {
	switch key := c.Request.Header.Peek("X-API-Key"); {
	case len(key) == 0 && c.IsPut() && c.QueryArgs().Has("signature"):
		return s.checkUploadLink(c)
	case len(key) == 0:
		return fail(fasthttp.StatusUnauthorized, "the X-API-Key header is missing; `aenv env` prints the key")
	case subtle.ConstantTimeCompare(key, []byte(s.Key)) != 1:
		return fail(fasthttp.StatusUnauthorized, "the API key is wrong; `aenv env` prints the right one")
	}
	return nil
}

// apiError is E2B's error body. Code repeats the status.
type apiError struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func (e *apiError) Error() string { return e.Message }

func fail(code int, format string, args ...any) error {
	return &apiError{code, fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) error {
	return fail(fasthttp.StatusBadRequest, format, args...)
}

func unsupported(what string) error { return invalid("aenv does not support %s", what) }

// statuses are those of the errors that callers can act on.
var statuses = []struct {
	err  error
	code int
}{
	{sandbox.ErrNotFound, fasthttp.StatusNotFound},
	{sandbox.ErrPaused, fasthttp.StatusConflict},
	// Not 404, for which the SDKs would drop the message with the cause in it.
	{sandbox.ErrLost, fasthttp.StatusGone},
	{snapshot.ErrLost, fasthttp.StatusGone},
	{snapshot.ErrNotYet, fasthttp.StatusServiceUnavailable},
	{snapshot.ErrNoSuchNode, fasthttp.StatusNotFound},
	{snapshot.ErrNodeInUse, fasthttp.StatusConflict},
	{snapshot.ErrNoMatch, fasthttp.StatusNotFound},
	{sandbox.ErrClosed, fasthttp.StatusServiceUnavailable},
	{machine.ErrNoMemory, fasthttp.StatusServiceUnavailable},
	{storage.ErrStagingFull, fasthttp.StatusServiceUnavailable},
	{template.ErrNotFound, fasthttp.StatusNotFound},
	{template.ErrBadName, fasthttp.StatusBadRequest},
	{build.ErrNotFound, fasthttp.StatusNotFound},
	{build.ErrInvalid, fasthttp.StatusBadRequest},
	{uploads.ErrBadName, fasthttp.StatusBadRequest},
	{uploads.ErrMissing, fasthttp.StatusBadRequest},
	{image.ErrNotFound, fasthttp.StatusNotFound},
	{image.ErrInvalid, fasthttp.StatusBadRequest},
	// Not 401, which the SDKs would blame on the API key.
	{image.ErrDenied, fasthttp.StatusForbidden},
	{errGone, fasthttp.StatusServiceUnavailable},
}

func describe(c *fasthttp.RequestCtx, err error) *apiError {
	if known, ok := errors.AsType[*apiError](err); ok {
		return known
	}
	for _, status := range statuses {
		if errors.Is(err, status.err) {
			return &apiError{status.code, err.Error()}
		}
	}
	slog.Error("a request failed", "method", string(c.Method()), "path", string(c.URI().PathOriginal()), "error", err)
	return &apiError{fasthttp.StatusInternalServerError, err.Error()}
}

func serve(h handler) fasthttp.RequestHandler {
	return func(c *fasthttp.RequestCtx) {
		if err := h(c); err != nil {
			failure := describe(c, err)
			_ = reply(c, failure.Code, failure) // a string and a number always encode
		}
	}
}

func reply(c *fasthttp.RequestCtx, status int, body any) error {
	data, err := json.Marshal(body)
	if err != nil {
		return err
	}
	c.SetStatusCode(status)
	c.SetContentType("application/json")
	c.SetBody(data)
	return nil
}

func noContent(c *fasthttp.RequestCtx) error {
	c.SetStatusCode(fasthttp.StatusNoContent)
	return nil
}

// pathID is the route's {id}, decoded.
func pathID(c *fasthttp.RequestCtx) string { return pathValue(c, "id") }

func pathValue(c *fasthttp.RequestCtx, name string) string {
	raw, _ := c.UserValue(name).(string)
	if id, err := url.PathUnescape(raw); err == nil {
		return id
	}
	return raw
}
