package machine

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"agentenv/internal/sock"
)

// ErrStopped means that the machine is no longer running.
var ErrStopped = errors.New("the VM has stopped")

// connections are the host's connections to one guest. They end with the
// machine, which nothing on the wire would tell them, and so none is ever
// reused for another VM.
type connections struct {
	mu     sync.Mutex
	closed bool
	open   map[*Conn]struct{}
	idle   []*Conn // newest last

	services  map[uint16]*service // the users' ports that have answered lately
	sweeper   *time.Timer         // set while there are any
	capturing bool
}

// Conn is a connection to a guest.
type Conn struct {
	*net.TCPConn
	raw               syscall.RawConn
	owner             *connections
	port              uint16 // that it leads to, perhaps through envd
	reusable          bool
	madeAt, idleSince time.Time
	onStop            func() // guarded by owner.mu
	lastUser          any    // likewise
}

// Dial makes a new connection to a port of the guest.
func (m *Machine) Dial(ctx context.Context, port uint16) (*Conn, error) {
	m.noteDial()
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
	dialer := net.Dialer{KeepAlive: -1, Control: func(_, _ string, raw syscall.RawConn) error {
		sock.Unpace(raw)
		return nil
	}}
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
	conn := &Conn{TCPConn: tcp, owner: c, port: port, madeAt: time.Now()}
	conn.raw, _ = tcp.SyscallConn() // it fails only for a nil connection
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

// SyscallConn is the TCPConn's, made once.
func (c *Conn) SyscallConn() (syscall.RawConn, error) { return c.raw, nil }

// OnStop has stopped called when the machine stops, unless c is closed first. It must not block.
func (c *Conn) OnStop(stopped func()) {
	c.owner.mu.Lock()
	closed := c.owner.closed
	c.onStop = stopped
	c.owner.mu.Unlock()
	if closed {
		stopped()
	}
}

// drop closes a connection on which all has been said. A minute of TIME_WAIT for each would use up the ports.
func (c *Conn) drop() {
	_ = c.SetLinger(0) // it fails only if it is closed already
	c.Close()
}

func (c *connections) closeAll() {
	c.mu.Lock()
	open := c.open
	c.closed, c.open, c.idle, c.services = true, nil, nil, nil
	var waiting []func()
	for conn := range open {
		if conn.onStop != nil {
			waiting = append(waiting, conn.onStop)
		}
	}
	c.mu.Unlock()
	for _, stopped := range waiting {
		stopped()
	}
	for conn := range open {
		_ = conn.SetLinger(0) // no goodbye to retransmit to a guest that has gone
		conn.TCPConn.Close()
	}
}
