package scheduler

import (
	"context"
	"errors"
	"log/slog"
	"net/url"
	"strings"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/link"
)

// A node's statuses.
const (
	ready       = "ready"
	draining    = "draining"
	unreachable = "unreachable"
	dead        = "dead"
)

// echoTimeout is how long a change may take to come back in the directory's view.
const echoTimeout = 2 * time.Second

func (n *node) status() string {
	switch {
	case n.Dead:
		return dead
	case !n.answering:
		return unreachable
	case n.Draining:
		return draining
	}
	return ready
}

// describe needs s.mu.
func (s *Scheduler) describe(n *node) cluster.NodeView {
	r := &n.report
	view := cluster.NodeView{
		ID: n.ID, Host: n.Host, Address: n.Address, Status: n.status(), ReportedAt: s.members[n.ID].reportedAt.UTC(),
		MemoryBytes: r.MemoryBytes, FreeBytes: r.FreeBytes, CPUs: r.CPUs, IdleCPUs: r.IdleCPUs,
		Running: r.Running, Paused: r.Paused, Lost: r.Lost, Stuck: r.Stuck,
	}
	view.Drained = view.Status == draining && r.Draining && r.Running+r.Paused == 0
	if n.class != nil {
		view.VMMs = n.class.abilities.Releases
	}
	return view
}

func (s *Scheduler) listNodes(c *fasthttp.RequestCtx) error {
	s.catchUp()
	nodes := s.cfg.Directory.View().Nodes
	views := make([]cluster.NodeView, 0, len(nodes))
	s.mu.Lock()
	for _, listed := range nodes {
		if n := s.fleet.nodes[listed.ID]; n != nil {
			views = append(views, s.describe(n))
		}
	}
	s.mu.Unlock()
	link.Reply(c, fasthttp.StatusOK, views)
	return nil
}

// find takes a node's host name, or its id. That may be cut as short as its tag, but no more, or a mistyped name could match one.
func find(view *directory.View, name string) (directory.Node, error) {
	if n, ok := view.Node(name); ok {
		return n, nil
	}
	var found []directory.Node
	for _, n := range view.Nodes {
		if strings.EqualFold(n.Host, name) {
			found = append(found, n)
		}
	}
	switch {
	case len(found) == 0 || name == "":
		return directory.Node{}, failure(fasthttp.StatusNotFound, "the cluster has no node %.80q; `aenv node ls` lists them", name)
	case len(found) > 1:
		return directory.Node{}, failure(fasthttp.StatusBadRequest, "%.80q could be %d nodes, such as %s and %s; give one's id", name, len(found), found[0].ID, found[1].ID)
	}
	return found[0], nil
}

// onNode makes a handler of a route that names a node.
func (s *Scheduler) onNode(handle func(c *fasthttp.RequestCtx, id string) error) handler {
	return func(c *fasthttp.RequestCtx) error {
		name, _ := c.UserValue("id").(string)
		if decoded, err := url.PathUnescape(name); err == nil {
			name = decoded
		}
		node, err := find(s.cfg.Directory.View(), name)
		if err != nil {
			return err
		}
		switch err := handle(c, node.ID); {
		case errors.Is(err, directory.ErrNoNode):
			return failure(fasthttp.StatusNotFound, "%v", err)
		case errors.Is(err, directory.ErrInUse):
			return failure(fasthttp.StatusConflict, "%v", err)
		case errors.Is(err, directory.ErrOffline):
			return failure(fasthttp.StatusServiceUnavailable, "%v", err)
		default:
			return err
		}
	}
}

// showNode asks the node first, so that what it says is from after the request.
func (s *Scheduler) showNode(c *fasthttp.RequestCtx, id string) error {
	s.catchUp()
	s.mu.Lock()
	m := s.members[id]
	s.mu.Unlock()
	if m != nil {
		s.poll(m)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.fleet.nodes[id]
	if n == nil {
		return directory.ErrNoNode
	}
	link.Reply(c, fasthttp.StatusOK, s.describe(n))
	return nil
}

func (s *Scheduler) setDraining(on bool) func(*fasthttp.RequestCtx, string) error {
	return func(c *fasthttp.RequestCtx, id string) error {
		if err := s.cfg.Directory.SetDraining(s.life, id, on); err != nil {
			return err
		}
		slog.Info("a node's drain is set", "node", id, "draining", on)
		s.awaitEcho(id, func(n directory.Node) bool { return n.Draining == on })
		return s.showNode(c, id)
	}
}

func (s *Scheduler) declareDead(c *fasthttp.RequestCtx, id string) error {
	if err := s.cfg.Directory.DeclareDead(s.life, id); err != nil {
		return err
	}
	slog.Warn("a node is declared dead", "node", id)
	s.awaitEcho(id, func(n directory.Node) bool { return n.Dead })
	return s.showNode(c, id)
}

func (s *Scheduler) removeNode(c *fasthttp.RequestCtx, id string) error {
	if err := s.cfg.Directory.Remove(s.life, id); err != nil {
		return err
	}
	slog.Info("a node is removed", "node", id)
	s.awaitEcho(id, func(n directory.Node) bool { return n.ID == "" })
	c.SetStatusCode(fasthttp.StatusNoContent)
	return nil
}

// awaitEcho gives up in silence: the change has been made, and another may have undone it.
func (s *Scheduler) awaitEcho(id string, shows func(directory.Node) bool) {
	ctx, cancel := context.WithTimeout(s.life, echoTimeout)
	defer cancel()
	for ctx.Err() == nil {
		view := s.cfg.Directory.View()
		if n, _ := view.Node(id); shows(n) {
			return
		}
		select {
		case <-view.Superseded():
		case <-ctx.Done():
		}
	}
}
