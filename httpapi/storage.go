package httpapi

import (
	"slices"

	"github.com/valyala/fasthttp"

	"agentenv/image"
	"agentenv/snapshot"
	"agentenv/template"
)

type usageView struct {
	snapshot.Usage
	Cache cacheView `json:"cache"`
}

type cacheView struct {
	Limit        int64 `json:"limitBytes"`
	Used         int64 `json:"usedBytes"`
	Hits         int64 `json:"hits"`
	Misses       int64 `json:"misses"`
	FetchedBytes int64 `json:"fetchedBytes"`
	Requests     int64 `json:"requests"`
}

func (n *node) usage(c *fasthttp.RequestCtx) error {
	ctx, stop := WhileWanted(n.stopping, c)
	defer stop()
	usage, err := n.Snapshots.Usage(ctx)
	if err != nil {
		return err
	}
	stats, err := n.Storage.CacheStats()
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusOK, usageView{usage, cacheView(stats)})
}

func (n *node) collect(c *fasthttp.RequestCtx) error {
	var r struct {
		DryRun bool `json:"dryRun"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	ctx, stop := WhileWanted(n.stopping, c)
	defer stop()
	collection, err := n.Snapshots.Collect(ctx, r.DryRun)
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusOK, collection)
}

func (n *node) forgetNode(c *fasthttp.RequestCtx) error {
	if err := n.Snapshots.ForgetNode(n.stopping, pathID(c)); err != nil {
		return err
	}
	return noContent(c)
}

const maxVerifyNames = 1000

func (n *node) verify(c *fasthttp.RequestCtx) error {
	var r struct {
		Names []string `json:"names"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	if len(r.Names) > maxVerifyNames {
		return invalid("there are %d names, and the limit is %d", len(r.Names), maxVerifyNames)
	}
	scope := snapshot.Scope{Owners: n.Sandboxes.Pauses()}
	for _, name := range r.Names {
		scope.Only = append(scope.Only, snapshot.Choice{Name: name, Matches: known(name)})
	}
	ctx, stop := WhileWanted(n.stopping, c)
	defer stop()
	verified, err := n.Snapshots.Verify(ctx, scope)
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusOK, verified)
}

// known matches the title of the sandbox, template or image that a user means by name.
func known(name string) func(title string) bool {
	titles := []string{name}
	ref, err := template.ParseRef(name)
	if err == nil {
		titles = append(titles, ref.Name)
	}
	if canonical, err := image.Canonical(name); err == nil {
		titles = append(titles, canonical)
	}
	return func(title string) bool { return slices.Contains(titles, title) || template.IDOf(title) == ref.Name }
}
