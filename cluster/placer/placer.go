// Package placer asks the schedulers where sandboxes are to go, and has nodes take those on offer.
//
// With no scheduler to ask it chooses at random, and leaves it to the nodes to refuse.
package placer

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/link"
)

// MaxTries bounds the nodes that one sandbox is put to.
const MaxTries = 8

// ErrNowhere means that no node is left to try.
var ErrNowhere = errors.New("no node can take the sandbox")

// Placer is safe for concurrent use.
type Placer struct {
	Directory *directory.Directory
	Links     *link.Links

	batches batches
}

// Share is one node's part of a placement.
type Share struct {
	directory.Node
	Count int
}

// Place gives at least one share, or an error.
func (p *Placer) Place(ctx context.Context, request cluster.PlaceRequest) (shares []Share, err error) {
	placement, ok := p.ask(ctx, request)
	view := p.Directory.View()
	for _, share := range placement.Shares {
		if node, known := view.Node(share.Node); known {
			shares = append(shares, Share{node, share.Count})
		}
	}
	if !ok || len(shares) < len(placement.Shares) {
		shares = p.atRandom(view, request)
	}
	if len(shares) == 0 {
		return nil, ErrNowhere
	}
	return shares, context.Cause(ctx)
}

// ask sends all of one source to the same scheduler, which then knows where it has just gone.
func (p *Placer) ask(ctx context.Context, request cluster.PlaceRequest) (cluster.Placement, bool) {
	schedulers := p.Directory.View().Schedulers
	first := int(request.Source >> 33)
	if request.Source == 0 {
		first = int(rand.Int32())
	}
	for i := range schedulers {
		if placement, ok := p.batches.ask(ctx, p.Links, schedulers[(first+i)%len(schedulers)], request); ok && !placement.Unsure {
			return placement, true
		}
	}
	return cluster.Placement{}, false
}

func (p *Placer) atRandom(view *directory.View, request cluster.PlaceRequest) (shares []Share) {
	count := max(request.Count, 1)
	for _, i := range rand.Perm(len(view.Nodes)) {
		if node := view.Nodes[i]; node.Accepts() && !slices.Contains(request.Not, node.ID) && !p.Links.To(node.Peer).Silent() {
			if shares = append(shares, Share{Node: node}); len(shares) == count {
				break
			}
		}
	}
	for i := 0; i < count && len(shares) > 0; i++ {
		shares[i%len(shares)].Count++
	}
	return shares
}

// Rehome has another node take what a node has on offer, and returns whichever then has it. It returns
// that node itself, with no error, if the sandbox is not on offer: it is running there, or there is none.
func (p *Placer) Rehome(ctx context.Context, from, sandbox string) (owner string, err error) {
	not, refusal := []string{from}, error(nil)
	for {
		where, err := p.Directory.Locate(ctx, from, sandbox)
		switch {
		case err != nil || where.TakenBy != "":
			return where.TakenBy, err
		case where.Offer == nil:
			return from, nil
		}
		shares, err := p.Place(ctx, cluster.PlaceRequest{Needs: where.Offer.Needs, Not: not})
		if err == nil && len(not) > MaxTries {
			err = ErrNowhere
		}
		if err != nil && refusal != nil {
			return "", fmt.Errorf("%w; the last to be asked, %s, said: %v", err, not[len(not)-1], refusal) //nolint:errorlint // its status is not this one's
		} else if err != nil {
			return "", err
		}
		to := shares[0].Node
		if refusal = p.Links.To(to.Peer).Call(ctx, cluster.RouteTake, cluster.TakeRequest{Sandbox: sandbox, From: from}, nil); refusal == nil {
			return to.ID, nil
		}
		not = append(not, to.ID)
	}
}
