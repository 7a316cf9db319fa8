// Package relay lets the proxy reach other nodes over the cluster's links.
package relay

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"

	"agentenv/cluster/link"
	"agentenv/proxy"
	"agentenv/sandbox"
)

// Nodes is a proxy.Nodes that goes where Find says.
type Nodes struct {
	Links *link.Links
	// Find gives the node that has a sandbox, if another has.
	Find func(sandboxID string) (link.Peer, bool)
}

// Dial is part of proxy.Nodes.
func (n Nodes) Dial(ctx context.Context, sandboxID string) (proxy.NodeConn, error) {
	peer, ok := n.Find(sandboxID)
	if !ok {
		return nil, sandbox.ErrNotFound
	}
	return Dial(ctx, n.Links, peer)
}

// Dial connects to a node. Its error is link.ErrNotSent, and leaves out the node's address.
func Dial(ctx context.Context, links *link.Links, peer link.Peer) (proxy.NodeConn, error) {
	l := links.To(peer)
	c, err := l.Get(ctx)
	if err != nil {
		slog.Debug("a request for a guest cannot be relayed", "error", err)
		return nil, fmt.Errorf("node %s: %w", peer.ID, link.ErrNotSent)
	}
	return conn{c, l}, nil
}

type conn struct {
	*link.Conn
	link *link.Link
}

func (c conn) Sockets() (*tls.Conn, *net.TCPConn)     { return c.Conn.Conn, c.TCP }
func (c conn) Watch(giveUp func(error)) (stop func()) { return c.link.Watch(giveUp) }
