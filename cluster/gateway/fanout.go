package gateway

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/valyala/fasthttp"
	"golang.org/x/time/rate"

	"agentenv/cluster/directory"
	"agentenv/internal/e2b"
)

const (
	// width is how many nodes one request asks at once.
	width = 64
	// maxNamed bounds the nodes in a header, which some clients limit to 16 KiB with all the others.
	maxNamed, namedInMessages = 100, 5
	// maxSweeps bounds the requests that are asking every node, and maxWholeLists those of them that have no pages.
	maxSweeps, maxWholeLists = 32, 4
	// searchUnit is how many nodes a search may ask, and count as one.
	searchUnit = 50
)

// askTimeout bounds the wait for a node that is one of many. It is a variable so that tests need not wait.
var askTimeout = 15 * time.Second

var (
	// errMissed says that a node gave no answer that can be used.
	errMissed = errors.New("the node gave no answer")
	// errFound ends a search.
	errFound = errors.New("found")
)

// each calls ask for some nodes, a few at a time, and returns those for which it gave errMissed. Any other error ends it.
func (g *Gateway) each(ctx context.Context, nodes []directory.Node, ask func(context.Context, directory.Node) error) (missed []string, err error) {
	all, stop := context.WithCancel(ctx)
	defer stop()
	var (
		askers sync.WaitGroup
		next   atomic.Int64
		mu     sync.Mutex
	)
	for range min(width, len(nodes)) {
		askers.Go(func() {
			for i := int(next.Add(1)); i <= len(nodes) && all.Err() == nil; i = int(next.Add(1)) {
				one, cancel := context.WithTimeout(all, askTimeout)
				outcome := ask(one, nodes[i-1])
				cancel()
				mu.Lock()
				if errors.Is(outcome, errMissed) {
					missed = append(missed, nodes[i-1].ID)
				} else if outcome != nil && err == nil {
					err = outcome
					stop()
				}
				mu.Unlock()
			}
		})
	}
	askers.Wait()
	if err == nil && ctx.Err() != nil {
		err = unavailable("the request was given up before every node had answered")
	}
	return missed, err
}

// ask sends a copy of req, with another URI if one is given, and has read look at a success. A node's
// refusal of the request is a failure, and whatever else goes wrong is errMissed.
func (g *Gateway) ask(ctx context.Context, node directory.Node, req *fasthttp.Request, uri string, read func(*fasthttp.Response) error) error {
	own, resp := fasthttp.AcquireRequest(), fasthttp.AcquireResponse()
	defer fasthttp.ReleaseRequest(own)
	defer fasthttp.ReleaseResponse(resp)
	if req.Header.CopyTo(&own.Header); uri != "" {
		own.Header.SetRequestURI(uri)
	}
	if g.exchange(ctx, node.Peer, own, resp) != nil {
		return errMissed
	}
	var err error
	switch status := resp.StatusCode(); {
	case status < fasthttp.StatusMultipleChoices:
		err = read(resp)
	case status < fasthttp.StatusInternalServerError:
		return failureIn(resp)
	default:
		err = failureIn(resp)
	}
	if err != nil {
		slog.Warn("a node's answer is left out", "node", node.ID, "error", err)
		return errMissed
	}
	return nil
}

func failureIn(resp *fasthttp.Response) *failure {
	f := fail(resp.StatusCode(), "a node answered with %d", resp.StatusCode())
	_ = json.Unmarshal(resp.Body(), f) // the message above stands in
	f.Code = resp.StatusCode()
	return f
}

func hasStatus(err error, status int) bool {
	f, ok := errors.AsType[*failure](err)
	return ok && f.Code == status
}

// gather has some nodes answer the client's request, or another URI, and returns their answers in the nodes' order.
func gather[T any](g *Gateway, c *call, nodes []directory.Node, uri string) (answers []T, err error) {
	var byNode sync.Map
	missed, err := g.each(c.ctx, nodes, func(ctx context.Context, node directory.Node) error {
		return g.ask(ctx, node, c.out, uri, func(resp *fasthttp.Response) (err error) {
			var answer T
			if err = json.Unmarshal(resp.Body(), &answer); err == nil {
				byNode.Store(node.ID, answer)
			}
			return err
		})
	})
	for _, node := range nodes {
		if answer, ok := byNode.Load(node.ID); ok {
			answers = append(answers, answer.(T))
		}
	}
	c.nameUnreachable(missed)
	return answers, err
}

// nameUnreachable says which nodes a reply lacks.
func (c *call) nameUnreachable(nodes []string) {
	if len(nodes) > 0 {
		c.Response.Header.Set(e2b.HeaderUnreachable, nameSome(nodes, maxNamed))
	}
}

func nameSome(nodes []string, most int) string {
	nodes = slices.Compact(slices.Sorted(slices.Values(nodes)))
	if len(nodes) > most {
		return fmt.Sprintf("%s,+%d", strings.Join(nodes[:most], ","), len(nodes)-most)
	}
	return strings.Join(nodes, ",")
}

// slots bounds how many do something at once.
type slots chan struct{}

func (s slots) take(ctx context.Context) error {
	select {
	case s <- struct{}{}:
		return nil
	case <-ctx.Done():
		return errGivenUp
	}
}

func (s slots) give() { <-s }

// allowance bounds the work that one kind of client can cause by what does not lead straight to a node.
type allowance struct {
	sweeps, rehomings slots
	misses            *rate.Limiter // of searches
}

func newAllowance() *allowance {
	return &allowance{make(slots, maxSweeps), make(slots, maxSweeps), rate.NewLimiter(20, 100)}
}

var errTooManySearches = fail(fasthttp.StatusTooManyRequests, "too many requests for things that no node has; try again in a second")

// search asks the nodes until one has something. If none has, it gives no node, and those that did not say.
func (g *Gateway) search(ctx context.Context, a *allowance, has func(context.Context, directory.Node) (bool, error)) (_ *directory.Node, missed []string, err error) {
	if err := a.sweeps.take(ctx); err != nil {
		return nil, nil, err
	}
	defer a.sweeps.give()
	if a.misses.Tokens() < 1 {
		return nil, nil, errTooManySearches
	}
	var found atomic.Pointer[directory.Node]
	nodes := g.living()
	missed, err = g.each(ctx, nodes, func(ctx context.Context, node directory.Node) error {
		yes, err := has(ctx, node)
		if yes && found.CompareAndSwap(nil, &node) {
			return errFound
		}
		return err
	})
	if node := found.Load(); node != nil {
		return node, nil, nil
	}
	a.misses.ReserveN(time.Now(), min(1+len(nodes)/searchUnit, a.misses.Burst()))
	return nil, missed, err
}

// searchFor finds a node that has what a URI of the API names.
func (g *Gateway) searchFor(c *call, uri string) (_ *directory.Node, missed []string, err error) {
	question := c.question(uri)
	return g.search(c.ctx, g.keyed, func(ctx context.Context, node directory.Node) (bool, error) {
		err := g.ask(ctx, node, question, "", func(*fasthttp.Response) error { return nil })
		if hasStatus(err, fasthttp.StatusNotFound) {
			return false, nil
		}
		return err == nil, err
	})
}
