package httpapi

import (
	"regexp"
	"time"

	"github.com/valyala/fasthttp"
)

// The lifetimes that E2B gives when a request names none.
const (
	v1Timeout = 15 * time.Second
	v2Timeout = 5 * time.Minute
)

type route struct {
	method, path string
	handle       handler
}

func (s *server) routes() []route {
	const get, post, remove = fasthttp.MethodGet, fasthttp.MethodPost, fasthttp.MethodDelete
	return []route{
		{post, "/sandboxes", s.idempotent(s.create(v1Timeout))},
		{post, "/v2/sandboxes", s.idempotent(s.create(v2Timeout))},
		{get, "/sandboxes", s.listRunning},
		{get, "/v2/sandboxes", s.list},
		{get, "/sandboxes/{id}", s.info},
		{remove, "/sandboxes/{id}", s.kill},
		{post, "/sandboxes/{id}/connect", s.connect},
		{post, "/v2/sandboxes/{id}/connect", s.connect},
		{post, "/sandboxes/{id}/resume", s.resume},
		{post, "/sandboxes/{id}/timeout", s.setTimeout},
		{post, "/sandboxes/{id}/refreshes", s.refresh},
		{post, "/sandboxes/{id}/pause", s.pause},
		{post, "/sandboxes/{id}/fork", s.idempotent(s.fork)},
		{post, "/sandboxes/{id}/snapshots", s.idempotent(s.createSnapshot)},
		{get, "/sandboxes/{id}/logs", s.logLines},
		{get, "/v2/sandboxes/{id}/logs", s.logs},
		{get, "/sandboxes/{id}/metrics", s.metrics},
		{get, "/sandboxes/metrics", s.latestMetrics},
		{get, "/snapshots", s.listSnapshots},
		{get, "/snapshots/{id:*}", s.snapshotInfo},
		{remove, "/templates/{id:*}", s.deleteTemplate},
	}
}

// missingFeatures are E2B's routes that aenv lacks. A 404 would make the SDKs
// report a missing sandbox or template instead.
var missingFeatures = []struct {
	path       *regexp.Regexp
	name       string
	butDeletes bool
}{
	{path: regexp.MustCompile(`^/sandboxes/[^/]+/network$`), name: "egress policy"},
	{path: regexp.MustCompile(`^/sandboxes/[^/]+/paused-retention$`), name: "a retention time for paused sandboxes"},
	{path: regexp.MustCompile(`^/templates/tags$`), name: "template tags"},
	{path: regexp.MustCompile(`^(/v[23])?/templates(/|$)`), name: "template builds", butDeletes: true},
	{path: regexp.MustCompile(`^/volume(s|content)(/|$)`), name: "volumes"},
	{path: regexp.MustCompile(`^/secrets(/|$)`), name: "secrets"},
}

func missingFeature(path string, deleting bool) string {
	for _, f := range missingFeatures {
		if (!deleting || !f.butDeletes) && f.path.MatchString(path) {
			return f.name
		}
	}
	return ""
}
