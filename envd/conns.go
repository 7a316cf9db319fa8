package envd

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/envd/wire"
)

// closeWait is how long a closed connection waits for its last acknowledgements.
const closeWait = 2 * time.Second

// hostConns knows the open connections that came from the host.
type hostConns struct {
	mu       sync.Mutex
	accepted uint64
	open     map[*hostConn]struct{}
}

// hostConn is a connection from the host. It leaves its set when its socket is closed,
// which covers a hijacked one too.
type hostConn struct {
	*net.TCPConn
	set    *hostConns
	serial uint64
	// ctx ends with the connection. net/http notices a close only when it reads,
	// which a handler that is blocked on something else never lets it do.
	ctx    context.Context
	cancel context.CancelFunc

	written, acknowledged atomic.Uint64
	closing               atomic.Bool
}

func (s *hostConns) add(tcp *net.TCPConn) *hostConn {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.accepted++
	c := &hostConn{TCPConn: tcp, set: s, serial: s.accepted}
	c.ctx, c.cancel = context.WithCancel(context.WithValue(wire.WithReceipts(context.Background(), c), hostConnKey{}, c))
	s.open[c] = struct{}{}
	return c
}

func (c *hostConn) Write(p []byte) (int, error) {
	c.written.Add(uint64(len(p)))
	return c.TCPConn.Write(p)
}

// ReadFrom is how net/http sends a file.
func (c *hostConn) ReadFrom(r io.Reader) (int64, error) {
	n, err := c.TCPConn.ReadFrom(r)
	c.written.Add(uint64(n))
	return n, err
}

func (c *hostConn) Written() uint64 { return c.written.Load() }

func (c *hostConn) Acknowledged() uint64 {
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // once it is closed, the last count stands
			if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
				c.acknowledged.Store(info.Bytes_acked)
			}
		})
	}
	return c.acknowledged.Load()
}

// Close ends the stream at once. If some of it is on its way, the socket stays until
// the peer hangs up or closeWait is over, since only a socket can say what has arrived.
func (c *hostConn) Close() error {
	if c.closing.Swap(true) {
		return nil
	}
	if c.Acknowledged() >= c.Written() || c.CloseWrite() != nil {
		return c.closeSocket()
	}
	c.cancel()
	go func() {
		timer := time.AfterFunc(closeWait, func() { _ = c.closeSocket() })
		defer timer.Stop()
		_, _ = io.Copy(io.Discard, c.TCPConn) // a reset will do as well as an end
		_ = c.closeSocket()
	}()
	return nil
}

func (c *hostConn) closeSocket() error {
	c.Acknowledged()
	c.set.mu.Lock()
	delete(c.set.open, c)
	c.set.mu.Unlock()
	// Closing comes first, so that a cancelled handler cannot send a last word.
	defer c.cancel()
	return c.TCPConn.Close()
}

// abortBefore resets every connection that is older than live. A newer one
// cannot predate the restore, since live does not.
func (s *hostConns) abortBefore(live *hostConn) {
	var stale []*hostConn
	s.mu.Lock()
	for c := range s.open {
		if c.serial < live.serial {
			stale = append(stale, c)
		}
	}
	s.mu.Unlock()
	for _, c := range stale {
		_ = c.SetLinger(0) // both fail only if it is closed already
		_ = c.closeSocket()
	}
}

type hostConnKey struct{}

// connContext is the parent of the contexts of a connection's requests.
func connContext(ctx context.Context, c net.Conn) context.Context {
	if host, ok := c.(*hostConn); ok {
		return host.ctx
	}
	return ctx
}

// hostConnOf returns r's connection, or nil if it did not come from the host.
func hostConnOf(r *http.Request) *hostConn {
	c, _ := r.Context().Value(hostConnKey{}).(*hostConn)
	return c
}

// hostListener enters the connections from host in conns.
type hostListener struct {
	*net.TCPListener
	host  netip.Addr
	conns *hostConns
}

func (l hostListener) Accept() (net.Conn, error) {
	c, err := l.AcceptTCP()
	if err != nil {
		return nil, err
	}
	if peer, ok := c.RemoteAddr().(*net.TCPAddr); ok && peer.AddrPort().Addr().Unmap() == l.host {
		return l.conns.add(c), nil
	}
	return c, nil
}
