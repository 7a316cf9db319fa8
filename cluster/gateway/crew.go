package gateway

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/valyala/fasthttp"

	"agentenv/cluster/directory"
)

// Uploads, and builds and conversions that have not ended, are in no repository. So that every
// gateway finds them with no table, each team has a crew: the nodes that come first when they are
// ranked by a hash of its name and theirs. The first that answers is its workshop, which has its
// uploads and builds. Its pulls are spread over them all.
const crewSize = 8

// rank orders nodes for a name. One that comes or goes does not change the order of the others.
func rank(nodes []directory.Node, name string) []directory.Node {
	type ranked struct {
		weight uint64
		index  int
	}
	order := make([]ranked, len(nodes))
	for i, node := range nodes {
		sum := sha256.Sum256([]byte(name + "\x00" + node.ID))
		if order[i] = (ranked{binary.BigEndian.Uint64(sum[:]) >> 1, i}); !node.Accepts() {
			order[i].weight |= 1 << 63
		}
	}
	slices.SortFunc(order, func(a, b ranked) int { return cmp.Compare(a.weight, b.weight) })
	first := make([]directory.Node, min(crewSize, len(nodes)))
	for i := range first {
		first[i] = nodes[order[i].index]
	}
	return first
}

func (g *Gateway) crewOf(team string) []directory.Node { return rank(g.living(), team) }

// crew is that of the request's team. It is not empty.
func (g *Gateway) crew(c *call) ([]directory.Node, error) {
	team, err := g.teamOf(c)
	if err != nil {
		return nil, err
	}
	if crew := g.crewOf(team); len(crew) > 0 {
		return crew, nil
	}
	return nil, errNoNodes
}

// toWorkshop also serves what any node could, since each has built-in templates of its own and a client should see one set.
func (g *Gateway) toWorkshop(c *call) error {
	crew, err := g.crew(c)
	if err == nil {
		_, err = g.sendToFirst(c, crew)
	}
	return err
}

// toCrew serves a deletion, which also ends the work under way on what it names. It succeeds if any node had something to delete.
func (g *Gateway) toCrew(c *call) error {
	crew, err := g.crew(c)
	if err != nil {
		return err
	}
	first, err := g.sendToFirst(c, crew)
	if err != nil || c.status() != fasthttp.StatusNoContent && c.status() != fasthttp.StatusNotFound {
		return err
	}
	var deleted atomic.Bool
	missed, _ := g.each(g.life, slices.DeleteFunc(crew, func(n directory.Node) bool { return n.ID == first.ID }), func(ctx context.Context, node directory.Node) error {
		err := g.ask(ctx, node, c.out, "", func(*fasthttp.Response) error {
			deleted.Store(true)
			return nil
		})
		if err != nil && !hasStatus(err, fasthttp.StatusNotFound) {
			return errMissed
		}
		return nil
	})
	if deleted.Load() {
		c.Response.Reset()
		c.SetStatusCode(fasthttp.StatusNoContent)
	}
	c.nameUnreachable(missed)
	return nil
}

// deleteTemplate reaches the builds of earlier workshops too. Deleting one tag, as of a snapshot, ends no build.
func (g *Gateway) deleteTemplate(c *call) error {
	if strings.Contains(c.param("id"), ":") {
		return g.toWorkshop(c)
	}
	return g.toCrew(c)
}

// toBuilder serves a request about one build, which stays where it began if the workshop changes.
func (g *Gateway) toBuilder(c *call) error {
	nodes, err := g.crew(c)
	if err != nil {
		return err
	}
	uri := "/templates/" + url.PathEscape(c.param("id")) + "/builds/" + url.PathEscape(c.param("build")) + "/status?limit=0"
	if id, ok := g.builds.get(uri); ok {
		nodes = g.before(id, nodes)
	}
	if _, err := g.sendToFirst(c, nodes); err != nil || c.status() != fasthttp.StatusNotFound {
		return err
	}
	node, missed, err := g.searchFor(c, uri)
	switch {
	case node != nil:
		g.builds.put(uri, node.ID)
		_, err = g.send(c, node.Peer)
	case err == nil && len(missed) > 0:
		err = unavailable("no node that answers has the build, and these are unreachable: %s", nameSome(missed, namedInMessages))
	}
	return err
}
