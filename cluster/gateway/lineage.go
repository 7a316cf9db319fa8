package gateway

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"

	"github.com/valyala/fasthttp"

	"agentenv/httpapi"
	"agentenv/internal/e2b"
	"agentenv/sandbox/lineage"
	"agentenv/template"
)

// lineage has every node give its whole tree, since one knows of another's sandboxes only as ancestors that are gone.
func (g *Gateway) lineage(c *call) error {
	if err := g.sweep(c, g.wholeLists); err != nil {
		return err
	}
	defer g.wholeLists.give()
	trees, err := gather[lineage.Tree](g, c, g.living(), "/lineage")
	if err != nil {
		return err
	}
	if len(trees) == 0 { // one of them will say why
		return g.toAny(c)
	}
	uniteBuiltIns(trees)
	tree := lineage.Join(trees...)
	if !c.QueryArgs().Has("id") {
		return c.reply(tree)
	}
	id := c.query("id")
	if tree = tree.Around(httpapi.Called(id, g.tagsOf(c, id))); len(tree) > 0 {
		return c.reply(tree)
	}
	if missed := c.Response.Header.Peek(e2b.HeaderUnreachable); len(missed) > 0 {
		return unavailable("no node that answers knows of %.200q, and these are unreachable: %.200s", id, missed)
	}
	return fail(fasthttp.StatusNotFound, "no sandbox, snapshot or template, nor an ancestor of one, is called %.200q", id)
}

// uniteBuiltIns makes one root of each template that every node has built for itself.
func uniteBuiltIns(trees []lineage.Tree) {
	byName, united := map[string]string{}, map[string]string{}
	for _, tree := range trees {
		for _, n := range tree {
			if n.Parent == "" && n.Kind == lineage.Template && n.State == lineage.Kept {
				byName[n.ID] = cmp.Or(byName[n.ID], n.Node)
				united[n.Node] = byName[n.ID]
			}
		}
	}
	for _, tree := range trees {
		for i, n := range tree {
			tree[i].Node, tree[i].Parent = cmp.Or(united[n.Node], n.Node), cmp.Or(united[n.Parent], n.Parent)
		}
	}
}

// tagsOf gives those of the template that id names, if any. A tree shows only one of a build's.
func (g *Gateway) tagsOf(c *call, id string) (entries []template.Entry) {
	ref, err := template.ParseRef(id)
	if err != nil {
		return nil
	}
	question := c.question("/templates/" + ref.Name + "/tags")
	ctx, cancel := context.WithTimeout(c.ctx, askTimeout)
	defer cancel()
	for _, node := range g.someNodes() {
		var tags []struct{ Tag, BuildID string }
		err := g.ask(ctx, node, question, "", func(resp *fasthttp.Response) error { return json.Unmarshal(resp.Body(), &tags) })
		if errors.Is(err, errMissed) {
			continue
		}
		for _, t := range tags {
			entries = append(entries, template.Entry{About: template.About{Name: ref.Name}, Tag: t.Tag, Build: template.Build{BuildID: t.BuildID}})
		}
		break
	}
	return entries
}
