package proxy

import (
	"errors"
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"agentenv/sandbox/machine"
)

const (
	// boardAfter is how many brief exchanges in a row put a connection in a lane.
	boardAfter = 8
	// roomyLane is how many connections a lane takes before another is opened.
	roomyLane = 16
	// lanePatience is how long a lane waits for a request or a reply, give or take as much again.
	lanePatience = watchDelay / 2
)

// lanes serves busy connections in batches, a goroutine for many. That saves
// waking a goroutine for each message, and the read that finds nothing before it
// sleeps. A lane never blocks and decides nothing: at anything but a brief
// exchange, it gives the connection back to its own goroutine.
//
// Lock order: lanes.mu, then lane.mu. A lane holds its own while it works.
type lanes struct {
	mu   sync.Mutex
	open []*lane
}

type lane struct {
	poller  *os.File // a level-triggered epoll, which Go's own watches
	epoll   int
	tickets int // guarded by lanes.mu

	mu     sync.Mutex
	riders map[*rider]struct{}
	ends   map[int32]*end // by descriptor. A socket that is closed elsewhere stays until it is stale, or its number is used again
	now    time.Time      // of this batch
	desk   desk
}

// end is a socket that a lane watches.
type end struct {
	raw    syscall.RawConn
	fd     int32
	guest  *machine.Conn // nil for a client's
	rider  *rider        // whose it is. A guest's is nobody's between exchanges
	usedAt time.Time
}

// rider is a client that a lane has, while its goroutine waits for left.
type rider struct {
	*client
	own     end
	awaited *end // the guest that has its request, if any
	left    chan struct{}
}

// ride returns when c is its goroutine's again, and reports whether it may go on.
func (s *Server) ride(c *client) bool {
	if c.brief = 0; plain(c.conn) == nil || c.r.Buffered() > 0 {
		return true
	}
	l, err := s.lanes.takeTicket(s)
	if err != nil { // out of descriptors, most likely
		return true
	}
	defer s.lanes.giveBack(l)
	r := &rider{client: c, left: make(chan struct{})}
	r.own = end{raw: c.wires.fromClient.raw, rider: r}
	if l.board(r) {
		<-r.left
	}
	c.expectNext()
	_, _ = c.w.Write(c.unsent) // the flush reports it
	if c.unsent = nil; c.cut || c.w.Flush() != nil {
		c.cutShort()
		c.close()
	}
	return !c.cut
}

func (ls *lanes) takeTicket(s *Server) (*lane, error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	var emptiest *lane
	for _, l := range ls.open {
		if emptiest == nil || l.tickets < emptiest.tickets {
			emptiest = l
		}
	}
	if emptiest == nil || emptiest.tickets >= roomyLane && len(ls.open) < runtime.GOMAXPROCS(0) {
		var err error
		if emptiest, err = openLane(s); err != nil {
			return nil, err
		}
		ls.open = append(ls.open, emptiest)
	}
	emptiest.tickets++
	return emptiest, nil
}

func (ls *lanes) giveBack(l *lane) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if l.tickets--; l.tickets == 0 {
		ls.open = slices.DeleteFunc(ls.open, func(other *lane) bool { return other == l })
		l.poller.Close()
	}
}

func openLane(s *Server) (*lane, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	err = unix.SetNonblock(fd, true)
	l := &lane{poller: os.NewFile(uintptr(fd), "lane"), epoll: fd, riders: map[*rider]struct{}{}, ends: map[int32]*end{}}
	raw, rawErr := l.poller.SyscallConn()
	if err = errors.Join(err, rawErr, l.poller.SetDeadline(time.Now().Add(lanePatience))); err != nil {
		return nil, errors.Join(err, l.poller.Close())
	}
	l.desk.init(s.sandboxes)
	s.handlers.Go(func() { l.run(raw) })
	return l, nil
}

// run ends when the poller is closed.
func (l *lane) run(poller syscall.RawConn) {
	for {
		switch err := poller.Read(l.serveBatch); {
		case err == nil:
			runtime.Gosched()
		case errors.Is(err, os.ErrDeadlineExceeded):
			l.sweep()
			_ = l.poller.SetDeadline(time.Now().Add(lanePatience)) // the read reports that it is closed
		default:
			clear(l.ends) // a guest's connection remembers its last desk, which would keep other machines in memory
			return
		}
	}
}

func (l *lane) board(r *rider) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.now = time.Now(); !l.watch(&r.own) {
		return false
	}
	l.riders[r] = struct{}{}
	return true
}

// control does nothing to a socket that has been closed, whose number may be another's.
func (l *lane) control(op int, e *end) (err error) {
	if closed := e.raw.Control(func(fd uintptr) {
		e.fd = int32(fd)
		err = unix.EpollCtl(l.epoll, op, int(fd), &unix.EpollEvent{Events: unix.EPOLLIN, Fd: e.fd})
	}); closed != nil {
		return closed
	}
	return err
}

// watch and unwatch need mu, and a rider, which keeps the epoll open.
func (l *lane) watch(e *end) bool {
	if l.control(unix.EPOLL_CTL_ADD, e) != nil {
		return false
	}
	l.ends[e.fd], e.usedAt = e, l.now
	return true
}

func (l *lane) unwatch(e *end) {
	if l.ends[e.fd] == e {
		_ = l.control(unix.EPOLL_CTL_DEL, e) // closing has done as much
		delete(l.ends, e.fd)
	}
}

// dismiss needs mu.
func (l *lane) dismiss(r *rider) {
	if r.awaited != nil {
		l.unwatch(r.awaited)
	}
	l.unwatch(&r.own)
	delete(l.riders, r)
	close(r.left)
}

// sweep ends what has fallen quiet, and so also what has been closed elsewhere.
func (l *lane) sweep() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.riders) == 0 {
		return
	}
	stale := time.Now().Add(-lanePatience)
	for _, e := range l.ends {
		if e.rider == nil && e.usedAt.Before(stale) {
			l.unwatch(e)
		}
	}
	for r := range l.riders {
		if r.own.usedAt.Before(stale) {
			l.dismiss(r)
		}
	}
}

// serveBatch reports whether more may be ready. If not, whatever arrives next wakes Go's poller.
func (l *lane) serveBatch(epoll uintptr) (more bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var events [128]unix.EpollEvent
	// It does not wait, and the kernel uses the array during the call alone.
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, epoll, uintptr(unsafe.Pointer(&events)), uintptr(len(events)), 0, 0, 0)
	if errno != 0 {
		return true
	}
	l.now = time.Now()
	for _, event := range events[:n] {
		if e := l.ends[event.Fd]; e != nil {
			l.serve(e)
		}
	}
	return int(n) == len(events)
}

func (l *lane) serve(e *end) {
	r, stays := e.rider, false
	if r == nil { // it has hung up, or is in use elsewhere
		l.unwatch(e)
		return
	}
	defer func() {
		if fault := recover(); fault != nil {
			slog.Error("a request panicked", "panic", fault, "stack", string(debug.Stack()))
			r.cutShort()
		}
		if !stays {
			l.dismiss(r)
		}
	}()
	r.own.usedAt, e.usedAt = l.now, l.now
	switch {
	case e.guest != nil:
		stays = l.desk.passReply(r.client)
	case r.awaited == nil:
		stays = l.desk.passRequest(r.client) && (!r.begun.sent || l.await(r))
	}
	if e.guest != nil && !r.begun.sent {
		r.awaited, e.rider = nil, nil
	}
}

// await watches the guest that has just been sent r's request.
func (l *lane) await(r *rider) bool {
	conn := r.line.conn
	e := l.ends[l.desk.wire.fd]
	if e == nil || e.guest != conn {
		raw, _ := conn.SyscallConn() // it never fails
		if e = (&end{raw: raw, guest: conn}); !l.watch(e) {
			return false
		}
	}
	r.awaited, e.rider = e, r
	return true
}
