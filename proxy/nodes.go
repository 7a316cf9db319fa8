package proxy

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strconv"

	"github.com/valyala/fasthttp"

	"agentenv/sandbox"
)

const (
	// clusterPrefix begins the headers that only a cluster's own processes may send a node.
	clusterPrefix = "Aenv-"
	// headerHops counts the relays that a request has been through, so that two nodes cannot pass it to and fro for ever.
	headerHops = clusterPrefix + "Hops"
	maxHops    = 8

	// CodeUnreachable is the error_code of a reply for a sandbox whose node does not answer.
	CodeUnreachable = "sandbox_unreachable"
)

// Nodes reaches the sandboxes that are elsewhere in a cluster.
type Nodes interface {
	// Dial connects to a sandbox's node. An error is sandbox.ErrNotFound, or
	// sandbox.ErrLost, or else says why it is unreachable, in words that anyone may read.
	Dial(ctx context.Context, sandboxID string) (NodeConn, error)
}

// NodeConn is a connection on which a node takes requests. It is recycled, or its TCP is closed.
type NodeConn interface {
	Sockets() (*tls.Conn, *net.TCPConn)
	// Watch calls giveUp if the node falls silent before stop is called.
	Watch(giveUp func(error)) (stop func())
	Recycle()
}

// toNode half-closes with no alert, for which crypto/tls would wait only five
// seconds. A node does not miss it, since whatever is cut short ends in a reset.
type toNode struct{ secured }

func (n toNode) CloseWrite() error { return n.socket.CloseWrite() }

// lookElsewhere dials as g the node of a sandbox that is not here. That node checks the request's right to it.
func (s *Server) lookElsewhere(g *guest, h *fasthttp.RequestHeader, to destination, here error) *refusal {
	if s.nodes == nil || !errors.Is(here, sandbox.ErrNotFound) {
		return to.absent(here)
	}
	if hops(h) >= maxHops {
		return to.unreachable(errors.New("the nodes disagree on which of them has it"))
	}
	node, err := s.nodes.Dial(s.life, to.sandboxID)
	switch {
	case errors.Is(err, sandbox.ErrNotFound):
		return to.absent(err)
	case errors.Is(err, sandbox.ErrLost):
		return to.refuse(fasthttp.StatusBadGateway, notFound+": it was lost, since its node was declared dead")
	case err != nil:
		return to.unreachable(err)
	}
	over, tcp := node.Sockets()
	*g = guest{socket: toNode{secured{tcp, over}}, node: node}
	return nil
}

// unreachable has neither the status nor the words by which the SDKs know a sandbox that is gone.
func (to destination) unreachable(why error) *refusal {
	r := to.refuse(fasthttp.StatusServiceUnavailable, "The sandbox is unreachable, and may still be running: "+why.Error())
	r.ErrorCode = CodeUnreachable
	return r
}

func hops(h *fasthttp.RequestHeader) uint64 {
	n, _ := strconv.ParseUint(string(h.Peek(headerHops)), 10, 8) // none, if it is no number
	return n
}

// IsClusterHeader reports whether a header is one that no client may send a node.
func IsClusterHeader(name []byte) bool {
	return isHeader(name[:min(len(name), len(clusterPrefix))], clusterPrefix)
}

// nodeHead appends a request's head as another node is to have it.
func nodeHead(head []byte, h *fasthttp.RequestHeader) []byte {
	h.SetNoDefaultContentType(true)
	requestLine, headers, _ := bytes.Cut(h.Header(), []byte("\r\n"))
	head = fmt.Appendf(head, "%s\r\n%s: %d\r\n", requestLine, headerHops, hops(h)+1)
	for line := range bytes.Lines(headers) {
		if !IsClusterHeader(line) {
			head = append(head, line...)
		}
	}
	return head
}

// watchNode closes the connection to a node that falls silent before stop is called, which may be called again.
func (g *guest) watchNode() (stop func()) {
	if g.node == nil {
		return func() {}
	}
	_, tcp := g.node.Sockets()
	return g.node.Watch(func(error) { tcp.Close() })
}

// abandon closes the connection of a client that has left. A node would take an orderly close for a half-close.
func (g *guest) abandon() {
	if g.node != nil {
		_ = g.SetLinger(0) // it fails only if it is closed already
	}
	g.Close()
}

// tcp is what the connection runs over.
func (g *guest) tcp() *net.TCPConn {
	if g.node == nil {
		return g.conn.TCPConn
	}
	_, tcp := g.node.Sockets()
	return tcp
}
