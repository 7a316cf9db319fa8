package httpapi

import (
	"context"

	"github.com/fasthttp/router"
	"github.com/valyala/fasthttp"
	"golang.org/x/time/rate"

	"agentenv/sandbox"
	"agentenv/snapshot"
	"agentenv/team"
	"agentenv/template"
	"agentenv/template/build"
	"agentenv/template/images"
	"agentenv/template/uploads"
)

// server is the API as one team sees it. To all that it holds, another team's objects do not exist.
type server struct {
	Settings
	Sandboxes sandbox.View
	Templates *template.Catalog
	Builds    *build.Service
	Images    *images.Library
	Uploads   uploads.View

	diskOf   func(context.Context, *snapshot.Snapshot) (*snapshot.Snapshot, error)
	link     func(path string, by team.Key) string
	quota    func() team.Quota
	stopping context.Context
	requests *rate.Limiter
	replies  replies
	handle   fasthttp.RequestHandler
}

// serverOf makes a team's server at its first use. It lasts, since it has the team's builds and replies.
func (n *node) serverOf(name string) *server {
	s, ok := n.servers.Load(name)
	if ok {
		return s.(*server)
	}
	n.adding.Lock()
	defer n.adding.Unlock()
	if s, ok = n.servers.Load(name); !ok {
		s = n.newServer(name)
		n.servers.Store(name, s)
	}
	return s.(*server)
}

func (n *node) newServer(name string) *server {
	s := &server{
		Settings: n.Settings, Sandboxes: n.Sandboxes.Of(name), Templates: n.Templates, Builds: n.Builds, Images: n.Images, Uploads: n.Uploads.Of(name),
		diskOf: n.Runtime.DiskOf, link: n.link, quota: func() team.Quota { return n.Teams.Quota(name) }, stopping: n.stopping,
		requests: n.newLimiter(),
	}
	nodeRoutes := n.routes()
	if name != team.Operator {
		s.Templates = n.Templates.For(template.Owner{Team: name, Teams: n.Teams, HasPause: s.Sandboxes.HasPause})
		s.Images = n.Images.For(name)
		s.Builds = n.Builds.For(s.Templates, s.Images)
		for i := range nodeRoutes {
			nodeRoutes[i].handle = forbidden
		}
	}
	s.handle = routing(append(s.routes(), nodeRoutes...))
	return s
}

func forbidden(*fasthttp.RequestCtx) error {
	return fail(fasthttp.StatusForbidden, "this needs the operator's key, and a team's was given")
}

func routing(routes []route) fasthttp.RequestHandler {
	r := router.New()
	r.RedirectTrailingSlash, r.RedirectFixedPath, r.HandleOPTIONS = false, false, false
	r.NotFound = serve(func(c *fasthttp.RequestCtx) error {
		return fail(fasthttp.StatusNotFound, "there is no route %s %.200s", c.Method(), c.URI().PathOriginal())
	})
	r.MethodNotAllowed = serve(func(c *fasthttp.RequestCtx) error {
		return fail(fasthttp.StatusMethodNotAllowed, "%.200s does not take %s", c.URI().PathOriginal(), c.Method())
	})
	for _, route := range routes {
		r.Handle(route.method, route.path, timed(route, serve(route.handle)))
	}
	return r.Handler
}
