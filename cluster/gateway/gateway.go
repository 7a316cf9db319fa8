// Package gateway is a cluster's front door: one node's API and proxy, over all of the nodes.
//
// Nodes check every request, so a gateway reads only as much of one as it takes to choose
// the node. routes.go says how each route is served.
//
// Invariants:
//   - What it remembers is a hint or a short-lived copy, so any gateway can take a client's next request.
//   - A request about a sandbox whose node answers costs no call to etcd or a scheduler.
//   - A sandbox whose node does not answer is never said to be missing or killed.
//   - A request that may have had an effect is not sent again, and gets no status that the SDKs
//     retry, unless doing it twice is the same as doing it once.
//   - No header of the cluster's passes between a client and a node.
package gateway

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/singleflight"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/link"
	"agentenv/cluster/placer"
	"agentenv/internal/trust"
	"agentenv/proxy"
)

// Config is what a gateway works with. The directory and the links must outlive it.
type Config struct {
	Directory *directory.Directory
	Links     *link.Links
	Secret    *trust.Secret
	// Domain is what sandboxes' host names end in. It may have a port.
	Domain string
	// MaxConnections bounds the clients. Zero is no bound.
	MaxConnections int
}

// Gateway is safe for concurrent use.
type Gateway struct {
	cfg     Config
	owners  *directory.Owners
	placer  placer.Placer
	server  *proxy.Server
	metrics *metrics

	life context.Context // ends with Stop
	end  context.CancelFunc

	teams   *memo[[sha256.Size]byte, string] // by key
	holders *memo[cluster.Source, string]    // the nodes of snapshots that others cannot start yet
	builds  *memo[string, string]            // the nodes of builds that had to be searched for
	signers *memo[[sha256.Size]byte, string] // the sandboxes of signed URLs
	stayers *memo[[2]string, error]          // the nodes and sandboxes of rehomings that came to nothing

	rehomings singleflight.Group
	// Those who have no key must not use up what those who have one need.
	keyed, keyless *allowance
	wholeLists     slots
}

// New returns a gateway that follows the directory, and has yet to Serve.
func New(cfg Config) *Gateway {
	g := &Gateway{
		cfg: cfg, owners: cfg.Directory.FollowOwners(), placer: placer.Placer{Directory: cfg.Directory, Links: cfg.Links},
		teams:   newMemo[[sha256.Size]byte, string](5 * time.Second),
		holders: newMemo[cluster.Source, string](5 * time.Second),
		builds:  newMemo[string, string](time.Hour),
		signers: newMemo[[sha256.Size]byte, string](time.Hour),
		stayers: newMemo[[2]string, error](time.Second),
		keyed:   newAllowance(), keyless: newAllowance(), wholeLists: make(slots, maxWholeLists),
	}
	g.life, g.end = context.WithCancel(context.Background())
	g.metrics = newMetrics(g)
	g.server = proxy.New(proxy.Config{API: g.handler(), Nodes: guests{g}, FindSigner: g.findSigner, MaxConnections: cfg.MaxConnections})
	g.metrics.registry.MustRegister(g.server)
	return g
}

// Metrics are what GET /metrics gives.
func (g *Gateway) Metrics() prometheus.Registerer { return g.metrics.registry }

// Serve accepts connections until l is closed. They speak TLS unless config is nil.
func (g *Gateway) Serve(l *net.TCPListener, config *tls.Config) { g.server.Serve(l, config) }

// Stop gives the requests under way until ctx ends, and then ends every connection. The listener must have been closed.
func (g *Gateway) Stop(ctx context.Context) {
	g.server.Drain(ctx)
	g.end()
	g.server.Close()
}

var errNotReady = errors.New("the gateway has yet to read the cluster from etcd")

// Ready returns nil once the gateway can route. It goes on by what it last read while etcd is down.
func (g *Gateway) Ready() error {
	if _, loaded := g.owners.Len(); loaded {
		return nil
	}
	if err := g.cfg.Directory.Ready(); err != nil {
		return fmt.Errorf("%w: %w", errNotReady, err)
	}
	return errNotReady
}
