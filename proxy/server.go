// Package proxy is the server's one port. It sends each HTTP/1.1 request to the
// guest port that it names, and gives the rest to the API. Either side may
// speak TLS. In a cluster, a request for a guest that is elsewhere goes to its node.
//
// It reads connections itself, with fasthttp's parsers, because one connection
// carries both kinds of request and fasthttp's server can neither stream both
// ways at once nor see a client leave.
//
// Invariants:
//   - Bytes are passed on as they arrive, through buffers of a fixed size.
//   - A reply that is cut short, by the guest or by the server's death, ends in a reset.
//   - A client's departure reaches the guest.
//   - No request reaches a guest with envd's control header or an API key.
//   - No request reaches another node with a header of the cluster's that a client wrote.
//   - A request is sent twice only if it is a GET, HEAD or OPTIONS with no body, and only to the same VM.
//   - A connection that is given to the fast path carries no further request.
package proxy

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/valyala/fasthttp"
	"golang.org/x/time/rate"

	"agentenv/ebpf/steer"
	"agentenv/internal/sock"
	"agentenv/sandbox"
	"agentenv/sandbox/machine"
)

const (
	// bufferSize is that of each read buffer, and so the limit on a head.
	bufferSize = 32 << 10
	// maxAPIBody bounds a request to the API, which bounds uploads itself. A guest's requests have no bound.
	maxAPIBody = 1 << 20
)

// These are variables so that tests need not wait.
var (
	idleTimeout    = 11 * time.Minute // beyond any SDK's, so that they hang up first
	requestTimeout = time.Minute      // for a head, an API request's body and reply, and each uploadStride
	drainTimeout   = 10 * time.Second // for the rest of a body that has been answered early
)

// Sandboxes is what the proxy needs of a sandbox.Manager.
type Sandboxes interface {
	Get(id string) (sandbox.Info, error)
	List() []sandbox.Info
	Serving(id string) (*machine.Machine, error)
	ServingNow(id string) *machine.Machine
	Wake(id string) (*machine.Machine, error)
}

// Config configures a Server.
type Config struct {
	// Sandboxes is nil for a gateway, which has none of its own.
	Sandboxes Sandboxes
	// Nodes, if set, is asked for each sandbox that is not among those.
	Nodes Nodes
	// FindSigner stands in for a search of Sandboxes for the one that signed a URL. An
	// error is sandbox.ErrNotFound, ErrTooManySearches, or as for Nodes.
	FindSigner func(method, uri string) (sandboxID string, err error)
	// API is given the requests that name no sandbox.
	API fasthttp.RequestHandler
	// FastPath, if set, takes over long and large streams.
	FastPath *steer.Steerer
	// MaxConnections bounds the clients. Zero is no bound.
	MaxConnections int
}

// Server serves the port. It is a prometheus.Collector.
type Server struct {
	sandboxes  Sandboxes
	nodes      Nodes
	findSigner func(method, uri string) (string, error)
	api        fasthttp.RequestHandler
	fastPath   *steer.Steerer
	searches   *rate.Limiter // failed searches for a signed URL's sandbox
	counts     counts
	lanes      lanes
	capacity   int
	draining   atomic.Bool

	life     context.Context // ends with Close
	end      context.CancelFunc
	handlers sync.WaitGroup
	mu       sync.Mutex
	clients  map[*client]struct{}
	closed   bool
}

// New returns a server that has yet to Serve.
func New(cfg Config) *Server {
	s := &Server{
		sandboxes: cfg.Sandboxes, nodes: cfg.Nodes, findSigner: cfg.FindSigner, api: cfg.API, fastPath: cfg.FastPath,
		searches: rate.NewLimiter(20, 100), clients: map[*client]struct{}{}, capacity: cfg.MaxConnections,
	}
	if s.findSigner == nil {
		s.findSigner = s.searchHere
	}
	s.life, s.end = context.WithCancel(context.Background())
	return s
}

// Listen opens a port for Serve. It offers no Multipath TCP, which the fast path cannot carry.
func Listen(address string) (*net.TCPListener, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	l, err := config.Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, err
	}
	return l.(*net.TCPListener), nil
}

// Serve accepts connections until l is closed. They speak TLS unless config is nil.
func (s *Server) Serve(l *net.TCPListener, config *tls.Config) {
	if config != nil {
		config = config.Clone()
		config.NextProtos = onlyHTTP1
	} else if s.fastPath != nil {
		limitSegments(l)
	}
	for {
		conn, err := l.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, most likely
			slog.Warn("cannot accept a connection", "error", err)
			time.Sleep(100 * time.Millisecond)
			continue
		}
		_ = conn.SetLinger(0) // until close; the first read reports a failure
		if raw, err := conn.SyscallConn(); err == nil && isLoopback(conn.RemoteAddr()) {
			sock.Unpace(raw)
		}
		c := &client{tcp: conn, conn: conn}
		c.r, c.w = bufio.NewReaderSize(c.wires.fromClient.to(conn), bufferSize), bufio.NewWriter(c.wires.toClient.to(conn))
		s.admit(c, config)
	}
}

func isLoopback(address net.Addr) bool {
	tcp, ok := address.(*net.TCPAddr)
	return ok && tcp.IP.IsLoopback()
}

func (s *Server) admit(c *client, config *tls.Config) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		c.conn.Close()
		return
	}
	if !s.makeRoomLocked() {
		s.turnAway(c, config == nil)
		return
	}
	s.clients[c] = struct{}{}
	s.handlers.Go(func() {
		defer func() {
			if fault := recover(); fault != nil { // one request must not take every sandbox with it
				slog.Error("a request panicked", "panic", fault, "stack", string(debug.Stack()))
				c.cutShort()
			}
			c.close()
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.clients, c)
		}()
		s.serveAll(c, config)
	})
}

func (s *Server) serveAll(c *client, config *tls.Config) {
	c.ctx.Init2(c.conn, nil, false)
	if config != nil && !c.acceptTLS(config) {
		return
	}
	c.expectNext()
	for s.serveOne(c) && (c.brief < boardAfter || s.ride(c)) {
		c.rest()
	}
	c.within(drainTimeout)
	_ = c.conn.CloseWrite() // it fails, as it should, if a reply was cut short
}

// Close lets API calls under way send their replies, and ends every connection.
func (s *Server) Close() {
	each := func(do func(*net.TCPConn) error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.closed = true
		for c := range s.clients {
			_ = do(c.tcp) // fails only if it is closed already
		}
	}
	s.end()
	each((*net.TCPConn).CloseRead)
	defer time.AfterFunc(5*time.Second, func() { each((*net.TCPConn).Close) }).Stop()
	s.handlers.Wait()
}

// client is one connection and its current request.
type client struct {
	tcp   *net.TCPConn
	conn  socket // tcp, or TLS over it
	r     *bufio.Reader
	w     *bufio.Writer
	ctx   fasthttp.RequestCtx
	state atomic.Int32 // waiting, busy or dropped

	cut                    bool      // what it was being sent is not whole
	requestHead, replyHead []byte    // kept for their room
	idleFrom               time.Time // when the deadline was set, if it is idleTimeout
	alarm                  alarm
	brief                  int   // exchanges in a row that a lane could have served
	begun                  begun // these two are what a lane has left unfinished
	unsent                 []byte
	current                exchange // these two are set afresh for each request to a guest
	line                   guest
	wires                  struct{ fromClient, toClient, fromGuest, toGuest wire }
}

// cutShort makes the connection end in a reset. An orderly close could pass for
// the end of the body, and it takes a reset to make the Python SDK ask whether
// the sandbox is gone, or Harbor attach to its command again.
func (c *client) cutShort() { c.cut = true }

// close is the one way to an orderly close. Any other end, such as the server's death, is a reset.
func (c *client) close() {
	if !c.cut {
		_ = c.tcp.SetLinger(-1) // it fails only if it is closed already
	}
	c.tcp.Close()
	if c.begun.sent {
		c.line.Close()
	}
}

// within gives reads and writes d from now, or for ever if it is zero.
func (c *client) within(d time.Duration) {
	var deadline time.Time
	if d > 0 {
		deadline = time.Now().Add(d)
	}
	c.idleFrom = time.Time{}
	_ = c.conn.SetDeadline(deadline) // the next read or write reports a closed connection
}

// expectNext leaves a recent deadline as it is, since quick requests never change it.
func (c *client) expectNext() {
	if c.idleFrom.IsZero() || time.Since(c.idleFrom) > time.Second {
		c.within(idleTimeout)
		c.idleFrom = time.Now()
	}
}

// serveOne serves a request, and reports whether another may follow.
func (s *Server) serveOne(c *client) bool {
	first, err := c.r.Peek(1)
	if err != nil {
		return false
	}
	if !bytes.Contains(buffered(c.r), endOfHead) {
		c.within(requestTimeout)
	}
	c.ctx.Request.Reset()
	c.ctx.Response.Reset()
	c.ctx.ResetUserValues()
	if first[0] == handshakeRecord { // the parser would wait for the end of a head
		return c.hangUp(refuse(fasthttp.StatusBadRequest, "this port does not speak TLS: use http://, not https://"))
	}
	if err := c.ctx.Request.Header.Read(c.r); err != nil {
		if errors.As(err, new(*fasthttp.ErrSmallBuffer)) {
			return c.hangUp(refuse(fasthttp.StatusRequestHeaderFieldsTooLarge, "the request's headers are over %d KiB", bufferSize>>10))
		}
		if isTimeout(err) {
			return c.hangUp(tooSlow("headers"))
		}
		return c.hangUp(refuse(fasthttp.StatusBadRequest, "the request is not valid HTTP/1.1"))
	}
	if c.state.Swap(busy) == dropped {
		return false
	}
	to, refused := s.route(&c.ctx.Request.Header, c.current.to.sandboxID)
	switch {
	case refused != nil:
		return c.decline(refused)
	case to.sandboxID != "":
		return s.serveGuest(c, to)
	case isUpload(&c.ctx):
		return s.serveUpload(c)
	default:
		return s.serveAPI(c)
	}
}

func (s *Server) serveAPI(c *client) bool {
	req := &c.ctx.Request
	tooLarge := refuse(fasthttp.StatusRequestEntityTooLarge, "the request's body is over %d MiB", maxAPIBody>>20)
	if req.Header.ContentLength() > maxAPIBody {
		return c.hangUp(tooLarge)
	}
	c.within(requestTimeout)
	if c.inviteBody() != nil {
		return false
	}
	if err := req.ContinueReadBody(c.r, maxAPIBody, false); errors.Is(err, fasthttp.ErrBodyTooLarge) {
		return c.hangUp(tooLarge)
	} else if isTimeout(err) {
		return c.hangUp(tooSlow("body"))
	} else if err != nil {
		return c.hangUp(refuse(fasthttp.StatusBadRequest, "the request's body is cut short or badly chunked"))
	}
	if isPreflight(&req.Header) {
		allowRequest(&c.ctx)
	} else {
		s.api(&c.ctx)
	}
	if s.draining.Load() {
		c.ctx.Response.SetConnectionClose()
	}
	return c.send()
}

// inviteBody tells a client that is waiting for leave to send its body.
func (c *client) inviteBody() (err error) {
	if c.ctx.Request.MayContinue() {
		_, err = io.WriteString(c.conn, "HTTP/1.1 100 Continue\r\n\r\n")
	}
	return err
}

// send writes c.ctx.Response, and reports whether another request may follow.
func (c *client) send() bool {
	resp := &c.ctx.Response
	resp.SkipBody = c.ctx.Request.Header.IsHead()
	allowReading(&resp.Header)
	if c.ctx.Request.Header.ConnectionClose() || !c.ctx.Request.Header.IsHTTP11() {
		resp.SetConnectionClose()
	}
	c.within(requestTimeout)
	defer c.expectNext()
	return resp.Write(c.w) == nil && c.w.Flush() == nil && !resp.ConnectionClose()
}

// refusal is a reply of the proxy's own, in E2B's shape.
type refusal struct {
	Code      int    `json:"code"`
	Message   string `json:"message"`
	ErrorCode string `json:"error_code,omitempty"`
	SandboxID string `json:"sandboxId,omitempty"`
	Port      uint16 `json:"port,omitempty"`
}

func refuse(code int, format string, args ...any) *refusal {
	return &refusal{Code: code, Message: fmt.Sprintf(format, args...)}
}

func (c *client) setRefusal(r *refusal) {
	body, _ := json.Marshal(r) // strings and numbers always encode
	c.ctx.SetStatusCode(r.Code)
	c.ctx.SetContentType("application/json")
	c.ctx.SetBody(body)
}

func (c *client) sendRefusal(r *refusal) bool {
	c.setRefusal(r)
	return c.send()
}

// decline refuses a request whose body has not been read.
func (c *client) decline(r *refusal) bool {
	head := &c.ctx.Request.Header
	if c.ctx.Request.MayContinue() || head.ConnectionClose() {
		return c.hangUp(r)
	}
	if !c.sendRefusal(r) {
		return false
	}
	c.within(drainTimeout)
	defer c.expectNext()
	return copyBody(bufio.NewWriter(io.Discard), c.r, requestLength(head)) == nil
}

// hangUp refuses a request and ends the connection.
func (c *client) hangUp(r *refusal) bool {
	c.setRefusal(r)
	return c.sendLast()
}

// sendLast writes c.ctx.Response and ends the connection. Closing with bytes unread
// would send a reset, which can overtake the reply, so it reads on for a while.
func (c *client) sendLast() bool {
	c.ctx.Response.SetConnectionClose()
	c.send()
	c.within(drainTimeout)
	if c.conn.CloseWrite() == nil {
		_, _ = io.Copy(io.Discard, c.r) // either way the connection ends
	}
	return false
}
