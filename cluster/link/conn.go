package link

import (
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// idleFor is well under the time after which a peer hangs up.
	idleFor = time.Minute
	maxIdle = 1024 // to each peer
)

// Conn is a connection to a peer. It is either recycled or closed.
type Conn struct {
	*tls.Conn
	// TCP is what it runs over.
	TCP *net.TCPConn

	link  *Link
	since time.Time // it was recycled
}

// Close does not say goodbye in TLS, which could wait.
func (c *Conn) Close() error { return c.TCP.Close() }

// Recycle gives up a connection that stands between two exchanges, and has no deadline.
func (c *Conn) Recycle() {
	l := c.link
	l.mu.Lock()
	defer l.mu.Unlock()
	c.since = time.Now()
	if l.heard = c.since; l.retired || len(l.idle) >= maxIdle {
		c.Close()
		return
	}
	l.idle = append(l.idle, c)
}

// open reports whether an idle connection has heard nothing, such as that its peer has restarted.
func (c *Conn) open() (quiet bool) {
	raw, err := c.TCP.SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		_, _, err := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
		quiet = errors.Is(err, unix.EAGAIN)
	}) == nil && quiet
}

func (l *Link) pop() (c *Conn, silent error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.used = time.Now()
	if n := len(l.idle); n > 0 && l.silent == nil {
		c = l.idle[n-1]
		l.idle = slices.Delete(l.idle, n-1, n)
	}
	return c, l.silent
}

// closeIdle closes the connections that were recycled by a time, and returns when one was last asked for.
func (l *Link) closeIdle(by time.Time) (used time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := 0
	for ; n < len(l.idle) && !l.idle[n].since.After(by); n++ {
		l.idle[n].Close()
	}
	l.idle = slices.Delete(l.idle, 0, n)
	return l.used
}

func (l *Link) retire() {
	l.mu.Lock()
	l.retired = true
	l.mu.Unlock()
	l.closeIdle(time.Now())
}
