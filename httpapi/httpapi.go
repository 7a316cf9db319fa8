// Package httpapi is E2B's control plane: its routes, shapes and errors.
//
// A request is checked whole before anything is done, so a refused one changes
// nothing. Unknown fields are ignored. A known field whose behaviour aenv lacks
// is refused unless it is empty or at its default. A status that the SDKs retry
// (429, 502 to 504) is never sent after a side effect.
//
// A handler does not check whose an object is. It is a method of a team's server, which
// holds only what that team may see, or of the node, which only the operator may call.
package httpapi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"sync"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/image"
	"agentenv/sandbox"
	"agentenv/sandbox/admission"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/team"
	"agentenv/template"
	"agentenv/template/build"
	"agentenv/template/images"
	"agentenv/template/uploads"
	"agentenv/vmm"
)

// Config is what the API serves. Templates, Builds, Images and Key are the operator's.
type Config struct {
	Settings
	Teams     *team.Registry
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
	// Unready, which may be nil, gives any further reason for /ready to refuse. It must not wait, and anyone may read it.
	Unready func() (why string)
}

// Settings are the same for every team.
type Settings struct {
	Limits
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

// node serves the operator's routes, and gives each team its server.
type node struct {
	Config
	stopping context.Context

	servers sync.Map   // of *server, by team
	adding  sync.Mutex // to servers
}

// A handler replies, or returns the error to reply with.
type handler func(*fasthttp.RequestCtx) error

// New returns the API. Calls that only wait give up when ctx ends.
func New(ctx context.Context, cfg Config) fasthttp.RequestHandler {
	n := &node{Config: cfg, stopping: ctx}
	probes := n.probes()
	return serve(func(c *fasthttp.RequestCtx) error {
		for _, probe := range probes {
			if string(c.URI().PathOriginal()) == probe.path && c.IsGet() {
				return probe.handle(c)
			}
		}
		if err := n.authenticate(c); err != nil {
			return err
		}
		s := n.serverOf(teamOf(c))
		if err := s.checkRate(c); err != nil {
			return err
		}
		if feature := MissingFeature(string(c.URI().PathOriginal())); feature != "" {
			return unsupported(feature)
		}
		s.handle(c)
		return nil
	})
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
	{sandbox.ErrUnconfirmed, fasthttp.StatusServiceUnavailable},
	{vmm.ErrCannotRestore, fasthttp.StatusInternalServerError},
	{machine.ErrNoMemory, fasthttp.StatusServiceUnavailable},
	{storage.ErrStagingFull, fasthttp.StatusServiceUnavailable},
	{template.ErrNotFound, fasthttp.StatusNotFound},
	{template.ErrBadName, fasthttp.StatusBadRequest},
	{template.ErrFull, fasthttp.StatusBadRequest},
	{build.ErrNotFound, fasthttp.StatusNotFound},
	{build.ErrInvalid, fasthttp.StatusBadRequest},
	{uploads.ErrBadName, fasthttp.StatusBadRequest},
	{uploads.ErrMissing, fasthttp.StatusBadRequest},
	{image.ErrNotFound, fasthttp.StatusNotFound},
	{image.ErrInvalid, fasthttp.StatusBadRequest},
	// Not 401, which the SDKs would blame on the API key.
	{image.ErrDenied, fasthttp.StatusForbidden},
	// Not 502 or 503, which the SDKs would retry, as we have, and a trainer would count against us.
	{image.ErrRegistry, fasthttp.StatusFailedDependency},
	{team.ErrInvalid, fasthttp.StatusBadRequest},
	{team.ErrNoTeam, fasthttp.StatusNotFound},
	{team.ErrNoKey, fasthttp.StatusNotFound},
	// As E2B answers a team that has too many sandboxes.
	{team.ErrQuota, fasthttp.StatusTooManyRequests},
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
			c.SetUserValue(failureKey{}, err)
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
