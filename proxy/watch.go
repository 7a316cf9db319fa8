package proxy

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/envd/api"
	"agentenv/internal/sock"
)

// watchDelay is the longest that a request goes unwatched. Most are answered sooner, and never cost a goroutine.
const watchDelay = 100 * time.Millisecond

// longAgo is a deadline that interrupts whoever is waiting.
var longAgo = time.Unix(1, 0)

// watch is a goroutine that tells the guest when the client leaves. Until it
// has been stopped, the client's reader and deadlines are its own.
type watch struct {
	begun   bool // it is running, or the alarm will start it
	running sync.WaitGroup
	left    bool // the client has sent all that it will; read after running

	mu       sync.Mutex
	stopping bool
}

// alarm starts the watch of whichever exchange is under way when it rings.
type alarm struct {
	timer   *time.Timer
	set     atomic.Bool
	pending atomic.Pointer[exchange]
}

func (a *alarm) ring() {
	a.set.Store(false)
	if x := a.pending.Swap(nil); x != nil {
		x.watchClient()
	}
}

func (x *exchange) beginWatch() {
	x.watch.begun, x.watch.stopping = true, false
	x.watch.running.Add(1)
}

func (x *exchange) watchSoon() {
	x.beginWatch()
	a := &x.alarm
	a.pending.Store(x)
	switch {
	case a.set.Swap(true):
	case a.timer == nil:
		a.timer = time.AfterFunc(watchDelay, a.ring)
	default:
		a.timer.Reset(watchDelay)
	}
}

func (x *exchange) watchNow() {
	if !x.watch.begun {
		x.beginWatch()
	} else if x.alarm.pending.Swap(nil) == nil {
		return
	}
	go x.watchClient()
}

// watchAfter watches once send has passed the request's body on. If that fails, the client has left.
func (x *exchange) watchAfter(send func() error) {
	x.beginWatch()
	go func() {
		if send() == nil {
			x.watchClient()
			return
		}
		defer x.watch.running.Done()
		x.watch.left = true
		x.guest.abandon()
	}()
}

// stopWatching reports whether the client has left. It may leave a read deadline that has passed.
func (x *exchange) stopWatching() (left bool) {
	w := &x.watch
	switch {
	case !w.begun:
	case x.alarm.pending.Swap(nil) != nil:
		w.running.Done()
	default:
		w.mu.Lock()
		w.stopping, x.idleFrom = true, time.Time{}
		_ = x.tcp.SetReadDeadline(longAgo) // a closed connection has ended the watch too
		w.mu.Unlock()
		w.running.Wait()
	}
	w.begun = false
	return w.left
}

func (x *exchange) watchClient() {
	w := &x.watch
	defer w.running.Done()
	w.mu.Lock()
	if !w.stopping {
		x.within(0)
	}
	w.mu.Unlock()

	err := x.awaitClient(func(state uint8) bool { return state != unix.BPF_TCP_ESTABLISHED })
	if err == nil {
		err = x.passEnd()
	}
	if err == nil { // it may still be listening
		if err = x.awaitClient(func(state uint8) bool { return state == unix.BPF_TCP_CLOSE }); err == nil {
			err = net.ErrClosed
		}
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, errSteered) {
		w.left = true
		x.guest.abandon()
	}
}

// awaitClient waits, without reading, for the client's connection to be in some state of TCP's.
func (x *exchange) awaitClient(reached func(state uint8) bool) error {
	raw, err := x.tcp.SyscallConn()
	if err != nil {
		return err
	}
	var failure error
	err = raw.Read(func(fd uintptr) bool {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		failure = errors.Join(err, x.server.life.Err())
		return failure != nil || reached(info.State)
	})
	return errors.Join(err, failure)
}

// passEnd tells the guest that the client has finished sending, unless there is
// more to read first. For envd that is a departure: it would take what is
// acknowledged from then on to have been delivered.
func (x *exchange) passEnd() error {
	if !x.gate.enter() {
		return errSteered
	}
	defer x.gate.leave(0)
	if info, err := tcpInfo(x.tcp); err != nil || info.State == unix.BPF_TCP_FIN_WAIT1 || info.State == unix.BPF_TCP_FIN_WAIT2 {
		return err // it is the reply that has ended
	}
	if _, err := x.r.Peek(1); !errors.Is(err, io.EOF) || x.to.port == api.Port {
		return err
	}
	x.watch.left = true
	_ = x.guest.CloseWrite() // the reply's reader will hear of a failure
	return nil
}

func tcpInfo(conn *net.TCPConn) (info *unix.TCPInfo, err error) {
	err = sock.Control(conn, func(fd int) (err error) {
		info, err = unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		return err
	})
	return info, err
}
