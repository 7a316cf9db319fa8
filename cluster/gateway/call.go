package gateway

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/url"
	"slices"

	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/link"
	"agentenv/cluster/placer"
	"agentenv/proxy"
)

// call is one request to the API.
type call struct {
	*fasthttp.RequestCtx
	ctx        context.Context   // ends when the client hangs up
	out        *fasthttp.Request // as a node is to have it
	repeatable bool
}

// hopHeaders are about the client's connection, or how its body came.
var hopHeaders = []string{
	fasthttp.HeaderConnection, fasthttp.HeaderKeepAlive, fasthttp.HeaderUpgrade, fasthttp.HeaderExpect,
	fasthttp.HeaderContentLength, fasthttp.HeaderTransferEncoding, fasthttp.HeaderTrailer, fasthttp.HeaderTE,
}

func isHopHeader(name []byte) bool {
	return slices.ContainsFunc(hopHeaders, func(hop string) bool { return len(hop) == len(name) && bytes.EqualFold(name, []byte(hop)) })
}

func (g *Gateway) outgoing(c *fasthttp.RequestCtx) *fasthttp.Request {
	out := fasthttp.AcquireRequest()
	out.Header.SetMethodBytes(c.Method())
	uri := c.URI().PathOriginal() // as it was routed, so that a node cannot read it as another
	if query := c.URI().QueryString(); len(query) > 0 {
		uri = slices.Concat(uri, []byte("?"), query)
	}
	out.Header.SetRequestURIBytes(uri)
	for name, value := range c.Request.Header.All() {
		if !proxy.IsClusterHeader(name) && !isHopHeader(name) {
			out.Header.AddBytesKV(name, value)
		}
	}
	out.Header.Set(cluster.HeaderDomain, g.cfg.Domain)
	if !c.Request.IsBodyStream() {
		out.SetBodyRaw(c.PostBody())
	}
	return out
}

// question is a GET of the gateway's own, with the client's key.
func (c *call) question(uri string) *fasthttp.Request {
	req := new(fasthttp.Request)
	req.Header.SetRequestURI(uri)
	req.Header.SetBytesV(headerKey, c.Request.Header.Peek(headerKey))
	return req
}

// tidy takes out of a node's reply what was meant for the gateway.
func (c *call) tidy() {
	h := &c.Response.Header
	h.ResetConnectionClose()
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

func (c *call) status() int { return c.Response.StatusCode() }

func (c *call) query(name string) string { return string(c.QueryArgs().Peek(name)) }

// param is a part of the route's path, decoded.
func (c *call) param(name string) string {
	raw, _ := c.UserValue(name).(string)
	if decoded, err := url.PathUnescape(raw); err == nil {
		return decoded
	}
	return raw
}

func (c *call) reply(body any) error {
	link.Reply(c.RequestCtx, fasthttp.StatusOK, body)
	return nil
}

// failure is an error of the gateway's own, in the API's shape.
type failure struct {
	Code      int    `json:"code"`
	Message   string `json:"message"`
	ErrorCode string `json:"error_code,omitempty"`
}

func (f *failure) Error() string { return f.Message }

func fail(code int, format string, args ...any) *failure {
	return &failure{Code: code, Message: fmt.Sprintf(format, args...)}
}

// unavailable is for a request that has changed nothing, or may be repeated.
func unavailable(format string, args ...any) *failure {
	return fail(fasthttp.StatusServiceUnavailable, format, args...)
}

var (
	errNoNodes = unavailable("the cluster has no node")
	errGivenUp = unavailable("the request was given up before a node had seen it")
)

func (c *call) refuse(err error) {
	f, ok := errors.AsType[*failure](err)
	if theirs, relayed := errors.AsType[*link.Failure](err); relayed {
		f = fail(theirs.Code, "%s", theirs.Message)
	} else if !ok {
		slog.Error("a request failed", "method", string(c.Method()), "path", string(c.URI().PathOriginal()), "error", err)
		f = fail(fasthttp.StatusInternalServerError, "%v", err)
	}
	allow := bytes.Clone(c.Response.Header.Peek(fasthttp.HeaderAllow))
	if c.Response.Reset(); f.Code == fasthttp.StatusMethodNotAllowed {
		c.Response.Header.SetBytesV(fasthttp.HeaderAllow, allow)
	} else if f.Code == fasthttp.StatusTooManyRequests {
		c.Response.Header.Set(fasthttp.HeaderRetryAfter, "1")
	}
	link.Reply(c.RequestCtx, f.Code, f)
}

// exchange sends a request once. An error is link.ErrNotSent or link.ErrNoReply.
func (g *Gateway) exchange(ctx context.Context, to link.Peer, req *fasthttp.Request, resp *fasthttp.Response) error {
	resp.Reset()
	err := g.cfg.Links.To(to).Do(ctx, req, resp)
	if err != nil && ctx.Err() == nil {
		g.noteFailure(err)
	}
	return err
}

func (g *Gateway) noteFailure(err error) {
	slog.Debug("a request was not answered", "error", err)
	if errors.Is(err, link.ErrNotSent) {
		g.metrics.notSent.Inc()
	} else {
		g.metrics.noReply.Inc()
	}
}

// send has a node or a scheduler answer the client. If that has not seen the request, and another may be asked, again is true.
func (g *Gateway) send(c *call, to link.Peer) (again bool, err error) {
	if err = g.exchange(c.ctx, to, c.out, &c.Response); err == nil {
		return false, nil
	}
	return c.explain(to, err)
}

// explain words a link's error for the client, who is not told the cluster's addresses.
func (c *call) explain(to link.Peer, err error) (again bool, _ error) {
	switch notSent := errors.Is(err, link.ErrNotSent); {
	case notSent && c.ctx.Err() != nil:
		return false, errGivenUp
	case notSent:
		return true, unavailable("node %s is unreachable", to.ID)
	case c.repeatable:
		return false, unavailable("node %s is unreachable: it did not answer, and the request may be repeated", to.ID)
	}
	return false, fail(fasthttp.StatusInternalServerError, "node %s did not answer, so the request may or may not have been carried out", to.ID)
}

// sendToFirst has the first of some nodes that can be reached answer, and returns it.
func (g *Gateway) sendToFirst(c *call, nodes []directory.Node) (node directory.Node, err error) {
	err = errNoNodes
	for _, node = range nodes {
		var again bool
		if again, err = g.send(c, node.Peer); !again && (err == nil || !c.IsGet() || c.ctx.Err() != nil) {
			break
		}
	}
	return node, err
}

// toAny is for a request to which every node has the same answer.
func (g *Gateway) toAny(c *call) error {
	_, err := g.sendToFirst(c, g.someNodes())
	return err
}

// someNodes are a few at random, the likeliest to answer first.
func (g *Gateway) someNodes() (some []directory.Node) {
	nodes, from := g.cfg.Directory.View().Nodes, int(rand.Int32())
	for _, alive := range []bool{true, false} {
		for i := 0; i < len(nodes) && len(some) < placer.MaxTries; i++ {
			if n := nodes[(from+i)%len(nodes)]; !n.Dead && n.Alive() == alive {
				some = append(some, n)
			}
		}
	}
	return some
}

// living are the nodes that have not been declared dead. One with no lease may only be cut off from etcd.
func (g *Gateway) living() []directory.Node {
	return slices.DeleteFunc(slices.Clone(g.cfg.Directory.View().Nodes), func(n directory.Node) bool { return n.Dead })
}

// livingNode finds one of those.
func (g *Gateway) livingNode(id string) (directory.Node, bool) {
	node, ok := g.cfg.Directory.View().Node(id)
	return node, ok && !node.Dead
}
