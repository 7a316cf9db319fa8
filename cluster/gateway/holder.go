package gateway

import (
	"encoding/json"
	"net/url"
	"regexp"
	"strings"

	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/snapshot"
	"agentenv/template"
)

// Any node finds a snapshot by its name, and waits for it to be durable. Until it is, the node that
// took it need not wait. A pause has no name, so only its own node knows it, by an id of this form.
var bareID = regexp.MustCompile(`^[a-z2-7]{20}$`)

// takeSnapshot notes where a snapshot is, so that the creates which follow at once need not wait for it.
func (g *Gateway) takeSnapshot(c *call) error {
	owner, err := g.sendToOwner(c)
	if err != nil || c.status() != fasthttp.StatusCreated {
		return err
	}
	var taken struct {
		ID      string `json:"snapshotID"`
		Durable bool   `json:"durable"`
	}
	if json.Unmarshal(c.Response.Body(), &taken) != nil || taken.Durable {
		return nil //nolint:nilerr // it is only a hint
	}
	if team, err := g.teamOf(c); err == nil {
		for _, ref := range []string{taken.ID, strings.TrimPrefix(taken.ID, template.Namespace+"/")} {
			g.holders.put(cluster.SourceOf(team, ref), owner)
			g.holders.put(cluster.SourceOf(team, strings.TrimSuffix(ref, ":"+template.DefaultTag)), owner)
		}
	}
	return nil
}

// holderOf looks for a node that has a snapshot, if the reply so far says that one may. It gives nil if none has.
func (g *Gateway) holderOf(c *call, team, ref string) (*directory.Node, error) {
	unknown := c.status() == fasthttp.StatusNotFound && bareID.MatchString(ref)
	if !unknown && (c.status() != fasthttp.StatusServiceUnavailable || !c.says(snapshot.ErrNotYet)) {
		return nil, nil
	}
	node, missed, err := g.searchFor(c, "/snapshots/"+url.PathEscape(ref))
	if node != nil {
		g.holders.put(cluster.SourceOf(team, ref), node.ID)
	}
	c.nameUnreachable(missed)
	return node, err
}

// toHolder serves a request about one snapshot.
func (g *Gateway) toHolder(c *call) error {
	team, err := g.teamOf(c)
	if err != nil {
		return err
	}
	ref, nodes := c.param("id"), g.someNodes()
	if id, ok := g.holders.get(cluster.SourceOf(team, ref)); ok {
		nodes = g.before(id, nodes)
	}
	if _, err := g.sendToFirst(c, nodes); err != nil {
		return err
	}
	holder, err := g.holderOf(c, team, ref)
	if holder != nil {
		_, err = g.send(c, holder.Peer)
	}
	return err
}

// before puts a node before some others, unless it is gone.
func (g *Gateway) before(id string, others []directory.Node) []directory.Node {
	if node, ok := g.livingNode(id); ok {
		return append([]directory.Node{node}, others...)
	}
	return others
}
