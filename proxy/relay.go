package proxy

import (
	"bufio"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/valyala/fasthttp"
	"golang.org/x/sys/unix"

	"agentenv/envd/api"
)

// maxInterim bounds the 1xx replies that a guest may send before its answer.
const maxInterim = 16

var readers = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, bufferSize) }}

// exchange is one request to a guest and its reply.
type exchange struct {
	*client
	guest   *guest
	replies *bufio.Reader
	toGuest tolerant

	// settled is set by whoever comes first: the end of the reply, after which the
	// guest's connection may be another request's, or the client's departure.
	settled  atomic.Bool
	switched chan bool     // whether the reply has made the connection a tunnel
	sent     chan error    // the end of the request's body
	watched  chan struct{} // closed when the request's goroutine has let go of the client
}

func (s *Server) serveGuest(c *client, to destination) bool {
	head := &c.ctx.Request.Header
	guest, refused := s.connect(head, to)
	if refused != nil {
		return c.decline(refused)
	}
	x := &exchange{
		client: c, guest: guest, replies: readers.Get().(*bufio.Reader), toGuest: tolerant{w: guest},
		sent: make(chan error, 1), switched: make(chan bool, 1), watched: make(chan struct{}),
	}
	x.replies.Reset(guest)
	c.within(0)
	go x.sendRequest(guestHead(head, s.apiKey, guest.mask), requestLength(head), head.ConnectionUpgrade())

	more := x.relayReply(to)
	x.replies.Reset(nil)
	readers.Put(x.replies)
	if more {
		c.expectNext()
	} else {
		c.conn.Close()
	}
	<-x.watched
	return more
}

// sendRequest passes the request on, and then watches for the client to leave.
// The first byte of the next request ends the watch, and stays in the buffer.
func (x *exchange) sendRequest(head []byte, length int, upgrade bool) {
	defer close(x.watched)
	w := bufio.NewWriter(&x.toGuest)
	_, _ = w.Write(head) // copyBody's flush would report it
	err := copyBody(w, x.r, length)
	x.sent <- err
	if err == nil && (!upgrade || !<-x.switched) { // what follows an upgrade is the tunnel's, even its end
		_, err = x.r.Peek(1)
	}
	if err != nil && x.settled.CompareAndSwap(false, true) {
		x.guest.Close()
	}
}

// relayReply passes the reply on and disposes of the guest's connection. It
// reports whether the client's can carry another request.
func (x *exchange) relayReply(to destination) bool {
	reusable := false
	defer func() {
		if x.settled.CompareAndSwap(false, true) && reusable {
			x.guest.recycle()
		} else {
			x.guest.Close()
		}
	}()
	reply := fasthttp.AcquireResponse()
	defer fasthttp.ReleaseResponse(reply)
	head := &reply.Header
	err := x.relayHead(head)
	switched := err == nil && head.StatusCode() == fasthttp.StatusSwitchingProtocols
	x.switched <- switched
	if err != nil {
		x.explain(to, err)
		return false
	}
	if switched {
		if x.w.Flush() == nil && x.ctx.Request.Header.ConnectionUpgrade() && x.finishRequest() == nil {
			x.tunnel()
		}
		return false
	}
	length := replyLength(head, x.ctx.Request.Header.IsHead())
	if to.port == api.Port && length == chunked {
		x.guest.acknowledgePromptly()
	}
	if err := copyBody(x.w, x.replies, length); err != nil {
		x.cutShort()
		return false
	}
	last := length == untilClose || head.ConnectionClose() || x.ctx.Request.Header.ConnectionClose()
	if last {
		_ = x.conn.CloseWrite() // it may be what ends the body; a failure ends the connection all the same
	}
	if x.finishRequest() != nil || last {
		return false
	}
	reusable = x.toGuest.err == nil && x.replies.Buffered() == 0
	return true
}

// acknowledgePromptly stops TCP from saving its acknowledgements for the next request.
// envd keeps a command's output until it has them, and would repeat it after a pause or a fork.
func (g *guest) acknowledgePromptly() {
	if conn, ok := g.socket.(syscall.Conn); ok {
		if raw, err := conn.SyscallConn(); err == nil { // the next read reports a closed connection
			_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1) })
		}
	}
}

// explain answers a request that the guest has not. Its hanging up is passed on
// as just that, since a 502 would say that the request had not run.
func (x *exchange) explain(to destination, replyErr error) {
	x.guest.Close()
	x.ctx.Response.SetConnectionClose()
	if err := x.finishRequest(); errors.Is(err, errBadChunk) {
		x.sendRefusal(refuse(fasthttp.StatusBadRequest, "the request's body is badly chunked"))
	} else if errors.Is(replyErr, errNotHTTP) {
		x.sendRefusal(to.badPort("The sandbox's port did not answer in HTTP"))
	} else {
		x.cutShort()
	}
}

// cutShort makes the client's connection end in a reset. An orderly close could
// pass for the end of the body, and it takes a reset to make the Python SDK ask
// whether the sandbox is gone, or Harbor attach to its command again.
func (x *exchange) cutShort() { _ = x.conn.SetLinger(0) }

// relayHead passes on interim replies, and buffers the head of the final one.
func (x *exchange) relayHead(head *fasthttp.ResponseHeader) error {
	for range maxInterim {
		raw, err := readReplyHead(x.replies, head)
		if err != nil {
			return err
		}
		if _, err := x.w.Write(raw); err != nil {
			return err
		}
		if status := head.StatusCode(); status >= fasthttp.StatusOK || status == fasthttp.StatusSwitchingProtocols {
			return nil
		}
		if err := x.w.Flush(); err != nil {
			return err
		}
	}
	return errNotHTTP
}

// finishRequest waits for the rest of a request that was answered before its end.
func (x *exchange) finishRequest() error {
	select {
	case err := <-x.sent:
		return err
	case <-time.After(drainTimeout):
		return os.ErrDeadlineExceeded
	}
}

// tunnel relays an upgraded connection until both directions have ended.
func (x *exchange) tunnel() {
	<-x.watched
	relay := func(to socket, from *bufio.Reader) {
		if copyBody(bufio.NewWriter(to), from, untilClose) != nil || to.CloseWrite() != nil {
			x.guest.Close()
			x.conn.Close()
		}
	}
	var up sync.WaitGroup
	up.Go(func() { relay(x.guest, x.r) })
	relay(x.conn, x.replies)
	up.Wait()
}

// tolerant swallows what follows a failed write. A guest may answer and hang up
// without reading a request, and the client must still be read to its end.
type tolerant struct {
	w   io.Writer
	err error
}

func (t *tolerant) Write(p []byte) (int, error) {
	if t.err == nil {
		_, t.err = t.w.Write(p)
	}
	return len(p), nil
}
