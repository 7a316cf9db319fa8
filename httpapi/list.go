package httpapi

import (
	"cmp"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/sandbox"
	"agentenv/template"
)

const maxPage = 100

func query(c *fasthttp.RequestCtx, name string) string { return string(c.QueryArgs().Peek(name)) }

func queryInt(c *fasthttp.RequestCtx, name string, low, high, otherwise int) (int, error) {
	if !c.QueryArgs().Has(name) {
		return otherwise, nil
	}
	n, err := strconv.Atoi(query(c, name))
	if err != nil || n < low || n > high {
		return 0, invalid("%s must be a whole number from %d to %d, not %.40q", name, low, high, query(c, name))
	}
	return n, nil
}

// queryList reads a parameter whose values are joined by commas, or which is repeated.
func queryList(c *fasthttp.RequestCtx, name string) (values []string) {
	for _, joined := range c.QueryArgs().PeekMulti(name) {
		values = append(values, strings.FieldsFunc(string(joined), func(r rune) bool { return r == ',' })...)
	}
	return values
}

// filter chooses sandboxes.
type filter struct {
	states       []sandbox.State
	metadata     map[string]string
	template     string
	startedAfter time.Time
}

func parseFilter(c *fasthttp.RequestCtx) (f filter, err error) {
	for _, name := range queryList(c, "state") {
		state := sandbox.State(name)
		if !slices.Contains(sandbox.States, state) {
			return f, invalid("state must be running, paused or lost, not %.40q", name)
		}
		f.states = append(f.states, state)
	}
	if len(f.states) == 0 { // the SDKs know no other
		f.states = []sandbox.State{sandbox.Running, sandbox.Paused}
	}
	if text := query(c, "startedAfter"); text != "" {
		if f.startedAfter, err = time.Parse(time.RFC3339, text); err != nil {
			return f, invalid("startedAfter must be an RFC 3339 time, not %.40q", text)
		}
	}
	f.template = query(c, "template")
	if ref, err := template.ParseRef(f.template); err == nil {
		f.template = ref.Name
	}
	f.metadata, err = parseMetadata(query(c, "metadata"))
	return f, err
}

// parseMetadata undoes the two encodings that the SDKs add to the query's own:
// one of each key and value, and one of the whole.
func parseMetadata(text string) (map[string]string, error) {
	if text == "" {
		return nil, nil
	}
	malformed := invalid("metadata must be URL-encoded key=value pairs joined by &, not %.100q", text)
	pairs, err := url.QueryUnescape(text)
	if err != nil {
		return nil, malformed
	}
	metadata := map[string]string{}
	for pair := range strings.SplitSeq(pairs, "&") {
		key, value, ok := strings.Cut(pair, "=")
		key, keyErr := url.QueryUnescape(key)
		value, valueErr := url.QueryUnescape(value)
		if !ok || keyErr != nil || valueErr != nil {
			return nil, malformed
		}
		metadata[key] = value
	}
	return metadata, nil
}

// match is nil if the states are all that f asks for.
func (f filter) match() func(*sandbox.Record) bool {
	if len(f.metadata) == 0 && f.template == "" && f.startedAfter.IsZero() {
		return nil
	}
	return func(r *sandbox.Record) bool {
		for key, want := range f.metadata {
			if got, ok := r.Metadata[key]; !ok || got != want {
				return false
			}
		}
		return (f.template == "" || f.template == r.TemplateID || f.template == r.Alias) && !r.StartedAt.Before(f.startedAfter)
	}
}

func (s *server) list(c *fasthttp.RequestCtx) error {
	f, err := parseFilter(c)
	if err != nil {
		return err
	}
	order := cmp.Or(query(c, "order"), "desc")
	if order != "asc" && order != "desc" {
		return invalid("order must be asc or desc, not %.40q", order)
	}
	limit, after, err := parsePage(c)
	if err != nil {
		return err
	}
	q := sandbox.Query{States: f.states, Match: f.match(), OldestFirst: order == "asc", Limit: limit + 1}
	if after != nil {
		q.After = &sandbox.Position{StartedAt: after.time, ID: after.id}
	}
	infos := endPage(c, s.Sandboxes.List(q), limit, func(i sandbox.Info) position { return position{i.StartedAt.UnixNano(), i.ID} })
	if slices.Contains(f.states, sandbox.Running) {
		c.Response.Header.Set("X-Total-Running", strconv.Itoa(s.Sandboxes.CountRunning(q.Match)))
	}
	return replyEach(c, infos, s.listedView)
}

// listRunning is the first form of list, which has no pages and no paused sandboxes.
func (s *server) listRunning(c *fasthttp.RequestCtx) error {
	f, err := parseFilter(c)
	if err != nil {
		return err
	}
	return replyEach(c, s.Sandboxes.List(sandbox.Query{States: []sandbox.State{sandbox.Running}, Match: f.match()}), s.listedView)
}

// position is an item's place in a list. A page's token is that of its last
// item, so items that come and go between pages do not shift the others.
type position struct {
	time int64
	id   string
}

func (p position) compare(q position) int {
	return cmp.Or(cmp.Compare(p.time, q.time), cmp.Compare(p.id, q.id))
}

// parsePage reads the size of a page, and the last of the page before, if there was one.
func parsePage(c *fasthttp.RequestCtx) (limit int, after *position, err error) {
	limit, err = queryInt(c, "limit", 1, maxPage, maxPage)
	token := query(c, "nextToken")
	if err != nil || token == "" {
		return limit, nil, err
	}
	text, id, ok := strings.Cut(token, ".")
	nanos, err := strconv.ParseInt(text, 10, 64)
	if err != nil || !ok {
		return 0, nil, invalid("nextToken %.80q is not one that this server gave", token)
	}
	return limit, &position{nanos, id}, nil
}

// endPage cuts items to limit, and sets X-Next-Token if there were more.
func endPage[T any](c *fasthttp.RequestCtx, items []T, limit int, at func(T) position) []T {
	if len(items) <= limit {
		return items
	}
	last := at(items[limit-1])
	c.Response.Header.Set("X-Next-Token", strconv.FormatInt(last.time, 10)+"."+last.id)
	return items[:limit]
}

// page sorts items, newest first, and returns those that the request asks for.
func page[T any](c *fasthttp.RequestCtx, items []T, at func(T) position) ([]T, error) {
	limit, after, err := parsePage(c)
	if err != nil {
		return nil, err
	}
	items = slices.DeleteFunc(items, func(item T) bool { return after != nil && at(item).compare(*after) >= 0 })
	slices.SortFunc(items, func(a, b T) int { return at(b).compare(at(a)) })
	return endPage(c, items, limit, at), nil
}

func replyEach[T, V any](c *fasthttp.RequestCtx, items []T, view func(T) V) error {
	views := make([]V, len(items))
	for i, item := range items {
		views[i] = view(item)
	}
	return reply(c, fasthttp.StatusOK, views)
}
