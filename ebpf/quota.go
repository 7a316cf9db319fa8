package ebpf

import (
	"net"
	"net/netip"
	"sync"
	"time"
)

// quota bounds how much of something is held, by each sandbox and by all together.
type quota struct {
	each, all int

	mu    sync.Mutex
	held  map[netip.Addr]int
	total int
}

func newQuota(each, all int) *quota { return &quota{each: each, all: all, held: map[netip.Addr]int{}} }

func (q *quota) take(sandbox netip.Addr) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.total == q.all || q.held[sandbox] == q.each {
		return false
	}
	q.total++
	q.held[sandbox]++
	return true
}

func (q *quota) give(sandbox netip.Addr) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.total--
	if q.held[sandbox]--; q.held[sandbox] == 0 {
		delete(q.held, sandbox)
	}
}

// quotaListener closes the connections that exceed a quota.
type quotaListener struct {
	net.Listener
	quota *quota
}

func (l quotaListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if sandbox := addrPortOf(conn.RemoteAddr()).Addr(); l.quota.take(sandbox) {
			return &quotaConn{conn, sync.OnceFunc(func() { l.quota.give(sandbox) })}, nil
		}
		_ = conn.Close() // nothing was written
	}
}

type quotaConn struct {
	net.Conn
	give func()
}

// Write has a deadline, so that a guest that does not read cannot keep its share.
func (c *quotaConn) Write(p []byte) (int, error) {
	if err := c.SetWriteDeadline(time.Now().Add(dnsTimeout)); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}

func (c *quotaConn) Close() error {
	c.give()
	return c.Conn.Close()
}
