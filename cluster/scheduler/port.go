package scheduler

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/internal/sleep"
)

const (
	// headTimeout is for a new connection's first byte and handshake, and for each request.
	headTimeout = 10 * time.Second
	idleTimeout = 5 * time.Minute // well over a link's
	stopTimeout = 5 * time.Second
	maxBody     = 1 << 20
	// handshakeRecord is the first byte of TLS, and of no HTTP method.
	handshakeRecord = 0x16
)

// serve answers both TLS and plain HTTP on l. stop closes it, and waits for the requests under way.
func serve(l net.Listener, config *tls.Config, h fasthttp.RequestHandler) (stop func()) {
	p := &port{Listener: l, config: config, sorted: make(chan net.Conn)}
	p.open, p.close = context.WithCancel(context.Background())
	server := &fasthttp.Server{
		Handler: h, ReadTimeout: headTimeout, WriteTimeout: headTimeout, IdleTimeout: idleTimeout, MaxRequestBodySize: maxBody,
		NoDefaultServerHeader: true, DisablePreParseMultipartForm: true, CloseOnShutdown: true, SecureErrorLogMessage: true,
		Logger: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
	}
	p.workers.Go(p.accept)
	p.workers.Go(func() { _ = server.Serve(p) }) // it ends when p is closed
	return func() {
		ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
		defer cancel()
		_ = server.ShutdownWithContext(ctx) // a caller that is cut off asks another scheduler
		p.Close()
		p.workers.Wait()
	}
}

// port is a listener whose connections have shown which protocol they speak, and have done any handshake.
type port struct {
	net.Listener
	config  *tls.Config
	sorted  chan net.Conn
	open    context.Context
	close   context.CancelFunc
	workers sync.WaitGroup
}

func (p *port) Accept() (net.Conn, error) {
	select {
	case c := <-p.sorted:
		return c, nil
	case <-p.open.Done():
		return nil, io.EOF
	}
}

func (p *port) Close() error {
	p.close()
	return p.Listener.Close()
}

func (p *port) accept() {
	for {
		raw, err := p.Listener.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil: // such as a lack of descriptors
			slog.Warn("cannot accept a connection", "error", err)
			sleep.For(p.open, time.Second)
			continue
		}
		p.workers.Go(func() {
			if c, err := p.sort(raw); err == nil {
				select {
				case p.sorted <- c:
					return
				case <-p.open.Done():
				}
			}
			raw.Close()
		})
	}
}

func (p *port) sort(raw net.Conn) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(p.open, headTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { raw.Close() })()
	c := &begun{Conn: raw, first: make([]byte, 1)}
	if _, err := io.ReadFull(raw, c.first); err != nil || c.first[0] != handshakeRecord {
		return c, err
	}
	secure := tls.Server(c, p.config)
	return secure, secure.Handshake()
}

// begun is a connection whose first byte has been looked at.
type begun struct {
	net.Conn
	first []byte
}

func (b *begun) Read(p []byte) (int, error) {
	if len(b.first) == 0 {
		return b.Conn.Read(p)
	}
	n := copy(p, b.first)
	b.first = b.first[n:]
	return n, nil
}
