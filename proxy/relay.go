package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"math"
	"os"
	"sync"
	"time"

	"github.com/valyala/fasthttp"
	"golang.org/x/sys/unix"

	"agentenv/envd/api"
)

const (
	// maxInterim bounds the 1xx replies that a guest may send before its answer.
	maxInterim = 16
	// maxInline is the most of a request that is written before its reply is
	// awaited. A socket takes that much, whether or not the guest reads.
	maxInline = 8 << 10
)

var readers = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, bufferSize) }}

// exchange is one request to a guest and its reply.
type exchange struct {
	*client
	server   *Server
	to       destination
	guest    *guest
	replies  *bufio.Reader
	toGuest  tolerant
	sent     chan error // gives the end of the request's body; nil once that has gone well
	watch    watch
	gate     gate
	answered func() // ends the watch on a node
}

// outcome is what an exchange leaves the client's connection fit for.
type outcome int

const (
	closing outcome = iota
	nextRequest
	sameRequest // the guest had hung up on an idle connection
)

func (s *Server) serveGuest(c *client, to destination) bool {
	head, x, guest := &c.ctx.Request.Header, &c.current, &c.line
	sent, written := c.begun.sent, c.begun.written
	if c.begun = (begun{}); !sent {
		if refused := s.connect(guest, head, to); refused != nil {
			return c.decline(refused)
		}
	}
	if guest.node != nil {
		c.requestHead = nodeHead(c.requestHead[:0], head)
	} else {
		c.requestHead = guestHead(c.requestHead[:0], head, guest.mask)
	}
	for {
		*x = exchange{client: c, server: s, to: to, guest: guest, toGuest: tolerant{w: c.wires.toGuest.to(guest.socket), skip: written}}
		switch x.run() {
		case nextRequest:
			guest.vm = nil // or an idle client would keep a stopped machine in memory
			c.expectNext()
			return true
		case sameRequest:
			if written = 0; guest.dial(to.port) == nil {
				continue
			}
			x.cutShort()
		}
		c.close()
		return false
	}
}

// run disposes of the guest's connection.
func (x *exchange) run() (result outcome) {
	x.replies = readers.Get().(*bufio.Reader)
	x.replies.Reset(x.wires.fromGuest.to(x.guest.socket))
	x.answered = x.guest.watchNode()
	defer x.answered()
	x.sendRequest()
	reusable := false
	if _, err := x.replies.Peek(1); err == nil {
		result, reusable = x.relayReply()
	} else if x.guest.reused && isRepeatable(&x.ctx.Request.Header) {
		result = sameRequest
	} else {
		x.explain(err)
	}
	if !reusable {
		x.guest.Close() // first, since the request may be stuck in a write to it
	}
	if x.stopWatching() {
		if result == sameRequest {
			x.cutShort()
		}
		result = closing
	}
	if reusable && result == nextRequest {
		x.guest.recycle()
	} else if reusable {
		x.guest.Close()
	}
	x.releaseReplies()
	return result
}

func (x *exchange) releaseReplies() {
	if x.replies != nil {
		x.replies.Reset(nil)
		readers.Put(x.replies)
		x.replies = nil
	}
}

func isRepeatable(head *fasthttp.RequestHeader) bool {
	return (head.IsGet() || head.IsHead() || head.IsOptions()) && requestLength(head) == 0
}

// sendRequest passes a small request on at once, and begins to pass on any other.
func (x *exchange) sendRequest() {
	length := requestLength(&x.ctx.Request.Header)
	if length >= 0 && length <= x.r.Buffered() && len(x.requestHead)+length <= maxInline {
		_, _ = x.toGuest.Write(append(x.requestHead, buffered(x.r)[:length]...)) // it is tolerant
		_, _ = x.r.Discard(length)                                               // it is buffered
		x.watchSoon()
		return
	}
	x.within(0)
	sent := make(chan error, 1)
	x.sent = sent
	x.watchAfter(func() error {
		w := bufio.NewWriter(&x.toGuest)
		_, _ = w.Write(x.requestHead) // the flush would report it
		err := copyBodyBy(x.bypassToGuest(), w, x.r, length)
		sent <- err
		return err
	})
}

func (x *exchange) bypassToGuest() bypass {
	to, from := plain(x.guest.socket), plain(x.conn)
	if to == nil || from == nil {
		return nil
	}
	return func(n int64) (moved int64, readErr error) {
		if x.toGuest.err == nil {
			moved, readErr, x.toGuest.err = pour(to, from, n, nil)
		}
		return moved, readErr
	}
}

func (x *exchange) bypassToClient() bypass {
	to, from := plain(x.conn), plain(x.guest.socket)
	if to == nil || from == nil {
		return nil
	}
	return func(n int64) (int64, error) {
		moved, readErr, writeErr := pour(to, from, n, nil)
		return moved, errors.Join(readErr, writeErr)
	}
}

// relayReply passes the reply on, and says whether the guest's connection can carry another request.
func (x *exchange) relayReply() (_ outcome, reusable bool) {
	reply := fasthttp.AcquireResponse()
	defer fasthttp.ReleaseResponse(reply)
	asked, head := &x.ctx.Request.Header, &reply.Header
	if err := x.awaitAnswer(head); err != nil {
		x.explain(err)
		return closing, false
	}
	x.answered()
	if head.StatusCode() == fasthttp.StatusSwitchingProtocols {
		if x.sendHead(x.replyHead) && asked.ConnectionUpgrade() && x.finishRequest() == nil {
			x.tunnel()
		}
		return closing, false
	}
	length := replyLength(head, asked.IsHead())
	if x.suitsFastPath(head, length) {
		if x.sendHead(lastReply(x.replyHead)) {
			x.download(length)
		}
		return closing, false
	}
	if length < 0 || length > x.replies.Buffered() {
		x.watchNow()
	}
	if x.to.port == api.Port && length == chunked && x.guest.node == nil {
		x.guest.acknowledgePromptly()
	}
	if x.brief++; !x.guest.reused || x.sent != nil || length != x.replies.Buffered() || len(x.replyHead)+length > maxBrief {
		x.brief = 0
	}
	if x.relayBody(length) != nil {
		x.cutShort()
		return closing, false
	}
	last := length == untilClose || head.ConnectionClose() || asked.ConnectionClose()
	if last {
		_ = x.conn.CloseWrite() // it may be what ends the body; a failure ends the connection all the same
	}
	if x.finishRequest() != nil || last {
		return closing, false
	}
	return nextRequest, x.toGuest.err == nil && x.replies.Buffered() == 0 && (x.guest.node != nil || !mayTrail(x.to, head, length))
}

// mayTrail is true where a makeshift server sends a body though none belongs, which the next request would get.
func mayTrail(to destination, head *fasthttp.ResponseHeader, length int) bool {
	return to.port != api.Port && length == 0 && head.ContentLength() != 0 && head.StatusCode() != fasthttp.StatusNoContent
}

func (x *exchange) sendHead(head []byte) bool {
	_, _ = x.w.Write(head) // the flush reports it
	return x.w.Flush() == nil
}

func (x *exchange) relayBody(length int) error {
	_, _ = x.w.Write(x.replyHead) // the flush reports it
	if length >= 0 && length <= bufferSize {
		return copyBody(x.w, x.replies, length)
	}
	return copyBodyBy(x.bypassToClient(), x.w, x.replies, length)
}

// suitsFastPath reports whether a reply is likely to repay making it the connection's last.
func (x *exchange) suitsFastPath(head *fasthttp.ResponseHeader, length int) bool {
	events := length == chunked && x.to.port != api.Port && bytes.HasPrefix(head.ContentType(), []byte("text/event-stream"))
	if !events && length != untilClose && length < largeReply || !x.maySteer() {
		return false
	}
	if x.sent != nil && (len(x.sent) == 0 || x.finishRequest() != nil) { // the client is still talking
		return false
	}
	x.stopWatching()
	defer x.watchNow()
	return x.r.Buffered() == 0 // or it has sent its next request already
}

// download relays a reply that nothing follows, without reading it.
func (x *exchange) download(length int) {
	limit := int64(length)
	if length < 0 {
		limit = math.MaxInt64
	}
	x.relayStream(limit, false)
}

// tunnel relays an upgraded connection until both directions have ended.
func (x *exchange) tunnel() {
	x.stopWatching()
	x.within(0)
	x.relayStream(math.MaxInt64, true)
}

// acknowledgePromptly stops TCP from saving its acknowledgements for the next request.
// envd keeps a command's output until it has them, and would repeat it after a pause or a fork.
func (g *guest) acknowledgePromptly() {
	if raw, err := g.conn.SyscallConn(); err == nil { // the next read reports a closed connection
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1) })
	}
}

// explain answers a request that the guest has not. Its hanging up is passed on
// as just that, since a 502 would say that the request had not run.
func (x *exchange) explain(replyErr error) {
	x.guest.Close()
	x.ctx.Response.SetConnectionClose()
	err := x.finishRequest()
	x.stopWatching()
	if errors.Is(err, errBadChunk) {
		x.sendRefusal(refuse(fasthttp.StatusBadRequest, "the request's body is badly chunked"))
	} else if errors.Is(replyErr, errNotHTTP) {
		x.sendRefusal(x.to.badPort("The sandbox's port did not answer in HTTP"))
	} else {
		x.cutShort()
	}
}

// awaitAnswer passes on interim replies, and leaves the head of the final one in replyHead.
func (x *exchange) awaitAnswer(head *fasthttp.ResponseHeader) (err error) {
	for range maxInterim {
		if x.replyHead, err = readReplyHead(x.replyHead, x.replies, head); err != nil {
			return err
		}
		if status := head.StatusCode(); status >= fasthttp.StatusOK || status == fasthttp.StatusSwitchingProtocols {
			return nil
		}
		if !x.sendHead(x.replyHead) {
			return io.ErrClosedPipe
		}
	}
	return errNotHTTP
}

// finishRequest waits for the rest of a request that was answered before its end.
func (x *exchange) finishRequest() error {
	if x.sent == nil {
		return nil
	}
	select {
	case err := <-x.sent:
		if err == nil {
			x.sent = nil
		} else {
			x.sent <- err // for the next to ask
		}
		return err
	case <-time.After(drainTimeout):
		return os.ErrDeadlineExceeded
	}
}

// tolerant swallows what follows a failed write. A guest may answer and hang up
// without reading a request, and the client must still be read to its end.
type tolerant struct {
	w    io.Writer
	skip int // how much has been written already
	err  error
}

func (t *tolerant) Write(p []byte) (int, error) {
	skipped := min(t.skip, len(p))
	if t.skip -= skipped; t.err == nil && skipped < len(p) {
		_, t.err = t.w.Write(p[skipped:])
	}
	return len(p), nil
}
