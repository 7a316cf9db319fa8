package httpapi

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/valyala/fasthttp"

	"agentenv/template"
	"agentenv/template/build"
	"agentenv/template/images"
)

// maxBuildEntries is how many lines of a build's log one reply has.
const maxBuildEntries = 100

func (s *server) openBuild(c *fasthttp.RequestCtx) error {
	var r struct {
		shapeRequest
		Name          string   `json:"name"`
		Alias         string   `json:"alias"`
		Tags          []string `json:"tags"`
		MinFreeDiskMB int      `json:"minFreeDiskMb"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	ref, err := template.ParseNewName(cmp.Or(r.Name, r.Alias))
	if ref.Tag != "" {
		r.Tags = append([]string{ref.Tag}, r.Tags...)
	} else if len(r.Tags) == 0 {
		r.Tags = []string{template.DefaultTag}
	}
	tags, badTag := template.ParseTags(r.Tags)
	if err := cmp.Or(err, badTag, r.check(s.MaxMemoryMB)); err != nil {
		return err
	}
	if most := images.MaxDiskMB - images.DefaultDiskMB; r.MinFreeDiskMB < 0 || r.MinFreeDiskMB > most {
		return invalid("minFreeDiskMb must be from 0 to %d, not %d", most, r.MinFreeDiskMB)
	}
	about, err := s.Templates.Find(ref.Name)
	if errors.Is(err, template.ErrNotFound) {
		about = template.About{ID: template.IDOf(ref.Name), Name: ref.Name}
	} else if err != nil {
		return err
	}
	if about.Name == template.Base { // asked for by its id
		return invalid("the built-in template cannot be replaced")
	}
	if err := s.Templates.CheckRoom(s.stopping, ref.Name, tags); err != nil {
		return err
	}
	b, err := s.Builds.Open(build.Order{Name: cmp.Or(about.Name, about.ID), TemplateID: about.ID, Tags: tags, Shape: r.over(s.Shape), MinFreeDiskMB: r.MinFreeDiskMB})
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusAccepted, struct {
		namesView
		BuildID string   `json:"buildID"`
		Tags    []string `json:"tags"`
	}{viewNames(about), b.ID, tags})
}

func (s *server) startBuild(c *fasthttp.RequestCtx) error {
	var plan build.Plan
	if err := decode(c, &plan); err != nil {
		return err
	}
	b, err := s.Builds.Get(pathID(c), pathValue(c, "build"))
	if err == nil {
		err = s.Builds.Start(b, plan)
	}
	if err == nil {
		c.SetStatusCode(fasthttp.StatusAccepted)
	}
	return err
}

type buildView struct {
	TemplateID string         `json:"templateID"`
	BuildID    string         `json:"buildID"`
	Status     build.State    `json:"status"`
	Logs       [0]string      `json:"logs"` // E2B's older form of the log
	LogEntries []build.Entry  `json:"logEntries"`
	Reason     *build.Failure `json:"reason,omitempty"`
}

// findBuild has the whole log at the level asked for. A build that has been
// forgotten is still known, without its log, by the template that it made.
func (s *server) findBuild(c *fasthttp.RequestCtx) (buildView, error) {
	v := buildView{TemplateID: pathID(c), BuildID: pathValue(c, "build"), Status: build.Ready}
	levels := []string{"debug", "info", "warn", "error"}
	least := slices.Index(levels, cmp.Or(query(c, "level"), levels[0]))
	if least < 0 {
		return v, invalid("level must be debug, info, warn or error")
	}
	b, err := s.Builds.Get(v.TemplateID, v.BuildID)
	if err != nil {
		entry, snap, unknown := s.Templates.Resolve(template.Ref{Name: v.TemplateID, Tag: v.BuildID})
		snap.Release()
		if unknown != nil || entry.BuildID != v.BuildID {
			return v, err
		}
		return v, nil
	}
	if v.Status, v.LogEntries, v.Reason = b.Status(); least > 1 { // a build logs nothing below info
		v.LogEntries = slices.DeleteFunc(slices.Clone(v.LogEntries), func(e build.Entry) bool { return slices.Index(levels, e.Level) < least })
	}
	return v, nil
}

func (s *server) buildStatus(c *fasthttp.RequestCtx) error {
	offset, badOffset := queryInt(c, "logsOffset", 0, math.MaxInt32, 0)
	limit, badLimit := queryInt(c, "limit", 0, maxBuildEntries, maxBuildEntries)
	if err := errors.Join(badOffset, badLimit); err != nil {
		return err
	}
	v, err := s.findBuild(c)
	if err != nil {
		return err
	}
	rest := v.LogEntries[min(offset, len(v.LogEntries)):]
	v.LogEntries = orEmpty(rest[:min(limit, len(rest))])
	return reply(c, fasthttp.StatusOK, v)
}

// buildLogs pages by time: cursor is in Unix milliseconds.
func (s *server) buildLogs(c *fasthttp.RequestCtx) error {
	backward := query(c, "direction") == "backward"
	cursor, badCursor := queryInt(c, "cursor", 0, math.MaxInt, map[bool]int{true: math.MaxInt}[backward])
	limit, badLimit := queryInt(c, "limit", 0, maxBuildEntries, maxBuildEntries)
	if err := errors.Join(badCursor, badLimit); err != nil {
		return err
	}
	v, err := s.findBuild(c)
	if err != nil {
		return err
	}
	entries := slices.DeleteFunc(slices.Clone(v.LogEntries), func(e build.Entry) bool {
		at := int(e.Time.UnixMilli())
		return backward && at > cursor || !backward && at < cursor
	})
	if backward {
		slices.Reverse(entries)
	}
	return reply(c, fasthttp.StatusOK, map[string]any{"logs": orEmpty(entries[:min(limit, len(entries))])})
}
