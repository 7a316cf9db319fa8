// Package simnode is a simulated node, for the scheduler's tests and the cluster's benchmark.
//
// Its port, its lease and what it writes to etcd are real. It has no guests: a sandbox is an entry in
// a table, starts at once, and takes a fixed share of a memory and of CPUs that are only numbers.
package simnode

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"sync"

	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/link"
	"agentenv/internal/ident"
	"agentenv/internal/trust"
	"agentenv/vmm"
)

const (
	// SandboxBytes is the memory that each running sandbox takes.
	SandboxBytes = 256 << 20
	// busyShare is how much of the CPUs a node with a full memory uses.
	busyShare = 0.5
	// maxReported is as many sources as a real node tells of.
	maxReported = 256
)

// Config describes a node.
type Config struct {
	Directory *directory.Directory
	Secret    *trust.Secret
	Host      string
	// Room is how many running sandboxes fill its memory.
	Room, CPUs int
	CacheBytes int64
	Abilities  vmm.Abilities
	// Amend, if it is set, sees each request for a report, and may change the report or fail it.
	Amend func(cluster.ReportRequest, *cluster.Report) error
}

// Node is safe for concurrent use, but for Join, Leave and Stop.
type Node struct {
	link.Peer
	cfg      Config
	etcd     *directory.Member
	lease    *directory.Lease
	listener net.Listener
	server   *fasthttp.Server

	mu         sync.Mutex
	byID       map[string]*Sandbox
	oldest     []*Sandbox // in the order of their starts
	running    int
	cache      *Cache
	generation uint64
}

// Start has a node serve members on loopback. It has yet to Join.
func Start(cfg Config) (*Node, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	n := &Node{
		Peer: link.Peer{ID: ident.New(), Address: l.Addr().String()}, cfg: cfg, listener: l,
		byID: map[string]*Sandbox{}, cache: NewCache(cfg.CacheBytes), generation: 1,
	}
	n.etcd = cfg.Directory.Member(directory.Node{Peer: n.Peer, Host: cfg.Host})
	n.server = &fasthttp.Server{Handler: n.handler(), NoDefaultServerHeader: true, Logger: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug)}
	go n.Serve(tls.NewListener(l, cfg.Secret.Server(n.ID)))
	return n, nil
}

// Serve answers on one more listener, until Stop.
func (n *Node) Serve(l net.Listener) {
	_ = n.server.Serve(l) // its clients see any failure
}

// Join takes a lease, which lasts until Leave or the end of ctx.
func (n *Node) Join(ctx context.Context) (err error) {
	n.lease, err = n.etcd.Join(ctx)
	return err
}

// Leave gives up the lease. The node goes on answering, as one would that is cut off from etcd.
func (n *Node) Leave() { n.lease.Revoke() }

// Stop closes its ports, and leaves its lease as it is.
func (n *Node) Stop() {
	_ = n.server.Shutdown() // it fails only to close a listener twice
	n.listener.Close()      // which the server may have yet to be given
}

// FetchedBytes is what its cache has had to fetch.
func (n *Node) FetchedBytes() int64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.cache.FetchedBytes
}

func (n *Node) draining() bool {
	self, _ := n.etcd.View().Node(n.ID)
	return self.Draining
}

func (n *Node) report(_ *fasthttp.RequestCtx, request cluster.ReportRequest) (r cluster.Report, err error) {
	n.mu.Lock()
	room, cpus := n.cfg.Room, n.cfg.CPUs
	r = cluster.Report{
		MemoryBytes: int64(room) * SandboxBytes, FreeBytes: int64(max(room-n.running, 0)) * SandboxBytes, StartBytes: SandboxBytes,
		CPUs: cpus, IdleCPUs: float64(cpus) * max(1-busyShare*float64(n.running)/float64(room), 0),
		Running: n.running, Paused: len(n.byID) - n.running, Draining: n.draining(),
	}
	if request.Known != n.generation {
		r.Holdings = &cluster.Holdings{Generation: n.generation, Abilities: n.cfg.Abilities, Cached: n.cache.latest(maxReported)}
	}
	n.mu.Unlock()
	if n.cfg.Amend != nil {
		err = n.cfg.Amend(request, &r)
	}
	return r, err
}
