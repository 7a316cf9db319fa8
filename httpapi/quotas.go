package httpapi

import (
	"log/slog"
	"maps"
	"math"
	"slices"

	"github.com/valyala/fasthttp"

	"agentenv/team"
)

type quotaView struct {
	Team   string                `json:"team"`
	Limits team.Quota            `json:"limits"`
	Used   map[team.Resource]int `json:"used"`
}

func (s *server) viewQuota() (v quotaView, err error) {
	v = quotaView{s.Templates.Team, team.Quota{}, s.Sandboxes.Used()}
	maps.Copy(v.Limits, s.quota())
	v.Used[team.Templates], err = s.Templates.Count(s.stopping)
	return v, err
}

func (s *server) ownQuota(c *fasthttp.RequestCtx) error {
	v, err := s.viewQuota()
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusOK, v)
}

func (n *node) listQuotas(c *fasthttp.RequestCtx) error {
	if err := n.Teams.Reload(n.stopping); err != nil {
		return err
	}
	views := []quotaView{}
	for _, name := range n.Teams.Names() {
		v, err := n.serverOf(name).viewQuota()
		if err != nil {
			return err
		}
		views = append(views, v)
	}
	return reply(c, fasthttp.StatusOK, views)
}

// setQuota refuses a field that it does not know, since a mistyped one would leave the team with no limit.
func (n *node) setQuota(c *fasthttp.RequestCtx) error {
	var limits map[team.Resource]*int
	if err := decode(c, &limits); err != nil {
		return err
	}
	for resource, limit := range limits {
		if !slices.Contains(team.Resources, resource) {
			return invalid("a quota limits %v, not %.40q", team.Resources, resource)
		}
		if most := or(limit, 0); most < 0 || most > math.MaxInt32 {
			return invalid("%s must be from 0 to %d, or null for no limit, not %d", resource, math.MaxInt32, most)
		}
	}
	name := pathValue(c, "team")
	if err := n.Teams.SetQuota(n.stopping, name, limits); err != nil {
		return err
	}
	slog.Info("quota set", "team", name, "limits", n.Teams.Quota(name))
	return n.serverOf(name).ownQuota(c)
}
