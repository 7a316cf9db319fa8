package simnode

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/cluster/link"
)

const (
	lifetime = 5 * time.Minute
	maxPage  = 100

	// Replies have the fields of a real node's, and so their size.
	identityJSON = `"sandboxID":%q,"templateID":"00000000000000000000","alias":%q,"clientID":%q,"envdVersion":"0.0.0","cpuCount":2,"memoryMB":1024`
	accessJSON   = `,"domain":"localhost","envdAccessToken":"0000000000000000000000000000000000000000","trafficAccessToken":"0000000000000000000000000000000000000000"`
	listedJSON   = `,"state":%q,"startedAt":%q,"endAt":%q,"diskSizeMB":20480,"durable":true,"pausedRetentionSeconds":null,"expiresAt":null`
)

// handler passes on no request, so a sandbox is found only by one that came to the right node.
func (n *Node) handler() fasthttp.RequestHandler {
	report := link.Handler(n.report)
	take := link.Handler(func(_ *fasthttp.RequestCtx, request cluster.TakeRequest) (struct{}, error) {
		return struct{}{}, n.Take(context.Background(), request)
	})
	return func(c *fasthttp.RequestCtx) {
		c.SetContentType("application/json")
		switch path := string(c.URI().PathOriginal()); {
		case path == cluster.RouteReport:
			report(c)
		case path == cluster.RouteTake:
			take(c)
		case path == "/v2/sandboxes" && c.IsPost():
			n.create(c)
		case path == "/v2/sandboxes":
			n.list(c, min(c.QueryArgs().GetUintOrZero("limit"), maxPage))
		case path == "/sandboxes":
			n.list(c, math.MaxInt)
		default:
			n.show(c, strings.TrimPrefix(path, "/sandboxes/"))
		}
	}
}

func (n *Node) create(c *fasthttp.RequestCtx) {
	var request struct{ TemplateID string }
	if err := json.Unmarshal(c.PostBody(), &request); err != nil {
		link.Fail(c, &link.Failure{Code: fasthttp.StatusBadRequest, Message: err.Error()})
		return
	}
	n.mu.Lock()
	full := n.running >= n.cfg.Room
	n.mu.Unlock()
	if full || n.draining() {
		c.Response.Header.Set(cluster.HeaderRefused, "1")
		link.Fail(c, &link.Failure{Code: fasthttp.StatusServiceUnavailable, Message: "the node takes no sandbox"})
		return
	}
	source, _ := strconv.ParseUint(string(c.Request.Header.Peek(cluster.HeaderSource)), 16, 64) // with no gateway there is none
	s := n.Create(request.TemplateID, cluster.Source(source))
	c.SetStatusCode(fasthttp.StatusCreated)
	fmt.Fprintf(c, "{"+identityJSON+accessJSON+"}", s.ID, s.Template, n.ID)
}

func (n *Node) show(c *fasthttp.RequestCtx, id string) {
	if s, err := n.find(id); err != nil {
		link.Fail(c, &link.Failure{Code: fasthttp.StatusNotFound, Message: err.Error()})
	} else {
		n.describe(c, s, accessJSON)
	}
}

func (n *Node) describe(c *fasthttp.RequestCtx, s Sandbox, more string) {
	state, started := "running", time.Unix(0, s.StartedAt).UTC()
	if s.Paused {
		state = "paused"
	}
	fmt.Fprintf(c, "{"+identityJSON+listedJSON+"%s}", s.ID, s.Template, n.ID, state, started.Format(time.RFC3339Nano), started.Add(lifetime).Format(time.RFC3339Nano), more)
}

// list takes no filter.
func (n *Node) list(c *fasthttp.RequestCtx, limit int) {
	if limit == 0 {
		limit = maxPage
	}
	var after *Sandbox
	if nanos, id, ok := bytes.Cut(c.QueryArgs().Peek("nextToken"), []byte(".")); ok {
		at, _ := strconv.ParseInt(string(nanos), 10, 64) // only a gateway asks
		after = &Sandbox{ID: string(id), StartedAt: at}
	}
	page, more, running := n.page(after, string(c.QueryArgs().Peek("order")) == "asc", limit)
	c.Response.Header.Set("X-Total-Running", strconv.Itoa(running))
	if more {
		c.Response.Header.Set("X-Next-Token", fmt.Sprintf("%d.%s", page[limit-1].StartedAt, page[limit-1].ID))
	}
	c.Response.AppendBodyString("[")
	for i, s := range page {
		if i > 0 {
			c.Response.AppendBodyString(",")
		}
		n.describe(c, s, "")
	}
	c.Response.AppendBodyString("]")
}

func (n *Node) page(after *Sandbox, oldestFirst bool, limit int) (page []Sandbox, more bool, running int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	rest := n.oldest
	if after != nil {
		switch i, found := n.place(*after); {
		case !oldestFirst:
			rest = rest[:i]
		case found:
			rest = rest[i+1:]
		default:
			rest = rest[i:]
		}
	}
	order := slices.Backward(rest)
	if oldestFirst {
		order = slices.All(rest)
	}
	for _, s := range order {
		if len(page) == limit {
			break
		}
		page = append(page, *s)
	}
	return page, len(rest) > limit, n.running
}
