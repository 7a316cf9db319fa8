package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/sock"
)

// stream is the rest of a connection, whose bytes are passed on unread: a
// tunnel, or a reply that is the last. Only a stream can take the fast path.
type stream struct {
	*exchange
	bothWays bool
	broken   atomic.Bool // a peer has reset its connection, or has been closed
}

// relayStream passes on what the guest sends, up to limit, and perhaps what the
// client does. It returns when the client's connection is fit only for closing.
func (x *exchange) relayStream(limit int64, bothWays bool) {
	s := &stream{exchange: x, bothWays: bothWays}
	x.server.counts.streams.Add(1)
	defer x.server.counts.streams.Add(-1)
	life, end := context.WithCancel(x.server.life)
	defer end()
	if x.guest.node == nil {
		x.guest.conn.OnStop(end)
	}
	_ = x.guest.SetLinger(0) // until finish; a pump reports a closed connection

	relayed := s.startRelay(limit)
	if flow := s.offer(life, relayed, limit != math.MaxInt64); flow != nil {
		s.stopWatching()
		s.interrupt()
		<-relayed
		s.carry(life, flow)
		return
	}
	select {
	case <-relayed:
	case <-life.Done():
	}
	select {
	case <-relayed:
		s.finish(life)
	default:
		s.cutShort()
		s.close()
		s.guest.Close()
		<-relayed
	}
}

// startRelay returns a channel that is closed when it has ended.
func (s *stream) startRelay(limit int64) <-chan struct{} {
	var (
		running atomic.Int32
		relayed = make(chan struct{})
	)
	start := func(to, from socket, early []byte, limit int64) {
		s.gate.enter() // the early bytes are in hand
		go func() {
			s.pump(to, from, early, limit)
			if running.Add(-1) == 0 {
				close(relayed)
			}
		}()
	}
	running.Store(1)
	s.gate.bulky = make(chan struct{}, 1)
	if s.bothWays {
		running.Add(1)
		start(s.guest.socket, s.conn, bytes.Clone(buffered(s.r)), math.MaxInt64)
		s.r, s.w = nil, nil // a tunnel may idle for days
	}
	early := buffered(s.replies)
	start(s.conn, s.guest.socket, bytes.Clone(early[:min(int64(len(early)), limit)]), limit)
	s.releaseReplies()
	return relayed
}

// pump relays one direction. It begins inside the gate.
func (s *stream) pump(to, from socket, early []byte, limit int64) {
	var readErr, writeErr error
	if len(early) > 0 {
		_, writeErr = to.Write(early)
	}
	s.gate.leave(0)
	if writeErr == nil {
		readErr, writeErr = s.copy(to, from, limit-int64(len(early)))
	}
	if !s.gate.enter() {
		return
	}
	defer s.gate.leave(0)
	switch {
	case writeErr != nil:
		// What the receiver sent before it went is still to be read, and the other
		// pump ends after that. EPIPE says that it had finished in good order.
		if !errors.Is(writeErr, unix.EPIPE) || !s.bothWays {
			s.broken.Store(true)
		}
	case errors.Is(readErr, os.ErrDeadlineExceeded): // the other pump has ended the stream
	case readErr == nil, errors.Is(readErr, io.EOF) && limit == math.MaxInt64:
		if s.bothWays && s.isClosed(from) {
			// A reset is reported once. If the other pump's write took it, this
			// is no orderly end, and that is known only when that pump has ended.
			_ = to.SetReadDeadline(longAgo)
		} else if !s.broken.Load() {
			_ = to.CloseWrite() // the other pump will hear of a failure
		}
	default:
		s.broken.Store(true)
		if s.bothWays {
			_ = to.SetReadDeadline(longAgo) // nobody is left to take what it sends
		}
	}
}

// isClosed reports whether one of the stream's connections can carry nothing more, either way.
func (s *stream) isClosed(end socket) bool {
	conn := s.tcp
	if end != s.conn {
		conn = s.guest.tcp()
	}
	info, err := tcpInfo(conn)
	return err != nil || info.State == unix.BPF_TCP_CLOSE
}

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

func (s *stream) copy(to, from socket, n int64) (readErr, writeErr error) {
	if to, from := plain(to), plain(from); to != nil && from != nil {
		_, readErr, writeErr = pour(to, from, n, &s.gate)
		return readErr, writeErr
	}
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	for n > 0 && readErr == nil && writeErr == nil {
		var size int
		if size, readErr = from.Read(buffer[:min(n, bufferSize)]); size > 0 {
			_, writeErr = to.Write(buffer[:size])
			n -= int64(size)
		}
	}
	return readErr, writeErr
}

// interrupt ends the pumps, which are waiting to read.
func (s *stream) interrupt() {
	_, _ = s.conn.SetReadDeadline(longAgo), s.guest.SetReadDeadline(longAgo) // closing has done as much
}

// finish prepares the close. That is a reset if the stream broke or anything is
// unread, and a reset discards what is on its way, so that is waited for.
func (s *stream) finish(life context.Context) {
	s.stopWatching()
	broken := s.broken.Load()
	if s.bothWays && !broken { // a pump may have left this undone
		s.within(drainTimeout)
		_ = s.guest.SetDeadline(time.Now().Add(drainTimeout))
		if errors.Is(errors.Join(s.conn.CloseWrite(), s.guest.CloseWrite()), os.ErrDeadlineExceeded) {
			broken = true
		}
	}
	for _, conn := range []*net.TCPConn{s.tcp, s.guest.tcp()} {
		if unread, _ := queued(conn, unix.SIOCINQ); broken || unread > 0 || conn == s.tcp && !s.bothWays {
			_ = awaitDelivery(life, conn) // the close comes either way
		}
	}
	if broken {
		s.cutShort()
	} else {
		_ = s.guest.SetLinger(-1) // it fails only if it is closed already
	}
}

func queued(conn *net.TCPConn, queue uint) (n int, err error) {
	err = sock.Control(conn, func(fd int) (err error) {
		n, err = unix.IoctlGetInt(fd, queue)
		return err
	})
	return n, err
}

// awaitDelivery waits until the peer has acknowledged everything, or has taken nothing for drainTimeout.
func awaitDelivery(ctx context.Context, conn *net.TCPConn) error {
	least, progress := math.MaxInt, time.Now()
	for pause := time.Millisecond; ctx.Err() == nil; pause = min(2*pause, 100*time.Millisecond) {
		left, _ := queued(conn, unix.SIOCOUTQ) // tcpInfo fails too
		if info, err := tcpInfo(conn); err != nil || left == 0 || info.State == unix.BPF_TCP_CLOSE {
			return err
		}
		if left < least {
			least, progress = left, time.Now()
		} else if time.Since(progress) > drainTimeout {
			return os.ErrDeadlineExceeded
		}
		time.Sleep(pause)
	}
	return ctx.Err()
}
