package member

import (
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"strconv"
	"strings"

	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/cluster/link"
	"agentenv/httpapi"
	"agentenv/proxy"
	"agentenv/sandbox"
	"agentenv/team"
	"agentenv/vmm"
)

const (
	headerHops = cluster.HeaderPrefix + "Hops"
	maxHops    = 8
)

var (
	errDraining = &link.Failure{Code: fasthttp.StatusServiceUnavailable, Message: "the node is draining, and takes no sandbox"}
	errShort    = &link.Failure{Code: fasthttp.StatusServiceUnavailable, Message: "the node is short of memory"}

	createPath  = regexp.MustCompile(`^/(v2/sandboxes|sandboxes|sandboxes-cold)$`)
	sandboxPath = regexp.MustCompile(`^(?:/v2)?/sandboxes/([a-z0-9]+)(/.*)?$`)
)

// Handler is the node's API, for both of its ports. Only a client that has the cluster's secret is heeded as a member.
func (m *Member) Handler(api fasthttp.RequestHandler) fasthttp.RequestHandler {
	routes := map[string]fasthttp.RequestHandler{
		cluster.RouteReport: link.Handler(m.report), cluster.RouteTake: link.Handler(m.take), cluster.RouteForks: link.Handler(m.hatch),
		cluster.RouteIdentify: link.Handler(m.identify), cluster.RouteReload: link.Handler(m.reload), cluster.RouteSigner: link.Handler(m.signer),
	}
	return func(c *fasthttp.RequestCtx) {
		path := c.URI().PathOriginal()
		if state := c.TLSConnectionState(); state == nil || len(state.PeerCertificates) == 0 {
			dropClusterHeaders(&c.Request.Header)
		} else if route := routes[string(path)]; route != nil {
			route(c)
			return
		}
		if domain := c.Request.Header.Peek(cluster.HeaderDomain); len(domain) > 0 && !m.HasDomain {
			httpapi.SetDomain(c, string(domain))
		}
		if c.IsPost() && createPath.Match(path) {
			m.create(c, api)
		} else if parts := sandboxPath.FindStringSubmatch(string(path)); parts != nil {
			m.about(c, api, parts[1], parts[2])
		} else if id, ok := strings.CutPrefix(string(path), "/storage/nodes/"); ok && c.IsDelete() {
			m.forgetNode(c, api, id)
		} else {
			api(c)
		}
	}
}

func dropClusterHeaders(h *fasthttp.RequestHeader) {
	var names []string
	for name := range h.All() {
		if proxy.IsClusterHeader(name) {
			names = append(names, string(name))
		}
	}
	for _, name := range names {
		h.Del(name)
	}
}

func (m *Member) teamOf(key []byte) (string, bool) {
	if subtle.ConstantTimeCompare(key, []byte(m.Key)) == 1 {
		return team.Operator, true
	}
	known, ok := m.Teams.Authenticate(key)
	return known.Team, ok
}

func (m *Member) callerOf(c *fasthttp.RequestCtx) (string, bool) {
	return m.teamOf(c.Request.Header.Peek("X-API-Key"))
}

func (m *Member) identify(_ *fasthttp.RequestCtx, caller cluster.Caller) (cluster.Caller, error) {
	name, ok := m.teamOf([]byte(caller.Key))
	if !ok {
		return cluster.Caller{}, &link.Failure{Code: fasthttp.StatusUnauthorized, Message: httpapi.WrongKey}
	}
	return cluster.Caller{Team: name}, nil
}

func (m *Member) reload(*fasthttp.RequestCtx, any) (struct{}, error) {
	return struct{}{}, m.Teams.Reload(m.life)
}

func (m *Member) signer(_ *fasthttp.RequestCtx, signed cluster.Signed) (cluster.Signed, error) {
	signed.Sandbox = proxy.Signer(m.Sandboxes.List(), signed.Method, signed.URL)
	return signed, nil
}

// forgetNode keeps the repository from giving up pauses that other nodes have yet to take.
func (m *Member) forgetNode(c *fasthttp.RequestCtx, api fasthttp.RequestHandler, id string) {
	if caller, known := m.callerOf(c); !known || caller != team.Operator {
		api(c)
		return
	}
	switch offered, err := m.etcd.Offered(m.life, id); {
	case err != nil:
		link.Fail(c, &link.Failure{Code: fasthttp.StatusServiceUnavailable, Message: "cannot tell whether the node has paused sandboxes: " + err.Error()})
	case len(offered) > 0:
		link.Fail(c, &link.Failure{Code: fasthttp.StatusConflict, Message: fmt.Sprintf("%d paused sandboxes have yet to move off the node; `aenv node dead` moves them", len(offered))})
	default:
		api(c)
	}
}

// create first sees that one node alone serves an Idempotency-Key.
func (m *Member) create(c *fasthttp.RequestCtx, api fasthttp.RequestHandler) {
	owner, known := m.callerOf(c)
	if !known {
		api(c)
		return
	}
	key := string(c.Request.Header.Peek("Idempotency-Key"))
	if key == "" {
		m.createHere(c, api)
		return
	}
	if _, busy := m.keys.LoadOrStore([2]string{owner, key}, nil); busy {
		_ = httpapi.RefuseInProgress(c) // strings and a number always encode
		return
	}
	defer m.keys.Delete([2]string{owner, key})
	switch holder, first, err := m.etcd.Claim(m.life, owner, key); {
	case err != nil:
		link.Fail(c, &link.Failure{Code: fasthttp.StatusServiceUnavailable, Message: "a create with an Idempotency-Key needs etcd: " + err.Error()})
	case holder.ID != m.id:
		m.passOn(c, holder)
	case !first: // its reply may be here
		defer m.mayAdd()()
		api(c)
	default:
		if m.createHere(c, api); httpapi.MayBeRetried(c.Response.StatusCode()) {
			_ = m.etcd.Unclaim(always, owner, key) // or else the retry comes here
		}
	}
}

func (m *Member) createHere(c *fasthttp.RequestCtx, api fasthttp.RequestHandler) {
	defer m.mayAdd()()
	switch {
	case m.draining():
		refuse(c, errDraining)
		return
	case len(c.Request.Header.Peek(cluster.HeaderMayRefuse)) > 0 && m.roomFor(m.Shape, 1) == 0:
		refuse(c, errShort)
		return
	}
	api(c)
	if unmet, ok := errors.AsType[*vmm.Unmet](httpapi.FailureOf(c)); ok {
		needs, _ := json.Marshal(unmet.Needs) // strings always encode
		c.Response.Header.SetBytesV(cluster.HeaderNeeds, needs)
		refuse(c, &link.Failure{Code: fasthttp.StatusServiceUnavailable, Message: unmet.Error()})
	}
	source, err := strconv.ParseUint(string(c.Request.Header.Peek(cluster.HeaderSource)), 16, 64)
	if from := httpapi.StartedFrom(c); from != nil && err == nil {
		m.holdings.started(cluster.Source(source), from)
	}
}

func refuse(c *fasthttp.RequestCtx, why *link.Failure) {
	c.Response.Header.Set(cluster.HeaderRefused, "1")
	link.Fail(c, why)
}

// about serves a request about one sandbox, which may have left, or may have to before it can be resumed.
func (m *Member) about(c *fasthttp.RequestCtx, api fasthttp.RequestHandler, id, action string) {
	resuming := c.IsPost() && (action == "/connect" || action == "/resume") && hopsOf(c) == 0
	if resuming {
		m.moveIfPaused(c, id, func(i sandbox.Info) bool { return i.Durable && m.roomFor(i.Shape, 1) == 0 })
	}
	to, moved := m.Find(id)
	if !moved {
		if action == "/fork" {
			defer m.mayAdd()()
		}
		api(c)
		if resuming && errors.Is(httpapi.FailureOf(c), vmm.ErrCannotRestore) {
			m.moveIfPaused(c, id, func(sandbox.Info) bool { return true })
		} else if !errors.Is(httpapi.FailureOf(c), sandbox.ErrNotFound) {
			return
		}
		to, moved = m.Find(id)
	}
	if moved {
		m.passOn(c, to)
	}
}

func (m *Member) moveIfPaused(c *fasthttp.RequestCtx, id string, should func(sandbox.Info) bool) {
	owner, known := m.callerOf(c)
	if info, err := m.Sandboxes.Get(id); err != nil || !known || info.Team != owner || info.State != sandbox.Paused || !should(info) {
		return
	}
	if err := m.move(m.life, id, sandbox.Paused); err != nil {
		slog.Warn("no other node took a sandbox that this one is not fit to resume", "sandbox", id, "error", err)
	}
}

func hopsOf(c *fasthttp.RequestCtx) int {
	hops, _ := strconv.Atoi(string(c.Request.Header.Peek(headerHops))) // none is none
	return hops
}

// passOn has another node answer a request that has changed nothing here.
func (m *Member) passOn(c *fasthttp.RequestCtx, to link.Peer) {
	c.Response.Reset()
	hops := hopsOf(c)
	if hops >= maxHops {
		link.Fail(c, &link.Failure{Code: fasthttp.StatusServiceUnavailable, Message: "the sandbox keeps moving; try again"})
		return
	}
	c.Request.Header.Set(headerHops, strconv.Itoa(hops+1))
	c.URI().DisablePathNormalizing = true // or a path could lead out of its sandbox
	ctx, stop := httpapi.WhileWanted(always, c)
	defer stop()
	err := m.links.To(to).Do(ctx, &c.Request, &c.Response)
	if err == nil {
		return
	}
	c.Response.Reset()
	if errors.Is(err, link.ErrNotSent) || c.IsGet() || len(c.Request.Header.Peek("Idempotency-Key")) > 0 {
		link.Fail(c, &link.Failure{Code: fasthttp.StatusServiceUnavailable, Message: "this is for the node " + err.Error()})
	} else {
		link.Fail(c, fmt.Errorf("the request's outcome is unknown, since it was passed on to the node %w", err))
	}
}
