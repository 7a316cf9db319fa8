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

const (
	get, head, post    = fasthttp.MethodGet, fasthttp.MethodHead, fasthttp.MethodPost
	put, patch, remove = fasthttp.MethodPut, fasthttp.MethodPatch, fasthttp.MethodDelete
)

// routes are for every team.
func (s *server) routes() []route {
	return []route{
		{post, "/sandboxes", s.idempotent(s.create(v1Timeout))},
		{post, "/v2/sandboxes", s.idempotent(s.create(v2Timeout))},
		{post, "/sandboxes-cold", s.idempotent(s.createCold)},
		{get, "/sandboxes", s.listRunning},
		{get, "/v2/sandboxes", s.list},
		{get, "/sandboxes/{id}", s.info},
		{remove, "/sandboxes/{id}", s.kill},
		{post, "/sandboxes/{id}/connect", s.connect(v2Timeout, false)},
		{post, "/v2/sandboxes/{id}/connect", s.connect(v2Timeout, false)},
		{post, "/sandboxes/{id}/resume", s.connect(v1Timeout, true)},
		{post, "/sandboxes/{id}/timeout", s.setTimeout},
		{post, "/sandboxes/{id}/refreshes", s.refresh},
		{put, "/sandboxes/{id}/paused-retention", s.setRetention},
		{get, "/sandboxes/{id}/network", s.network},
		{put, "/sandboxes/{id}/network", s.setNetwork},
		{post, "/sandboxes/{id}/pause", s.pause},
		{post, "/sandboxes/{id}/fork", s.idempotent(s.fork)},
		{post, "/sandboxes/{id}/snapshots", s.idempotent(s.createSnapshot)},
		{post, "/sandboxes/{id}/rollback", s.idempotent(s.rollback)},
		{get, "/sandboxes/{id}/logs", s.logLines},
		{get, "/v2/sandboxes/{id}/logs", s.logs},
		{get, "/sandboxes/{id}/metrics", s.metrics},
		{get, "/sandboxes/metrics", s.latestMetrics},
		{get, "/snapshots", s.listSnapshots},
		{get, "/snapshots/{id:*}", s.snapshotInfo},
		{post, "/snapshots/{id}/export", s.exportSnapshot},
		{get, "/lineage", s.lineage},

		{get, "/templates", s.listTemplates},
		{get, "/v2/templates", s.pageTemplates},
		{get, "/templates/{id}", s.templateInfo},
		{get, "/templates/aliases/{id:*}", s.alias},
		{patch, "/templates/{id}", s.publish},
		{patch, "/v2/templates/{id}", s.publish},
		{remove, "/templates/{id:*}", s.deleteTemplate},
		{get, "/templates/{id}/tags", s.listTags},
		{post, "/templates/tags", s.assignTags},
		{remove, "/templates/tags", s.removeTags},

		{post, "/v3/templates", s.openBuild},
		{post, "/v2/templates", s.openBuild},
		{get, "/templates/{id}/files/{hash}", s.uploadLink},
		{post, "/v2/templates/{id}/builds/{build}", s.startBuild},
		{get, "/templates/{id}/builds/{build}/status", s.buildStatus},
		{get, "/templates/{id}/builds/{build}/logs", s.buildLogs},
		{put, "/uploads/{hash}", s.upload},
		{head, "/uploads/{hash}", s.uploaded},

		{post, "/images", s.pullImage},
		{get, "/images", s.listImages},
		{remove, "/images", s.deleteImage},

		{get, "/quota", s.ownQuota},
	}
}

// routes are for the operator alone.
func (n *node) routes() []route {
	return []route{
		{get, "/node/usage", n.nodeUsage},
		{get, "/metrics", scrape()},

		{get, "/storage", n.usage},
		{post, "/storage/gc", n.collect},
		{post, "/storage/verify", n.verify},
		{remove, "/storage/nodes/{id}", n.forgetNode},

		{post, "/keys", n.createKey},
		{get, "/keys", n.listKeys},
		{remove, "/keys/{id}", n.revokeKey},
		{get, "/quotas", n.listQuotas},
		{patch, "/quotas/{team}", n.setQuota},
	}
}

// missingFeatures are E2B's routes that aenv lacks. A 404 would make the SDKs
// report a missing sandbox or template instead.
var missingFeatures = []struct {
	path *regexp.Regexp
	name string
}{
	{path: regexp.MustCompile(`^/volume(s|content)(/|$)`), name: "volumes"},
	{path: regexp.MustCompile(`^/secrets(/|$)`), name: "secrets"},
}

// MissingFeature names what a path is for, if that is one of those.
func MissingFeature(path string) string {
	for _, f := range missingFeatures {
		if f.path.MatchString(path) {
			return f.name
		}
	}
	return ""
}
