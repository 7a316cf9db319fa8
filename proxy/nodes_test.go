package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"agentenv/internal/trust"
	"agentenv/sandbox"
)

// oneNode is a Nodes for which every sandbox is on the same node.
type oneNode struct {
	address string
	config  *tls.Config
	idle    chan *nodeConn
	dials   atomic.Int32
	watches chan func(error) // of the latest requests
}

type nodeConn struct {
	node *oneNode
	tls  *tls.Conn
	tcp  *net.TCPConn
}

// clusterPort has s serve a port as a node serves its cluster.
func clusterPort(t *testing.T, s *Server) *oneNode {
	secret, err := trust.New(strings.Repeat("s", trust.MinLength))
	must(t, err)
	l, err := Listen("127.0.0.1:0")
	must(t, err)
	closeLater(t, l)
	go s.Serve(l, secret.Server("node"))
	return &oneNode{address: l.Addr().String(), config: secret.Client("node"), idle: make(chan *nodeConn, 64), watches: make(chan func(error), 1)}
}

func (n *oneNode) Dial(ctx context.Context, _ string) (NodeConn, error) {
	select {
	case c := <-n.idle:
		return c, nil
	default:
	}
	n.dials.Add(1)
	tcp, err := net.Dial("tcp", n.address)
	if err != nil {
		return nil, err
	}
	c := &nodeConn{n, tls.Client(tcp, n.config), tcp.(*net.TCPConn)}
	return c, c.tls.HandshakeContext(ctx)
}

func (c *nodeConn) Sockets() (*tls.Conn, *net.TCPConn) { return c.tls, c.tcp }
func (c *nodeConn) Recycle()                           { c.node.idle <- c }

func (c *nodeConn) Watch(giveUp func(error)) func() {
	select {
	case c.node.watches <- giveUp:
	default:
	}
	return func() {}
}

func TestNodeChecksARelayedRequest(t *testing.T) {
	r := newRig(t, relayedPath)
	client := r.connect()
	client.say("GET / HTTP/1.1\r\nHost: %s\r\n\r\n", r.sandbox.Host(80))
	client.expect(403, "private", false)
	client.say("GET / HTTP/1.1\r\nHost: 80-nosuch.test\r\n\r\n")
	client.expect(502, notFound, false)
	for range 2 * boardAfter {
		client.say("%s", r.head("GET", "aenv-source: 1\r\nX-Mine: kept\r\n"))
		guest, request := r.accept()
		if h := request.Header; len(h) != 1 || h.Get("X-Mine") != "kept" || request.Host != r.sandbox.Host(80) {
			t.Fatalf("the guest got %v for %s", h, request.Host)
		}
		guest.say("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")
		must(t, guest.Close())
		client.expect(200, "hi", false)
	}
	if n := r.upstream.dials.Load(); n != 1 {
		t.Fatalf("one client's requests took %d connections to the node", n)
	}
}

func TestSilentNodeEndsInAReset(t *testing.T) {
	r := newRig(t, relayedPath)
	client := r.connect()
	client.say("%s", r.head("GET", ""))
	r.accept()
	(<-r.upstream.watches)(errors.New("silence"))
	if _, err := io.ReadAll(client.replies); !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("the request ended in %v", err)
	}
}

func TestDepartureIsRelayedBeforeAnyReply(t *testing.T) {
	r := newRig(t, relayedPath)
	client := r.connect()
	client.say("%s", r.head("GET", ""))
	guest, _ := r.accept()
	must(t, errors.Join(client.SetLinger(0), client.Close()))
	guest.hearEnd()
}

type dialFunc func(id string) (NodeConn, error)

func (f dialFunc) Dial(_ context.Context, id string) (NodeConn, error) { return f(id) }

func TestSandboxThatCannotBeRelayedTo(t *testing.T) {
	var itself *oneNode
	s := New(Config{Nodes: dialFunc(func(id string) (NodeConn, error) {
		if id == "loop" {
			return itself.Dial(t.Context(), id)
		}
		return nil, map[string]error{"unknown": sandbox.ErrNotFound, "lost": sandbox.ErrLost, "far": errors.New("node n is down")}[id]
	})})
	defer s.Close()
	itself = clusterPort(t, s)
	conn, err := itself.Dial(t.Context(), "")
	must(t, err)
	over, tcp := conn.Sockets()
	client := (&rig{T: t}).wrap(secured{tcp, over})
	for id, want := range map[string]refusal{
		"unknown": {Code: 502, Message: notFound + `"`},
		"lost":    {Code: 502, Message: notFound + ": it was lost"},
		"far":     {Code: 503, Message: fmt.Sprintf(`node n is down","error_code":%q`, CodeUnreachable)},
		"loop":    {Code: 503, Message: "the nodes disagree"},
	} {
		client.say("POST / HTTP/1.1\r\nHost: 80-%s.test\r\nContent-Length: 2\r\n\r\nhi", id)
		client.expect(want.Code, want.Message, false)
	}
}
