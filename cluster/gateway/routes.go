package gateway

import (
	"time"

	"github.com/fasthttp/router"
	"github.com/valyala/fasthttp"

	"agentenv/httpapi"
)

const (
	get, head, post    = fasthttp.MethodGet, fasthttp.MethodHead, fasthttp.MethodPost
	put, patch, remove = fasthttp.MethodPut, fasthttp.MethodPatch, fasthttp.MethodDelete
)

const headerOnce = "Idempotency-Key"

// repeat says whether a request may be made again when nobody knows if it was carried out.
type repeat int

const (
	never repeat = iota
	withKey
	freely
)

// A handler replies, or returns the error to reply with.
type handler func(*call) error

type route struct {
	method, path string
	repeat       repeat
	handle       handler
}

// routes are those that need the cluster.
func (g *Gateway) routes() []route {
	return []route{
		{post, "/sandboxes", withKey, g.create},
		{post, "/v2/sandboxes", withKey, g.create},
		{post, "/sandboxes-cold", withKey, g.create},

		{get, "/sandboxes", freely, g.listRunning},
		{get, "/v2/sandboxes", freely, g.listPage},
		{get, "/sandboxes/metrics", freely, g.latestMetrics},
		{get, "/lineage", freely, g.lineage},

		{get, "/sandboxes/{id}", freely, g.toOwner},
		{remove, "/sandboxes/{id}", freely, g.toOwner},
		{post, "/sandboxes/{id}/connect", freely, g.toOwner},
		{post, "/v2/sandboxes/{id}/connect", freely, g.toOwner},
		{post, "/sandboxes/{id}/resume", never, g.toOwner},
		{post, "/sandboxes/{id}/timeout", freely, g.toOwner},
		{post, "/sandboxes/{id}/refreshes", freely, g.toOwner},
		{put, "/sandboxes/{id}/paused-retention", freely, g.toOwner},
		{get, "/sandboxes/{id}/network", freely, g.toOwner},
		{put, "/sandboxes/{id}/network", freely, g.toOwner},
		{post, "/sandboxes/{id}/pause", never, g.toOwner},
		{post, "/sandboxes/{id}/fork", withKey, g.toOwner},
		{post, "/sandboxes/{id}/snapshots", withKey, g.takeSnapshot},
		{post, "/sandboxes/{id}/rollback", withKey, g.toOwner},
		{get, "/sandboxes/{id}/logs", freely, g.toOwner},
		{get, "/v2/sandboxes/{id}/logs", freely, g.toOwner},
		{get, "/sandboxes/{id}/metrics", freely, g.toOwner},

		{get, "/snapshots", freely, g.toWorkshop},
		{get, "/snapshots/{id:*}", freely, g.toHolder},
		{post, "/snapshots/{id}/export", freely, g.toHolder},

		{get, "/templates", freely, g.toWorkshop},
		{get, "/v2/templates", freely, g.toWorkshop},
		{get, "/templates/{id}", freely, g.toWorkshop},
		{get, "/templates/aliases/{id:*}", freely, g.toWorkshop},
		{patch, "/templates/{id}", freely, g.toWorkshop},
		{patch, "/v2/templates/{id}", freely, g.toWorkshop},
		{remove, "/templates/{id:*}", freely, g.deleteTemplate},
		{get, "/templates/{id}/tags", freely, g.toWorkshop},
		{post, "/templates/tags", freely, g.toWorkshop},
		{remove, "/templates/tags", freely, g.toWorkshop},

		{post, "/v3/templates", never, g.toWorkshop},
		{post, "/v2/templates", never, g.toWorkshop},
		{get, "/templates/{id}/files/{hash}", freely, g.uploadLink},
		{post, "/v2/templates/{id}/builds/{build}", freely, g.toBuilder},
		{get, "/templates/{id}/builds/{build}/status", freely, g.toBuilder},
		{get, "/templates/{id}/builds/{build}/logs", freely, g.toBuilder},
		{put, "/uploads/{hash}", freely, g.upload},
		{head, "/uploads/{hash}", freely, g.toWorkshop},

		{post, "/images", freely, g.pullImage},
		{get, "/images", freely, g.listImages},
		{remove, "/images", freely, g.toCrew},

		{get, "/quota", freely, g.toWorkshop},
		{get, "/quotas", freely, g.toWorkshop},
		{patch, "/quotas/{team}", freely, g.changeTeams},
		{post, "/keys", never, g.changeTeams},
		{get, "/keys", freely, g.toWorkshop},
		{remove, "/keys/{id}", freely, g.changeTeams},

		{get, "/node/usage", freely, g.unlessNamed(g.sumUsage)},
		{get, "/storage", freely, g.unlessNamed(g.toWorkshop)},
		{post, "/storage/gc", freely, g.unlessNamed(g.toWorkshop)},
		{post, "/storage/verify", freely, g.unlessNamed(g.verify)},
		{remove, "/storage/nodes/{id}", freely, g.toWorkshop},

		{get, "/nodes", freely, g.toScheduler},
		{get, "/nodes/{id}", freely, g.toScheduler},
		{remove, "/nodes/{id}", freely, g.toScheduler},
		{post, "/nodes/{id}/drain", freely, g.toScheduler},
		{remove, "/nodes/{id}/drain", freely, g.toScheduler},
		{post, "/nodes/{id}/dead", freely, g.toScheduler},
	}
}

// ownRoutes are answered whatever is known of the cluster.
func (g *Gateway) ownRoutes() []route {
	return []route{
		{get, "/health", freely, noContent},
		{get, "/ready", freely, g.onceReady(noContent)},
		{get, "/metrics", freely, g.unlessNamed(g.metrics.scrape())},
	}
}

func noContent(c *call) error {
	c.SetStatusCode(fasthttp.StatusNoContent)
	return nil
}

func (g *Gateway) onceReady(h handler) handler {
	return func(c *call) error {
		if g.Ready() != nil { // whose error has etcd's address
			return unavailable("%v", errNotReady)
		}
		return h(c)
	}
}

func (g *Gateway) handler() fasthttp.RequestHandler {
	r := router.New()
	r.RedirectTrailingSlash, r.RedirectFixedPath, r.HandleOPTIONS = false, false, false
	r.NotFound = g.serve(route{"other", "other", freely, g.onceReady(g.noRoute)})
	r.MethodNotAllowed = g.serve(route{"other", "other", freely, func(c *call) error {
		if _, err := g.teamOf(c); err != nil {
			return err
		}
		return fail(fasthttp.StatusMethodNotAllowed, "%.200s does not take %s", c.URI().PathOriginal(), c.Method())
	}})
	for _, route := range g.routes() {
		route.handle = g.onceReady(route.handle)
		r.Handle(route.method, route.path, g.serve(route))
	}
	for _, route := range g.ownRoutes() {
		r.Handle(route.method, route.path, g.serve(route))
	}
	return r.Handler
}

// noRoute passes nothing on, since a node would take the gateway's word for the cluster's own routes.
func (g *Gateway) noRoute(c *call) error {
	if _, err := g.teamOf(c); err != nil {
		return err
	}
	if feature := httpapi.MissingFeature(string(c.URI().PathOriginal())); feature != "" {
		return fail(fasthttp.StatusBadRequest, "aenv does not support %s", feature)
	}
	return fail(fasthttp.StatusNotFound, "there is no route %s %.200s", c.Method(), c.URI().PathOriginal())
}

func (g *Gateway) serve(r route) fasthttp.RequestHandler {
	observe := g.metrics.observer(r)
	return func(request *fasthttp.RequestCtx) {
		start := time.Now()
		ctx, stop := httpapi.WhileWanted(g.life, request)
		defer stop()
		c := &call{RequestCtx: request, ctx: ctx, out: g.outgoing(request)}
		defer fasthttp.ReleaseRequest(c.out)
		c.repeatable = r.repeat == freely || r.repeat == withKey && len(request.Request.Header.Peek(headerOnce)) > 0
		if err := r.handle(c); err != nil {
			c.refuse(err)
		}
		c.tidy()
		observe(c.Response.StatusCode(), time.Since(start))
	}
}
