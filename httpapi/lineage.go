package httpapi

import (
	"slices"

	"github.com/valyala/fasthttp"

	"agentenv/sandbox"
	"agentenv/sandbox/lineage"
	"agentenv/template"
)

func (s *server) lineage(c *fasthttp.RequestCtx) error {
	all, err := s.Templates.List(s.stopping)
	if err != nil {
		return err
	}
	entries := slices.Concat(all...)
	var members []lineage.Member
	for _, entry := range entries {
		members = append(members, lineage.Member{Path: entry.Lineage(), State: lineage.Kept})
	}
	for _, info := range s.Sandboxes.List(sandbox.Query{States: sandbox.States}) {
		members = append(members, lineage.Member{Path: info.Lineage, State: string(info.State)})
	}
	tree := lineage.Merge(members)
	if c.QueryArgs().Has("id") {
		id := query(c, "id")
		if tree = tree.Around(Called(id, entries)); len(tree) == 0 {
			return fail(fasthttp.StatusNotFound, "no sandbox, snapshot or template, nor an ancestor of one, is called %.200q", id)
		}
	}
	return reply(c, fasthttp.StatusOK, tree)
}

// Called matches the nodes that id stands for now, or once stood for.
func Called(id string, entries []template.Entry) func(lineage.Node) bool {
	ref, badRef := template.ParseRef(id)
	builds := map[string]bool{} // a node shows only one of a build's tags
	for _, e := range entries {
		if badRef == nil && ref.Covers(e.Name, e.ID, e.Tag) {
			builds[e.BuildID] = true
		}
	}
	return func(n lineage.Node) bool {
		if n.ID == id || builds[n.Node] {
			return true
		}
		was, err := template.ParseRef(n.ID)
		return badRef == nil && err == nil && ref.Covers(was.Name, template.IDOf(was.Name), was.Tag)
	}
}
