package gateway

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/placer"
	"agentenv/httpapi"
	"agentenv/sandbox"
)

// newSandbox is as much of a create as says what it starts from.
type newSandbox struct {
	TemplateID string `json:"templateID"`
	Image      string `json:"image"`
	Metadata   struct {
		Image string `json:"aenv.image"`
	} `json:"metadata"`
}

// skim reads what it can of a body. The node says what is wrong with it.
func (c *call) skim(into any) {
	_ = json.Unmarshal(bytes.TrimPrefix(c.PostBody(), []byte("\ufeff")), into)
}

func (g *Gateway) create(c *call) error {
	team, err := g.teamOf(c)
	if err != nil {
		return err
	}
	var r newSandbox
	c.skim(&r)
	image := cmp.Or(r.Metadata.Image, r.Image)
	source := cluster.SourceOf(team, cmp.Or(image, r.TemplateID))
	c.out.Header.Set(cluster.HeaderSource, strconv.FormatUint(uint64(source), 16))
	if err := g.place(c, source); err != nil || c.status() == fasthttp.StatusCreated {
		return err
	}
	// That changed nothing. What it starts from may be known to one other node alone.
	var holder *directory.Node
	if image != "" {
		holder = g.converterOf(c, team, image)
	} else if holder, err = g.holderOf(c, team, r.TemplateID); err != nil {
		return err
	}
	if holder == nil {
		return nil
	}
	// The first node keeps its reply under the client's key. A retry gets that again, and so comes this way again.
	if key := c.out.Header.Peek(headerOnce); len(key) > 0 && !httpapi.MayBeRetried(c.status()) {
		c.out.Header.Set(headerOnce, fmt.Sprintf("elsewhere-%x", sha256.Sum256(key)))
	}
	c.out.Header.Del(cluster.HeaderMayRefuse)
	_, err = g.send(c, holder.Peer)
	return err
}

// place puts a create to nodes until one does not refuse it.
func (g *Gateway) place(c *call, source cluster.Source) error {
	p := placing{Gateway: g, request: cluster.PlaceRequest{Source: source}}
	last := "; `aenv node ls` shows the nodes"
	for try := 1; try <= placer.MaxTries; try++ {
		node, err := p.next(c, try)
		if errors.Is(err, placer.ErrNowhere) {
			break
		} else if err != nil {
			return errGivenUp
		}
		if p.waiting {
			c.out.Header.Del(cluster.HeaderMayRefuse)
		} else {
			c.out.Header.Set(cluster.HeaderMayRefuse, "1")
		}
		switch again, err := g.send(c, node.Peer); {
		case again:
			g.metrics.unreached.Inc()
			p.request.Not, last = append(p.request.Not, node.ID), "; "+err.Error()
		case err != nil:
			return err
		case c.refused():
			g.metrics.refused.Inc()
			p.learn(c, node.ID)
			last = "; the last to be asked, " + node.ID + ", said: " + failureIn(&c.Response).Message
		default:
			g.metrics.accepted.Inc()
			return nil
		}
	}
	return unavailable("%v%s", placer.ErrNowhere, last)
}

// refused reports whether a node has said that another may do better.
func (c *call) refused() bool {
	return c.status() == fasthttp.StatusServiceUnavailable && (len(c.Response.Header.Peek(cluster.HeaderRefused)) > 0 || c.says(sandbox.ErrClosed))
}

// says reports whether a node's reply has an error's words.
func (c *call) says(err error) bool { return bytes.Contains(c.Response.Body(), []byte(err.Error())) }

// placing is what one create has learnt of the nodes.
type placing struct {
	*Gateway
	request cluster.PlaceRequest
	short   []string // those in request.Not that might take it after a wait
	waiting bool     // it is the last try, so the node is to wait for memory
}

func (p *placing) next(c *call, try int) (directory.Node, error) {
	if id, ok := p.holders.get(p.request.Source); ok && try == 1 {
		if node, ok := p.livingNode(id); ok && node.Accepts() {
			return node, nil
		}
	}
	if try == placer.MaxTries {
		p.wait()
	}
	shares, err := p.placer.Place(c.ctx, p.request)
	if errors.Is(err, placer.ErrNowhere) && len(p.short) > 0 {
		p.wait()
		shares, err = p.placer.Place(c.ctx, p.request)
	}
	if err != nil {
		return directory.Node{}, err
	}
	return shares[0].Node, nil
}

// wait lets the nodes that were only short of memory be chosen again.
func (p *placing) wait() {
	p.request.Not = slices.DeleteFunc(p.request.Not, func(id string) bool { return slices.Contains(p.short, id) })
	p.short, p.waiting = nil, true
}

// learn takes a node's refusal.
func (p *placing) learn(c *call, node string) {
	p.request.Not = append(p.request.Not, node)
	if needs := c.Response.Header.Peek(cluster.HeaderNeeds); len(needs) > 0 {
		_ = json.Unmarshal(needs, &p.request.Needs) // or else the next node says so too
	} else if !p.waiting {
		p.short = append(p.short, node)
	}
}
