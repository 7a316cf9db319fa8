package scheduler

import (
	"crypto/subtle"
	"fmt"

	"github.com/fasthttp/router"
	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/cluster/link"
	"agentenv/httpapi"
)

// A handler replies, or returns the error to reply with.
type handler func(*fasthttp.RequestCtx) error

func (h handler) serve(c *fasthttp.RequestCtx) {
	if err := h(c); err != nil {
		link.Fail(c, err)
	}
}

func infallible(h fasthttp.RequestHandler) handler {
	return func(c *fasthttp.RequestCtx) error {
		h(c)
		return nil
	}
}

func failure(code int, format string, args ...any) error {
	return &link.Failure{Code: code, Message: fmt.Sprintf(format, args...)}
}

func (s *Scheduler) routes() *router.Router {
	r := router.New()
	r.RedirectTrailingSlash, r.RedirectFixedPath, r.HandleOPTIONS = false, false, false
	r.NotFound = handler(func(c *fasthttp.RequestCtx) error {
		return failure(fasthttp.StatusNotFound, "a scheduler has no route %s %.200s; the API is a gateway's", c.Method(), c.URI().PathOriginal())
	}).serve
	r.MethodNotAllowed = handler(func(c *fasthttp.RequestCtx) error {
		return failure(fasthttp.StatusMethodNotAllowed, "%.200s does not take %s", c.URI().PathOriginal(), c.Method())
	}).serve
	noContent := infallible(func(c *fasthttp.RequestCtx) { c.SetStatusCode(fasthttp.StatusNoContent) })
	operator := func(h handler) fasthttp.RequestHandler { return s.forOperator(s.onceReady(h)).serve }

	r.GET("/health", noContent.serve)
	r.GET("/ready", s.onceReady(noContent).serve)
	r.GET("/metrics", s.forOperator(infallible(s.metrics.handler())).serve)
	r.GET("/nodes", operator(s.listNodes))
	r.GET("/nodes/{id}", operator(s.onNode(s.showNode)))
	r.POST("/nodes/{id}/drain", operator(s.onNode(s.setDraining(true))))
	r.DELETE("/nodes/{id}/drain", operator(s.onNode(s.setDraining(false))))
	r.POST("/nodes/{id}/dead", operator(s.onNode(s.declareDead)))
	r.DELETE("/nodes/{id}", operator(s.onNode(s.removeNode)))
	r.POST(cluster.RoutePlace, forMembers(s.onceReady(infallible(link.Handler(s.place)))).serve)
	return r
}

// forMembers relies on the handshake, which only those with the secret complete.
func forMembers(h handler) handler {
	return func(c *fasthttp.RequestCtx) error {
		if !c.IsTLS() {
			return failure(fasthttp.StatusForbidden, "only the cluster's own processes may call %s", c.URI().PathOriginal())
		}
		return h(c)
	}
}

// forOperator also admits members: a gateway has checked the key.
func (s *Scheduler) forOperator(h handler) handler {
	return func(c *fasthttp.RequestCtx) error {
		if !c.IsTLS() && subtle.ConstantTimeCompare(httpapi.KeyGiven(c), []byte(s.cfg.Secret.OperatorKey())) != 1 {
			return failure(fasthttp.StatusUnauthorized, "the X-API-Key header must have the operator's key; `aenv env` prints it")
		}
		return h(c)
	}
}

func (s *Scheduler) onceReady(h handler) handler {
	return func(c *fasthttp.RequestCtx) error {
		if s.surveyed.Load() {
			return h(c)
		}
		if err := s.cfg.Directory.Ready(); err != nil {
			return failure(fasthttp.StatusServiceUnavailable, "the scheduler is not ready: %v", err)
		}
		return failure(fasthttp.StatusServiceUnavailable, "the scheduler is not ready: it is asking the nodes for their first reports")
	}
}
