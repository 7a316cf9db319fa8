package machine

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/envd/api"
)

// ErrStopped means that the machine is no longer running.
var ErrStopped = errors.New("the VM has stopped")

// Idle connections to envd are kept for less time than envd keeps them.
const (
	maxIdle     = 8
	maxIdleTime = 5 * time.Minute
)

// connections are the host's connections to one guest. They end with the
// machine, which nothing on the wire would tell them, and so none is ever
// reused for another VM.
type connections struct {
	mu     sync.Mutex
	closed bool
	open   map[*Conn]struct{}
	idle   []*Conn // newest last
}

// Conn is a connection to a guest.
type Conn struct {
	*net.TCPConn
	owner     *connections
	reusable  bool
	idleSince time.Time
}

// Dial connects to a port of the guest.
func (m *Machine) Dial(ctx context.Context, port uint16) (*Conn, error) {
	m.noteDial()
	if port != api.Port {
		return m.dial(ctx, port)
	}
	if conn := m.conns.takeIdle(); conn != nil {
		return conn, nil
	}
	conn, err := m.dial(ctx, port)
	if err == nil {
		conn.reusable = true
	}
	return conn, err
}

func (m *Machine) dial(ctx context.Context, port uint16) (*Conn, error) {
	ctx, cancel := m.WhileAlive(ctx)
	defer cancel()
	// Keep-alive probes would wake idle guests, and Stop closes what they would find.
	dialer := net.Dialer{KeepAlive: -1}
	tcp, err := dialer.DialTCP(ctx, "tcp4", netip.AddrPort{}, netip.AddrPortFrom(m.slot.Addr(), port))

	// The address may be another guest's by now, which is why this comes second.
	c := &m.conns
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		if err == nil {
			tcp.Close()
		}
		return nil, ErrStopped
	}
	if err != nil {
		return nil, err
	}
	if c.open == nil {
		c.open = map[*Conn]struct{}{}
	}
	conn := &Conn{TCPConn: tcp, owner: c}
	c.open[conn] = struct{}{}
	return conn, nil
}

// Close closes the connection.
func (c *Conn) Close() error {
	c.owner.mu.Lock()
	delete(c.owner.open, c)
	c.owner.mu.Unlock()
	return c.TCPConn.Close()
}

// Recycle gives up a connection that stands between two HTTP exchanges. Only
// those to envd are kept, since only its patience is known.
func (c *Conn) Recycle() {
	c.owner.mu.Lock()
	keep := c.reusable && !c.owner.closed && len(c.owner.idle) < maxIdle
	if keep {
		c.idleSince = time.Now()
		c.owner.idle = append(c.owner.idle, c)
	}
	c.owner.mu.Unlock()
	if !keep {
		_ = c.SetLinger(0) // all has been said, and a minute of TIME_WAIT each would use up the ports
		c.Close()
	}
}

func (c *connections) takeIdle() *Conn {
	for {
		c.mu.Lock()
		if len(c.idle) == 0 {
			c.mu.Unlock()
			return nil
		}
		conn := c.idle[len(c.idle)-1]
		c.idle = c.idle[:len(c.idle)-1]
		c.mu.Unlock()
		if time.Since(conn.idleSince) < maxIdleTime && conn.quiet() {
			return conn
		}
		conn.Close()
	}
}

// quiet reports whether the peer has neither closed the connection nor sent anything.
func (c *Conn) quiet() (quiet bool) {
	raw, err := c.SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		_, _, err := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
		quiet = errors.Is(err, unix.EAGAIN)
	}) == nil && quiet
}

func (c *connections) closeAll() {
	c.mu.Lock()
	open := c.open
	c.closed, c.open, c.idle = true, nil, nil
	c.mu.Unlock()
	for conn := range open {
		_ = conn.SetLinger(0) // no goodbye to retransmit to a guest that has gone
		conn.TCPConn.Close()
	}
}
