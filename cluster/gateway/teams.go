package gateway

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"

	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/link"
	"agentenv/httpapi"
	"agentenv/team"
)

const headerKey = "X-API-Key"

// teamOf authenticates a request. A key that is refused is not remembered, so a new one works at once.
func (g *Gateway) teamOf(c *call) (string, error) {
	key := httpapi.KeyGiven(c.RequestCtx)
	switch {
	case len(key) == 0:
		return "", fail(fasthttp.StatusUnauthorized, "the X-API-Key header is missing; `aenv env` prints the key")
	case subtle.ConstantTimeCompare(key, []byte(g.cfg.Secret.OperatorKey())) == 1:
		return team.Operator, nil
	}
	hash := sha256.Sum256(key)
	if name, ok := g.teams.get(hash); ok {
		return name, nil
	}
	for _, node := range g.someNodes() {
		var caller cluster.Caller
		err := g.cfg.Links.To(node.Peer).Call(c.ctx, cluster.RouteIdentify, cluster.Caller{Key: string(key)}, &caller)
		if err == nil {
			g.teams.put(hash, caller.Team)
			return caller.Team, nil
		}
		if refusal, ok := errors.AsType[*link.Failure](err); ok && refusal.Code == fasthttp.StatusUnauthorized {
			return "", refusal
		}
	}
	return "", unavailable("the API key cannot be checked, since the cluster's nodes are unreachable")
}

// checkOperator is for what no node will check.
func (g *Gateway) checkOperator(c *call) error {
	name, err := g.teamOf(c)
	if err == nil && name != team.Operator {
		return fail(fasthttp.StatusForbidden, "this needs the operator's key, and a team's was given")
	}
	return err
}

// changeTeams has one node store a change to keys or quotas, and the rest read it, whether or not the client waits.
func (g *Gateway) changeTeams(c *call) error {
	if err := g.toWorkshop(c); err != nil || c.status() >= fasthttp.StatusMultipleChoices {
		return err
	}
	missed, _ := g.each(g.life, g.living(), func(ctx context.Context, node directory.Node) error {
		if err := g.cfg.Links.To(node.Peer).Call(ctx, cluster.RouteReload, nil, nil); err != nil {
			return errMissed
		}
		return nil
	})
	g.teams.clear()
	c.nameUnreachable(missed)
	return nil
}
