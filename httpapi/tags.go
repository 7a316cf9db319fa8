package httpapi

import (
	"cmp"
	"slices"

	"github.com/valyala/fasthttp"

	"agentenv/template"
)

// parseTagging parses a request that names a template in field, and some tags.
func parseTagging(c *fasthttp.RequestCtx, field string) (template.Ref, []string, error) {
	var r struct {
		Target string   `json:"target"`
		Name   string   `json:"name"`
		Tags   []string `json:"tags"`
	}
	if err := decode(c, &r); err != nil {
		return template.Ref{}, nil, err
	}
	name := map[string]string{"target": r.Target, "name": r.Name}[field]
	if name == "" || len(r.Tags) == 0 {
		return template.Ref{}, nil, invalid("%s and at least one of tags are required", field)
	}
	ref, badName := template.ParseRef(name)
	tags, badTag := template.ParseTags(r.Tags)
	return ref, tags, cmp.Or(badName, badTag)
}

func (s *server) assignTags(c *fasthttp.RequestCtx) error {
	target, tags, err := parseTagging(c, "target")
	if err != nil {
		return err
	}
	build, err := s.Templates.Tag(s.stopping, target, tags)
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusCreated, map[string]any{"buildID": build.BuildID, "tags": tags})
}

func (s *server) removeTags(c *fasthttp.RequestCtx) error {
	ref, tags, err := parseTagging(c, "name")
	if err != nil {
		return err
	}
	if slices.Contains(tags, template.DefaultTag) {
		return invalid("the tag %q cannot be removed; delete the template instead", template.DefaultTag)
	}
	if err := s.Templates.Untag(ref.Name, tags); err != nil {
		return err
	}
	return noContent(c)
}

func (s *server) listTags(c *fasthttp.RequestCtx) error {
	tags, err := s.tagsOf(c)
	if err != nil {
		return err
	}
	return replyEach(c, tags, func(e template.Entry) map[string]any {
		return map[string]any{"tag": e.Tag, "buildID": e.BuildID, "createdAt": e.CreatedAt}
	})
}
