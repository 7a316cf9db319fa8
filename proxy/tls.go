package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/url"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/sandbox/machine"
)

// handshakeRecord is the first byte that a TLS client sends.
const handshakeRecord = 0x16

var onlyHTTP1 = []string{"http/1.1"}

// socket is a connection to a client or a guest. CloseWrite says that all has
// been sent, and Close makes no such claim.
type socket interface {
	net.Conn
	CloseWrite() error
	SetLinger(seconds int) error
}

// plain returns the connection that s is, or nil if s carries TLS.
func plain(s socket) *net.TCPConn {
	if conn, ok := s.(*machine.Conn); ok {
		return conn.TCPConn
	}
	conn, _ := s.(*net.TCPConn)
	return conn
}

// secured is a socket that carries TLS. It does not close as a tls.Conn does,
// whose parting alert would pass a cut-off stream for a whole one.
type secured struct {
	socket
	tls *tls.Conn
}

func secure(raw socket, side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) secured {
	return secured{raw, side(patient{raw}, config)}
}

func (s secured) Read(p []byte) (int, error)  { return s.tls.Read(p) }
func (s secured) Write(p []byte) (int, error) { return s.tls.Write(p) }

func (s secured) CloseWrite() error {
	if err := s.tls.CloseWrite(); err != nil {
		return err
	}
	return s.socket.CloseWrite()
}

// patient ignores the five seconds that crypto/tls allows its parting alert,
// which may be queued behind much that a slow reader has yet to take.
type patient struct{ net.Conn }

func (patient) SetWriteDeadline(time.Time) error { return nil }

// acceptTLS shakes hands with a new client, and reports whether it may send requests.
func (c *client) acceptTLS(config *tls.Config) bool {
	c.within(requestTimeout)
	conn := secure(c.tcp, tls.Server, config)
	err := conn.tls.Handshake()
	if record, ok := errors.AsType[tls.RecordHeaderError](err); ok && record.Conn != nil {
		return c.hangUp(refuse(fasthttp.StatusBadRequest, "this port speaks TLS: use https://, not http://"))
	}
	if err != nil {
		slog.Debug("a TLS handshake failed", "client", c.tcp.RemoteAddr(), "error", err)
		return false
	}
	c.conn = conn
	c.r.Reset(conn)
	c.w.Reset(conn)
	c.ctx.Init2(conn.tls, nil, false) // so that the API sees IsTLS
	return true
}

// dialTLS shakes hands with a guest's port, naming the host that the request will.
func (to destination) dialTLS(raw socket, host string) (socket, *refusal) {
	ctx, cancel := context.WithTimeout(context.Background(), dialTimeout)
	defer cancel()
	conn := secure(raw, tls.Client, &tls.Config{
		ServerName: (&url.URL{Host: host}).Hostname(), NextProtos: onlyHTTP1,
		InsecureSkipVerify: true, // no one else is on a guest's link
	})
	err := conn.tls.HandshakeContext(ctx)
	if err == nil {
		return conn, nil
	}
	raw.Close()
	if errors.Is(err, net.ErrClosed) { // by the machine's stopping
		return nil, to.refuse(fasthttp.StatusBadGateway, notFound)
	}
	return nil, to.badPort("The sandbox's port is in httpsPorts, but did not answer in TLS")
}
