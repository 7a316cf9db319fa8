package gateway

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/relay"
	"agentenv/proxy"
	"agentenv/sandbox"
)

const (
	// maxMoves bounds how many nodes that do not answer one request follows a sandbox through.
	maxMoves      = 4
	rehomeTimeout = 45 * time.Second
	// newcomerWait is how far behind etcd this gateway may be, when another already knows of a new node.
	newcomerWait = 250 * time.Millisecond
)

// errNoOwner means that no node has a sandbox, nor could have.
var errNoOwner = errors.New("no node has the sandbox")

// errLost means that a sandbox went with its node.
type errLost struct{ node string }

func (e errLost) Error() string {
	return fmt.Sprintf("%v: its node, %s, was declared dead", sandbox.ErrLost, e.node)
}
func (errLost) Unwrap() error { return sandbox.ErrLost }

// errStranded says why a sandbox cannot be reached, in words that anyone may read.
type errStranded string

func (e errStranded) Error() string { return string(e) }

func (g *Gateway) ownerOf(ctx context.Context, id string) (directory.Node, error) {
	var patience <-chan time.Time
	for {
		view := g.cfg.Directory.View()
		node, ok := g.owners.Of(id)
		switch {
		case ok:
			return node, nil
		case cluster.Home(id) == "":
			return node, errNoOwner
		case g.cfg.Directory.Ready() != nil:
			return node, errStranded("this gateway does not know its node, and cannot reach etcd")
		case patience == nil:
			patience = time.After(newcomerWait)
		}
		select {
		case <-view.Superseded():
		case <-patience:
			return node, errNoOwner
		case <-ctx.Done():
			return node, errGivenUp
		}
	}
}

// reach calls try with a sandbox's node until that says it is done, and between tries has the sandbox
// rehomed, if mayRehome agrees. Its error is theirs, or errNoOwner, an errLost or an errStranded.
func (g *Gateway) reach(ctx context.Context, id string, try func(directory.Node) (again bool, err error), mayRehome func() (*allowance, error)) error {
	node, err := g.ownerOf(ctx, id)
	for moves := 0; err == nil; moves++ {
		if !node.Dead {
			if again, err := try(node); !again {
				return err
			}
		}
		if moves == maxMoves {
			return errStranded(fmt.Sprintf("it has moved to node %s, which does not answer", node.ID))
		}
		var a *allowance
		if a, err = mayRehome(); err == nil {
			node, err = g.rehome(ctx, a, node, id)
		}
	}
	return err
}

// rehome gives the node that has a sandbox in place of one that does not answer.
func (g *Gateway) rehome(ctx context.Context, a *allowance, from directory.Node, id string) (directory.Node, error) {
	key := [2]string{from.ID, id}
	var owner string
	why, stays := g.stayers.get(key)
	if !stays {
		select {
		case done := <-g.rehomings.DoChan(from.ID+"/"+id, func() (any, error) { return g.askForRehoming(a, key) }):
			owner, why = done.Val.(string), done.Err
		case <-ctx.Done():
			return from, errGivenUp
		}
	}
	if now, ok := g.owners.Of(id); (owner == "" || owner == from.ID) && ok { // it may have moved, and left no trace there
		owner = now.ID
	}
	to, known := g.cfg.Directory.View().Node(owner)
	switch {
	case known && to.ID != from.ID:
		return to, nil
	case errors.Is(why, directory.ErrOffline):
		return from, errStranded(fmt.Sprintf("its node, %s, does not answer, and nor does etcd", from.ID))
	case why != nil:
		return from, errStranded(fmt.Sprintf("its node, %s, does not answer, and no other could take it", from.ID))
	case known && to.Dead:
		return from, errLost{from.ID}
	}
	return from, errStranded(fmt.Sprintf("its node, %s, does not answer", from.ID))
}

// askForRehoming serves all who wait for one sandbox, and so outlives any of them.
func (g *Gateway) askForRehoming(a *allowance, key [2]string) (owner string, err error) {
	from, id := key[0], key[1]
	ctx, cancel := context.WithTimeout(g.life, rehomeTimeout)
	defer cancel()
	if err := a.rehomings.take(ctx); err != nil {
		return "", err
	}
	defer a.rehomings.give()
	switch owner, err = g.placer.Rehome(ctx, from, id); {
	case err != nil:
		g.metrics.unmoved.Inc()
		if !errors.Is(err, directory.ErrOffline) { // the directory reports on etcd
			slog.Warn("no node took a paused sandbox whose own does not answer", "sandbox", id, "node", from, "error", err)
		}
	case owner == from:
		g.metrics.notOffered.Inc()
	default:
		g.metrics.moved.Inc()
		return owner, nil
	}
	g.stayers.put(key, err)
	return owner, err
}

// toOwner serves a request about one sandbox.
func (g *Gateway) toOwner(c *call) error {
	_, err := g.sendToOwner(c)
	return err
}

func (g *Gateway) sendToOwner(c *call) (owner string, err error) {
	id := c.param("id")
	err = g.reach(c.ctx, id, func(node directory.Node) (bool, error) {
		owner = node.ID
		return g.send(c, node.Peer)
	}, func() (*allowance, error) {
		_, err := g.teamOf(c)
		if hasStatus(err, fasthttp.StatusServiceUnavailable) { // so no node could take it either
			node, _ := g.owners.Of(id)
			err = errStranded(fmt.Sprintf("its node, %s, does not answer, and nor do the others", node.ID))
		}
		return g.keyed, err
	})
	if err == nil {
		return owner, nil
	}
	stranded, isStranded := errors.AsType[errStranded](err)
	switch {
	case errors.Is(err, errNoOwner): // a node checks the rest of the request, and says that there is none
		return "", g.toAny(c)
	case errors.Is(err, sandbox.ErrLost):
		return "", fail(fasthttp.StatusGone, "%v", err)
	case isStranded:
		return "", &failure{fasthttp.StatusServiceUnavailable, "the sandbox is unreachable, and may still be running: " + string(stranded), proxy.CodeUnreachable}
	}
	return "", err
}

// guests is the proxy's way to the nodes.
type guests struct{ *Gateway }

// Dial is part of proxy.Nodes.
func (g guests) Dial(ctx context.Context, id string) (conn proxy.NodeConn, err error) {
	if g.Ready() != nil {
		return nil, errNotReady
	}
	err = g.reach(ctx, id, func(node directory.Node) (again bool, err error) {
		if conn, err = relay.Dial(ctx, g.cfg.Links, node.Peer); err != nil {
			g.noteFailure(err)
		}
		return err != nil && ctx.Err() == nil, err
	}, func() (*allowance, error) { return g.keyless, nil })
	if errors.Is(err, errNoOwner) {
		return nil, sandbox.ErrNotFound
	}
	return conn, err
}

// findSigner has the nodes try their sandboxes' tokens on a signed URL, which names none.
func (g *Gateway) findSigner(method, uri string) (string, error) {
	if g.Ready() != nil {
		return "", errNotReady
	}
	key := sha256.Sum256([]byte(method + " " + uri))
	if id, ok := g.signers.get(key); ok {
		return id, nil
	}
	ctx, cancel := context.WithTimeout(g.life, 2*askTimeout)
	defer cancel()
	var signer atomic.Pointer[string]
	node, missed, err := g.search(ctx, g.keyless, func(ctx context.Context, node directory.Node) (bool, error) {
		var signed cluster.Signed
		if g.cfg.Links.To(node.Peer).Call(ctx, cluster.RouteSigner, cluster.Signed{Method: method, URL: uri}, &signed) != nil {
			return false, errMissed
		}
		return signed.Sandbox != "" && signer.CompareAndSwap(nil, &signed.Sandbox), nil
	})
	switch {
	case node != nil:
		g.signers.put(key, *signer.Load())
		return *signer.Load(), nil
	case errors.Is(err, errTooManySearches):
		return "", proxy.ErrTooManySearches
	case err != nil:
		return "", err
	case len(missed) > 0:
		return "", fmt.Errorf("no node that answers has the sandbox that signed the URL, and these do not answer: %s", nameSome(missed, namedInMessages))
	}
	return "", sandbox.ErrNotFound
}
