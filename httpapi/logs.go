package httpapi

import (
	"cmp"
	"encoding/json"
	"maps"
	"math"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/valyala/fasthttp"

	"agentenv/sandbox"
)

const (
	logPage   = 1000
	maxSearch = 256
)

// logQuery chooses from a sandbox's log.
type logQuery struct {
	from     int // in Unix milliseconds, and included
	backward bool
	limit    int
	levels   []string
	search   string
}

func parseLogQuery(c *fasthttp.RequestCtx) (q logQuery, err error) {
	switch direction := cmp.Or(query(c, "direction"), "forward"); direction {
	case "forward":
	case "backward":
		q.backward, q.from = true, math.MaxInt
	default:
		return q, invalid("direction must be forward or backward, not %.40q", direction)
	}
	least := slices.Index(sandbox.Levels, cmp.Or(query(c, "level"), "debug"))
	if least < 0 {
		return q, invalid("level must be debug, info, warn or error, not %.40q", query(c, "level"))
	}
	q.levels, q.search = sandbox.Levels[least:], query(c, "search")
	if utf8.RuneCountInString(q.search) > maxSearch {
		return q, invalid("search is over %d characters", maxSearch)
	}
	if q.from, err = queryInt(c, "cursor", 0, math.MaxInt, q.from); err != nil {
		return q, err
	}
	q.limit, err = queryInt(c, "limit", 0, logPage, logPage)
	return q, err
}

func (q logQuery) choose(entries []sandbox.Entry) []sandbox.Entry {
	entries = slices.DeleteFunc(entries, func(e sandbox.Entry) bool {
		at := int(e.Time.UnixMilli())
		return q.backward && at > q.from || !q.backward && at < q.from ||
			!slices.Contains(q.levels, e.Level) || !strings.Contains(e.Message, q.search)
	})
	if q.backward {
		slices.Reverse(entries)
	}
	return entries[:min(q.limit, len(entries))]
}

type sandboxLogView struct {
	Timestamp time.Time         `json:"timestamp"`
	Level     string            `json:"level"`
	Message   string            `json:"message"`
	Fields    map[string]string `json:"fields"`
}

// viewSandboxLog names the entry's source in the field logger, which a guest cannot choose.
func viewSandboxLog(e sandbox.Entry) sandboxLogView {
	fields := map[string]string{}
	maps.Copy(fields, e.Fields)
	fields["logger"] = "host"
	if e.Guest {
		fields["logger"] = "envd"
	}
	return sandboxLogView{e.Time, e.Level, e.Message, fields}
}

// line is the entry as one flat JSON object, which E2B's CLI parses.
func (v sandboxLogView) line() string {
	flat := maps.Clone(v.Fields)
	flat["level"], flat["message"] = v.Level, v.Message
	delete(flat, "timestamp")     // the CLI would show it in place of the entry's
	line, _ := json.Marshal(flat) // strings always encode
	return string(line)
}

func (s *server) readLog(c *fasthttp.RequestCtx, q logQuery) ([]sandboxLogView, error) {
	entries, err := s.Sandboxes.Logs(s.stopping, pathID(c))
	views := []sandboxLogView{}
	for _, entry := range q.choose(entries) {
		views = append(views, viewSandboxLog(entry))
	}
	return views, err
}

func (s *server) logs(c *fasthttp.RequestCtx) error {
	q, err := parseLogQuery(c)
	if err != nil {
		return err
	}
	views, err := s.readLog(c, q)
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusOK, map[string]any{"logs": views})
}

// logLines is the first form of logs, which gives each entry twice.
func (s *server) logLines(c *fasthttp.RequestCtx) (err error) {
	q := logQuery{levels: sandbox.Levels}
	if q.from, err = queryInt(c, "start", 0, math.MaxInt, 0); err != nil {
		return err
	}
	if q.limit, err = queryInt(c, "limit", 0, math.MaxInt32, logPage); err != nil {
		return err
	}
	views, err := s.readLog(c, q)
	if err != nil {
		return err
	}
	lines := make([]map[string]any, len(views))
	for i, view := range views {
		lines[i] = map[string]any{"timestamp": view.Timestamp, "line": view.line()}
	}
	return reply(c, fasthttp.StatusOK, map[string]any{"logs": lines, "logEntries": views})
}
