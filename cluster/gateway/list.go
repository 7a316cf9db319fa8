package gateway

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/cluster/directory"
	"agentenv/sandbox"
)

const (
	maxPage      = 100
	maxMetricIDs = 100
	headerNext   = "X-Next-Token"
	headerTotal  = "X-Total-Running"
)

type listedView struct {
	ID        string    `json:"sandboxID"`
	StartedAt time.Time `json:"startedAt"`
}

// listed is a sandbox as one node lists it.
type listed struct{ whole[listedView] }

// parseList reads each sandbox half as often as json.Unmarshal would, and leaves its text in body.
func parseList(body []byte) (items []listed, err error) {
	d := json.NewDecoder(bytes.NewReader(body))
	if first, _ := d.Token(); first != json.Delim('[') {
		return nil, errors.New("it is not a list")
	}
	for d.More() {
		var item listed
		from := d.InputOffset()
		if err := d.Decode(&item.fields); err != nil {
			return nil, err
		}
		item.raw = bytes.TrimLeft(body[from:d.InputOffset()], ", \n")
		items = append(items, item)
	}
	_, err = d.Token()
	return items, err
}

// token is the one that a node would give for a page that ends with it.
func (l *listed) token() string {
	return strconv.FormatInt(l.fields.StartedAt.UnixNano(), 10) + "." + l.fields.ID
}

// listing is a list of sandboxes as it is put together.
type listing struct {
	*Gateway
	c           *call
	oldestFirst bool
	missed      []string

	mu    sync.Mutex
	items map[string]*listed // by id
	parts map[string]part    // by node
}

// part is how far one node has been read.
type part struct {
	running int
	last    *listed // nil if it has no more
}

func (g *Gateway) newListing(c *call) *listing {
	return &listing{Gateway: g, c: c, items: map[string]*listed{}, parts: map[string]part{}}
}

func (l *listing) compare(a, b *listed) int {
	order := cmp.Or(a.fields.StartedAt.Compare(b.fields.StartedAt), cmp.Compare(a.fields.ID, b.fields.ID))
	if l.oldestFirst {
		return order
	}
	return -order
}

func (l *listing) sorted() []*listed { return slices.SortedFunc(maps.Values(l.items), l.compare) }

// readAll asks first the nodes that are giving up their sandboxes. One that has left such a node by then has reached another.
func (l *listing) readAll(nodes []directory.Node, uri string) error {
	for _, draining := range []bool{true, false} {
		some := slices.DeleteFunc(slices.Clone(nodes), func(n directory.Node) bool { return n.Draining != draining })
		if err := l.read(some, func(string) string { return uri }); err != nil {
			return err
		}
	}
	if len(nodes) > 0 && len(l.parts) == 0 {
		return unavailable("every node is unreachable: %s", nameSome(l.missed, namedInMessages))
	}
	return nil
}

func (l *listing) read(nodes []directory.Node, uri func(node string) string) error {
	missed, err := l.each(l.c.ctx, nodes, func(ctx context.Context, node directory.Node) error {
		return l.ask(ctx, node, l.c.out, uri(node.ID), func(resp *fasthttp.Response) error {
			items, err := parseList(bytes.Clone(resp.Body()))
			if err == nil {
				l.add(node, items, &resp.Header)
			}
			return err
		})
	})
	l.missed = append(l.missed, missed...)
	return err
}

// add takes a node's page. Of a sandbox that two nodes list, it keeps the owner's word.
func (l *listing) add(node directory.Node, items []listed, h *fasthttp.ResponseHeader) {
	var p part
	p.running, _ = strconv.Atoi(string(h.Peek(headerTotal))) // none is none
	if len(items) > 0 && len(h.Peek(headerNext)) > 0 {
		p.last = &items[len(items)-1]
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.parts[node.ID] = p
	for i := range items {
		item := &items[i]
		// A node that is cut off from etcd does not hear that its paused sandboxes have been taken.
		if _, twice := l.items[item.fields.ID]; twice || !node.Alive() {
			if owner, ok := l.owners.Of(item.fields.ID); ok && owner.ID != node.ID {
				continue
			}
		}
		l.items[item.fields.ID] = item
	}
}

func (l *listing) reply(items []*listed) error {
	size := len("[]")
	for _, item := range items {
		size += len(item.raw) + len(",")
	}
	body := append(make([]byte, 0, size), '[')
	for i, item := range items {
		if i > 0 {
			body = append(body, ',')
		}
		body = append(body, item.raw...)
	}
	l.c.SetContentType("application/json")
	l.c.Response.SetBodyRaw(append(body, ']'))
	l.c.nameUnreachable(l.missed)
	return nil
}

// sweep lets a request ask every node, once it is known to have a key. It must then give its slot back.
func (g *Gateway) sweep(c *call, s slots) error {
	if _, err := g.teamOf(c); err != nil {
		return err
	}
	return s.take(c.ctx)
}

func (g *Gateway) listRunning(c *call) error {
	if err := g.sweep(c, g.wholeLists); err != nil {
		return err
	}
	defer g.wholeLists.give()
	l := g.newListing(c)
	if err := l.readAll(g.living(), ""); err != nil {
		return err
	}
	return l.reply(l.sorted())
}

// listPage asks each node for a little over its likely share of the page, and goes back to those that may have more for it.
func (g *Gateway) listPage(c *call) error {
	limit := maxPage
	if c.QueryArgs().Has("limit") {
		if limit, _ = strconv.Atoi(c.query("limit")); limit < 1 || limit > maxPage {
			return g.toAny(c) // to be refused
		}
	}
	if err := g.sweep(c, g.keyed.sweeps); err != nil {
		return err
	}
	defer g.keyed.sweeps.give()
	l, nodes := g.newListing(c), g.living()
	l.oldestFirst = c.query("order") == "asc"
	var args fasthttp.Args
	c.QueryArgs().CopyTo(&args)
	args.Del("limit")
	first := args.String()
	args.Del("nextToken")
	rest := args.String()
	uri := func(query string, limit int) string {
		return "/v2/sandboxes?limit=" + strconv.Itoa(limit) + "&" + query
	}

	if err := l.readAll(nodes, uri(first, min(limit, 2+3*limit/max(len(nodes), 1)))); err != nil {
		return err
	}
	for {
		items := l.sorted()
		tokens := l.unfinished(items, limit)
		if len(tokens) == 0 {
			return l.replyPage(items, limit)
		}
		again := slices.DeleteFunc(slices.Clone(nodes), func(n directory.Node) bool { return tokens[n.ID] == "" })
		if err := l.read(again, func(node string) string { return uri("nextToken="+tokens[node]+"&"+rest, limit) }); err != nil {
			return err
		}
	}
}

// unfinished gives the next token of each node whose next sandbox could belong on the page.
func (l *listing) unfinished(items []*listed, limit int) map[string]string {
	tokens := map[string]string{}
	for node, p := range l.parts {
		if p.last != nil && (len(items) < limit || l.compare(p.last, items[limit-1]) < 0) && !slices.Contains(l.missed, node) {
			tokens[node] = p.last.token()
		}
	}
	return tokens
}

func (l *listing) replyPage(items []*listed, limit int) error {
	running, more := 0, len(items) > limit
	for _, p := range l.parts {
		running, more = running+p.running, more || p.last != nil
	}
	if items = items[:min(limit, len(items))]; more && len(items) > 0 {
		l.c.Response.Header.Set(headerNext, items[len(items)-1].token())
	}
	states := l.c.queryList("state")
	if len(states) == 0 || slices.Contains(states, string(sandbox.Running)) {
		l.c.Response.Header.Set(headerTotal, strconv.Itoa(running))
	}
	if slices.Contains(states, string(sandbox.Lost)) { // which is what a dead node's are
		for _, node := range l.cfg.Directory.View().Nodes {
			if node.Dead {
				l.missed = append(l.missed, node.ID)
			}
		}
	}
	return l.reply(items)
}

// queryList reads a parameter whose values are joined by commas, or which is repeated.
func (c *call) queryList(name string) (values []string) {
	for _, joined := range c.QueryArgs().PeekMulti(name) {
		values = append(values, strings.FieldsFunc(string(joined), func(r rune) bool { return r == ',' })...)
	}
	return values
}

// latestMetrics asks only the sandboxes' own nodes, each of which passes over the ids that it does not have.
func (g *Gateway) latestMetrics(c *call) error {
	if _, err := g.teamOf(c); err != nil {
		return err
	}
	ids, nodes := c.queryList("sandbox_ids"), map[string]directory.Node{}
	for _, id := range ids {
		if node, ok := g.owners.Of(id); ok && !node.Dead {
			nodes[node.ID] = node
		}
	}
	if len(nodes) == 0 || len(ids) > maxMetricIDs {
		return g.toAny(c)
	}
	type samples struct {
		Sandboxes map[string]json.RawMessage `json:"sandboxes"`
	}
	answers, err := gather[samples](g, c, slices.Collect(maps.Values(nodes)), "")
	if err != nil {
		return err
	}
	all := samples{map[string]json.RawMessage{}}
	for _, answer := range answers {
		maps.Copy(all.Sandboxes, answer.Sandboxes)
	}
	return c.reply(all)
}
