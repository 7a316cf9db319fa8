package machine

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/envd/api"
)

// Idle connections are kept for less time than servers keep them: envd for
// long, and the least patient of the common ones for two seconds.
const (
	maxIdleToEnvd = 8
	envdIdleTime  = 5 * time.Minute
	maxIdle       = 512
	userIdleTime  = time.Second
	moment        = 10 * time.Millisecond
)

// A user's server may serve one connection at a time, and an idle one would then
// stop it. Or it may hang up unannounced, as the next request is sent. So once a
// port is busy, one connection is left idle on trial. The port's connections are
// reused only if that one stays open while a newer one is answered.
const (
	busyAfter     = 8 // exchanges, with no gap of userIdleTime
	trialTime     = 100 * time.Millisecond
	trialInterval = 10 * time.Second
)

// service is what is known of the server on a user's port.
type service struct {
	exchanges       int
	usedAt, triedAt time.Time
	trial           *Conn
	keepsAlive      bool
}

// Reuse returns an idle connection to a port of the guest, or nil. For a caller
// who can try again, one that was in use a moment ago is not checked.
func (m *Machine) Reuse(port uint16, canRepeat bool) *Conn {
	m.noteDial()
	return m.conns.take(port, canRepeat, nil)
}

// ReuseNow is Reuse for a user who cannot wait, and would rather have a connection that it has had last.
func (m *Machine) ReuseNow(port uint16, canRepeat bool, user any) *Conn {
	if m.markDialled() != nil {
		return nil
	}
	return m.conns.take(port, canRepeat, user)
}

func (c *connections) takeIdle() *Conn { return c.take(api.Port, false, nil) }

func (c *connections) take(port uint16, canRepeat bool, user any) *Conn {
	for {
		conn := c.pop(port, user)
		if conn == nil || canRepeat && time.Since(conn.idleSince) < moment || conn.fresh(time.Now()) && conn.quiet() {
			return conn
		}
		conn.drop()
	}
}

func (c *connections) pop(port uint16, user any) *Conn {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.services[port]; port != api.Port && (s == nil || !s.keepsAlive) {
		return nil
	}
	best := -1
	for i, conn := range slices.Backward(c.idle) {
		if conn.port == port && (best < 0 || conn.lastUser == user) {
			if best = i; user == nil || conn.lastUser == user {
				break
			}
		}
	}
	if best < 0 {
		return nil
	}
	conn := c.idle[best]
	c.idle, conn.lastUser = slices.Delete(c.idle, best, best+1), user
	return conn
}

func (c *Conn) fresh(now time.Time) bool {
	if c.port == api.Port {
		return now.Sub(c.idleSince) < envdIdleTime
	}
	return now.Sub(c.idleSince) < userIdleTime
}

// quiet reports whether the peer has neither closed the connection nor sent anything.
func (c *Conn) quiet() (quiet bool) {
	return c.raw.Control(func(fd uintptr) {
		// It asks for no bytes. The call cannot block, so Go's scheduler need not know.
		_, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, fd, 0, 0, unix.MSG_PEEK|unix.MSG_DONTWAIT, 0, 0)
		quiet = errno == unix.EAGAIN
	}) == nil && quiet
}

// Recycle gives up a connection that stands between two HTTP exchanges.
func (c *Conn) Recycle() {
	owner := c.owner
	owner.mu.Lock()
	c.idleSince, c.onStop = time.Now(), nil
	keep := c.reusable && !owner.closed && owner.wants(c)
	if keep {
		owner.idle = append(owner.idle, c)
	}
	owner.mu.Unlock()
	if !keep {
		c.drop()
	}
}

// wants needs mu.
func (c *connections) wants(conn *Conn) bool {
	if conn.port == api.Port {
		count := 0
		for _, idle := range c.idle {
			if idle.port == api.Port {
				count++
			}
		}
		return count < maxIdleToEnvd
	}
	s, now := c.service(conn.port), conn.idleSince
	s.exchanges, s.usedAt = s.exchanges+1, now
	switch {
	case len(c.idle) >= maxIdle, c.capturing:
		return false
	case s.trial != nil && conn.madeAt.After(s.trial.idleSince) && s.trial.quiet():
		s.trial, s.keepsAlive = nil, true
	case !s.keepsAlive && s.exchanges >= busyAfter && now.Sub(s.triedAt) > trialInterval:
		s.trial, s.triedAt = conn, now
		time.AfterFunc(trialTime, func() { c.dropIdle(func(idle *Conn) bool { return idle == s.trial }) })
		return true
	}
	return s.keepsAlive
}

// service needs mu.
func (c *connections) service(port uint16) *service {
	if c.services[port] == nil {
		if c.services == nil {
			c.services = map[uint16]*service{}
		}
		c.services[port] = new(service)
	}
	if c.sweeper == nil {
		c.sweeper = time.AfterFunc(userIdleTime/2, c.sweep)
	}
	return c.services[port]
}

// sweep forgets the ports that have fallen quiet, since another server may be the next to listen.
func (c *connections) sweep() {
	now := time.Now()
	c.dropIdle(func(conn *Conn) bool { return conn.port != api.Port && !conn.fresh(now) })
	c.mu.Lock()
	defer c.mu.Unlock()
	for port, s := range c.services {
		if now.Sub(s.usedAt) >= userIdleTime {
			delete(c.services, port)
		}
	}
	if len(c.services) == 0 {
		c.sweeper = nil
	} else {
		c.sweeper.Reset(userIdleTime / 2)
	}
}

// keepNoneIdle is for a capture, until done. A restored server would wait for ever on an idle connection to a user's port.
func (c *connections) keepNoneIdle() (done func()) {
	set := func(capturing bool) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.capturing = capturing
	}
	set(true)
	c.dropIdle(func(conn *Conn) bool { return conn.port != api.Port })
	return func() { set(false) }
}

// dropIdle calls unwanted under mu.
func (c *connections) dropIdle(unwanted func(*Conn) bool) {
	var dropped []*Conn
	c.mu.Lock()
	c.idle = slices.DeleteFunc(c.idle, func(conn *Conn) bool {
		if !unwanted(conn) {
			return false
		}
		if s := c.services[conn.port]; s != nil && s.trial == conn {
			s.trial = nil
		}
		dropped = append(dropped, conn)
		return true
	})
	c.mu.Unlock()
	for _, conn := range dropped {
		conn.drop()
	}
}
