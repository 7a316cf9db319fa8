package member

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"

	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/cluster/link"
	"agentenv/cluster/placer"
	"agentenv/httpapi"
	"agentenv/sandbox"
	"agentenv/sandbox/admission"
	"agentenv/vmm"
)

// roomEnough is more than any request starts.
const roomEnough = 1000

// Room implements sandbox.Cluster. A node that is draining has none.
func (m *Member) Room(shape vmm.Shape) int { return m.roomFor(shape, roomEnough) }

func (m *Member) roomFor(shape vmm.Shape, count int) int {
	if m.draining() {
		return 0
	}
	each := admission.Allowance(shape)
	return int(min(m.Admission.Free(int64(count)*each)/each, math.MaxInt32))
}

// hatched is a node's answer for a brood. It has tried only as many as it had room for.
type hatched struct {
	Children []sandbox.Record `json:"children"`
	Failures []string         `json:"failures"`
}

// Spread implements sandbox.Cluster.
func (m *Member) Spread(ctx context.Context, brood sandbox.Brood, ready func() error) (children []sandbox.Started) {
	asked := []string{m.id}
	ready = sync.OnceValue(ready)
	for range placer.MaxTries {
		left := brood.Count - len(children)
		if left == 0 {
			break
		}
		shares, err := m.placer.Place(ctx, cluster.PlaceRequest{Source: cluster.SourceOf("", brood.Snapshot), Needs: brood.Needs, Count: left, Not: asked})
		if err != nil || ready() != nil {
			break
		}
		var mu sync.Mutex
		var asking sync.WaitGroup
		for _, share := range shares {
			part := brood
			part.Count = min(share.Count, left)
			if asked, left = append(asked, share.ID), left-part.Count; part.Count == 0 {
				break
			}
			asking.Go(func() {
				started := m.hatchOn(ctx, share.Peer, part)
				mu.Lock()
				defer mu.Unlock()
				children = append(children, started...)
			})
		}
		asking.Wait()
	}
	return children
}

// hatchOn leaves out the children that may be started elsewhere instead.
func (m *Member) hatchOn(ctx context.Context, node link.Peer, brood sandbox.Brood) (children []sandbox.Started) {
	var reply hatched
	err := m.links.To(node).Call(ctx, cluster.RouteForks, brood, &reply)
	if errors.Is(err, link.ErrNoReply) {
		for range brood.Count {
			children = append(children, sandbox.Started{Err: fmt.Errorf("the child may have started, and would then be listed: %w", err)})
		}
		return children
	}
	if err != nil {
		slog.Warn("a node refused part of a fork", "node", node.ID, "error", err)
	}
	for _, record := range reply.Children {
		children = append(children, sandbox.Started{Info: sandbox.Info{Record: record, Durable: true}, Node: node.ID})
	}
	for _, failure := range reply.Failures {
		slog.Warn("a fork's child failed on another node", "node", node.ID, "error", failure)
	}
	return children
}

func (m *Member) hatch(c *fasthttp.RequestCtx, brood sandbox.Brood) (reply hatched, err error) {
	defer m.mayAdd()()
	ctx, stop := httpapi.WhileWanted(m.life, c)
	defer stop()
	children, err := m.Sandboxes.Hatch(ctx, brood)
	for _, child := range children {
		if child.Err != nil {
			reply.Failures = append(reply.Failures, child.Err.Error())
		} else {
			reply.Children = append(reply.Children, child.Record)
		}
	}
	return reply, err
}
