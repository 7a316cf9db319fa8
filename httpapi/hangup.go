package httpapi

import (
	"context"
	"errors"
	"net"
	"syscall"
	"time"

	"github.com/valyala/fasthttp"
	"golang.org/x/sys/unix"
)

// errGone ends a wait whose outcome no one will hear of.
var errGone = errors.New("the request was given up while it waited; what it waited for goes on")

// hangUpCheck is how often a request that waits looks for its client. Most are over before the first look.
const hangUpCheck = 100 * time.Millisecond

// WhileWanted returns a context that ends when the client hangs up or the server
// stops, so that a long wait does not end in a sandbox that nobody knows of.
func WhileWanted(stopping context.Context, c *fasthttp.RequestCtx) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(context.Background())
	conn := c.Conn()
	var check func()
	check = func() {
		if stopping.Err() != nil || hungUp(conn) {
			cancel(errGone)
		} else if ctx.Err() == nil {
			time.AfterFunc(hangUpCheck, check)
		}
	}
	first := time.AfterFunc(hangUpCheck, check)
	return ctx, func() {
		first.Stop()
		cancel(nil)
	}
}

// unlessRetried is ctx, but never ends for a request with a key, whose retry will find what it made.
func unlessRetried(ctx context.Context, c *fasthttp.RequestCtx) context.Context {
	if requestOf(c).Key != "" {
		return context.WithoutCancel(ctx)
	}
	return ctx
}

func hungUp(conn net.Conn) (closed bool) {
	if wrapper, ok := conn.(interface{ NetConn() net.Conn }); ok {
		conn = wrapper.NetConn()
	}
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return false
	}
	raw, err := socket.SyscallConn()
	return err != nil || raw.Control(func(fd uintptr) {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
		closed = n > 0
	}) != nil || closed
}
