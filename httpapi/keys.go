package httpapi

import (
	"log/slog"
	"slices"

	"github.com/valyala/fasthttp"

	"agentenv/team"
)

func (n *node) createKey(c *fasthttp.RequestCtx) error {
	var r struct {
		Team string `json:"team"`
		Name string `json:"name"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	if r.Team == "" {
		return invalid("team is required")
	}
	key, secret, err := n.Teams.CreateKey(n.stopping, r.Team, r.Name)
	if err != nil {
		return err
	}
	slog.Info("key created", "team", key.Team, "id", key.ID)
	c.Response.Header.Set(fasthttp.HeaderCacheControl, "no-store")
	return reply(c, fasthttp.StatusCreated, struct {
		team.Key
		Secret string `json:"key"`
	}{key, secret})
}

func (n *node) listKeys(c *fasthttp.RequestCtx) error {
	if err := n.Teams.Reload(n.stopping); err != nil {
		return err
	}
	only := query(c, "team")
	return reply(c, fasthttp.StatusOK, orEmpty(slices.DeleteFunc(n.Teams.Keys(), func(key team.Key) bool { return only != "" && key.Team != only })))
}

func (n *node) revokeKey(c *fasthttp.RequestCtx) error {
	if team.IsSecret([]byte(pathID(c))) { // before anything can fail, and log the path
		return invalid("that is a key, and this takes a key's id; `aenv key ls` shows them")
	}
	key, err := n.Teams.Revoke(n.stopping, pathID(c))
	if err != nil {
		return err
	}
	slog.Info("key revoked", "team", key.Team, "id", key.ID)
	return noContent(c)
}
