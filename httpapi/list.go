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
		if state != sandbox.Running && state != sandbox.Paused && state != sandbox.Lost {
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

func (f filter) rejects(i sandbox.Info) bool {
	for key, want := range f.metadata {
		if got, ok := i.Metadata[key]; !ok || got != want {
			return true
		}
	}
	return !slices.Contains(f.states, i.State) ||
		f.template != "" && f.template != i.TemplateID && f.template != i.Alias ||
		i.StartedAt.Before(f.startedAfter)
}

func startOf(i sandbox.Info) position { return position{i.StartedAt.UnixNano(), i.ID} }

func (s *server) list(c *fasthttp.RequestCtx) error {
	f, err := parseFilter(c)
	if err != nil {
		return err
	}
	order := cmp.Or(query(c, "order"), "desc")
	if order != "asc" && order != "desc" {
		return invalid("order must be asc or desc, not %.40q", order)
	}
	infos := slices.DeleteFunc(s.Sandboxes.List(), f.rejects)
	running := countRunning(infos)
	if infos, err = page(c, infos, order == "asc", startOf); err != nil {
		return err
	}
	if slices.Contains(f.states, sandbox.Running) {
		c.Response.Header.Set("X-Total-Running", strconv.Itoa(running))
	}
	return replyEach(c, infos, s.listedView)
}

func countRunning(infos []sandbox.Info) (n int) {
	for _, info := range infos {
		if info.State == sandbox.Running {
			n++
		}
	}
	return n
}

// listRunning is the first form of list, which has no pages and no paused sandboxes.
func (s *server) listRunning(c *fasthttp.RequestCtx) error {
	f, err := parseFilter(c)
	if err != nil {
		return err
	}
	f.states = []sandbox.State{sandbox.Running}
	infos := slices.DeleteFunc(s.Sandboxes.List(), f.rejects)
	slices.SortFunc(infos, func(a, b sandbox.Info) int { return startOf(b).compare(startOf(a)) })
	return replyEach(c, infos, s.listedView)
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

// page sorts items, returns those that the request asks for, and sets X-Next-Token.
func page[T any](c *fasthttp.RequestCtx, items []T, ascending bool, at func(T) position) ([]T, error) {
	limit, err := queryInt(c, "limit", 1, maxPage, maxPage)
	if err != nil {
		return nil, err
	}
	direction := -1
	if ascending {
		direction = 1
	}
	if token := query(c, "nextToken"); token != "" {
		nanos, id, ok := strings.Cut(token, ".")
		last := position{id: id}
		if last.time, err = strconv.ParseInt(nanos, 10, 64); err != nil || !ok {
			return nil, invalid("nextToken %.80q is not one that this server gave", token)
		}
		items = slices.DeleteFunc(items, func(item T) bool { return direction*at(item).compare(last) <= 0 })
	}
	slices.SortFunc(items, func(a, b T) int { return direction * at(a).compare(at(b)) })
	if len(items) > limit {
		items = items[:limit]
		last := at(items[limit-1])
		c.Response.Header.Set("X-Next-Token", strconv.FormatInt(last.time, 10)+"."+last.id)
	}
	return items, nil
}

func replyEach[T, V any](c *fasthttp.RequestCtx, items []T, view func(T) V) error {
	views := make([]V, len(items))
	for i, item := range items {
		views[i] = view(item)
	}
	return reply(c, fasthttp.StatusOK, views)
}
