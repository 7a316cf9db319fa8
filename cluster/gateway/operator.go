package gateway

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/cluster/directory"
	"agentenv/sandbox/admission"
)

// paramNode is the parameter that names the node which is to answer.
const paramNode = "node"

// unlessNamed serves an operator's route to which each node has its own answer. h is for a request that names none.
func (g *Gateway) unlessNamed(h handler) handler {
	named := g.onceReady(func(c *call) error {
		name := c.query(paramNode)
		nodes := slices.DeleteFunc(g.living(), func(n directory.Node) bool {
			return name == "" || !strings.HasPrefix(n.ID, name) && !strings.EqualFold(n.Host, name)
		})
		switch {
		case len(nodes) == 0:
			return fail(fasthttp.StatusNotFound, "the cluster has no living node %.80q; `aenv node ls` lists them", name)
		case len(nodes) > 1:
			return fail(fasthttp.StatusBadRequest, "%.80q could be %d nodes, such as %s and %s; give one's id", name, len(nodes), nodes[0].ID, nodes[1].ID)
		}
		_, err := g.send(c, nodes[0].Peer)
		return err
	})
	return func(c *call) error {
		if err := g.checkOperator(c); err != nil {
			return err
		}
		if c.QueryArgs().Has(paramNode) {
			return named(c)
		}
		return h(c)
	}
}

type usageView struct {
	Time   time.Time `json:"time"`
	Memory struct {
		Total      int64   `json:"totalBytes"`
		Used       int64   `json:"usedBytes"`
		Available  int64   `json:"availableBytes"`
		Reserve    int64   `json:"reserveBytes"`
		Guests     int64   `json:"guestBytes"`
		Overcommit float64 `json:"overcommit"`
		Pressure   string  `json:"pressure"`
		Queued     int     `json:"queued"`
	} `json:"memory"`
	Sandboxes []whole[footprintView] `json:"sandboxes"`
}

type footprintView struct {
	ID      string `json:"sandboxID"`
	Private int64  `json:"privateBytes"`
}

// sumUsage shows the cluster as one node, under the pressure of its worst.
func (g *Gateway) sumUsage(c *call) error {
	if err := g.wholeLists.take(c.ctx); err != nil {
		return err
	}
	defer g.wholeLists.give()
	usages, err := gather[usageView](g, c, g.living(), "")
	if err != nil {
		return err
	}
	if len(usages) == 0 { // one of them will say why
		return g.toAny(c)
	}
	all := usageView{Time: time.Now().UTC(), Sandboxes: []whole[footprintView]{}}
	sum, pressures := &all.Memory, map[string]bool{}
	for _, u := range usages {
		m := u.Memory
		sum.Total, sum.Used, sum.Available, sum.Reserve = sum.Total+m.Total, sum.Used+m.Used, sum.Available+m.Available, sum.Reserve+m.Reserve
		sum.Guests, sum.Queued, pressures[m.Pressure] = sum.Guests+m.Guests, sum.Queued+m.Queued, true
		all.Sandboxes = append(all.Sandboxes, u.Sandboxes...)
	}
	for level := range admission.Critical + 1 {
		if pressures[level.String()] {
			sum.Pressure = level.String()
		}
	}
	sum.Overcommit = float64(sum.Guests) / float64(max(sum.Used, 1))
	slices.SortFunc(all.Sandboxes, func(a, b whole[footprintView]) int {
		return cmp.Or(cmp.Compare(b.fields.Private, a.fields.Private), cmp.Compare(a.fields.ID, b.fields.ID))
	})
	return c.reply(all)
}

// verify goes to the node of the first sandbox that it names, since no other knows which pause is that sandbox's.
func (g *Gateway) verify(c *call) error {
	var r struct {
		Names []string `json:"names"`
	}
	c.skim(&r)
	for _, name := range r.Names {
		if node, ok := g.owners.Of(name); ok && !node.Dead {
			_, err := g.send(c, node.Peer)
			return err
		}
	}
	return g.toWorkshop(c)
}

// toScheduler checks the key, since a scheduler takes a member's word. Each of its routes can be repeated on another.
func (g *Gateway) toScheduler(c *call) error {
	if err := g.checkOperator(c); err != nil {
		return err
	}
	schedulers, from := g.cfg.Directory.View().Schedulers, int(rand.Int32())
	answered := false
	for i := range schedulers {
		answered = g.exchange(c.ctx, schedulers[(from+i)%len(schedulers)], c.out, &c.Response) == nil
		if answered && c.status() != fasthttp.StatusServiceUnavailable {
			break
		}
	}
	if !answered {
		return unavailable("this needs a scheduler, and none answers; `aenv scheduler` runs one")
	}
	return nil
}
