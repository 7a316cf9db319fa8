package proxy

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/ebpf/steer"
	"agentenv/internal/sock"
)

const (
	// largeReply is the stated length that repays a handover and the client's next connection.
	largeReply = 8 << 20
	// Any other stream is offered once it has carried bulkyAfter, or lasted for longAfter.
	bulkyAfter = 1 << 20
	longAfter  = time.Second
	// Each offer that finds a stream busy multiplies those by backOff.
	backOff   = 8
	maxOffers = 4

	// guestSegment is the most that a guest's link carries in a TCP segment.
	guestSegment = 1460
)

var errSteered = errors.New("the stream has taken the fast path")

// limitSegments keeps clients, on loopback above all, to segments that a guest can be given as they are.
func limitSegments(l *net.TCPListener) {
	err := sock.Control(l, func(fd int) error { return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_MAXSEG, guestSegment) })
	if err != nil {
		slog.Warn("tunnels from this machine will not take the fast path", "why", err)
	}
}

// gate is held for reading by whoever has a stream's bytes in hand or is using
// its sockets. Nobody waits for it but during a handover. A nil gate is always open.
type gate struct {
	sync.RWMutex
	steered bool

	untilBulky atomic.Int64
	bulky      chan struct{}
}

// enter fails once the stream is steered.
func (g *gate) enter() bool {
	if g == nil {
		return true
	}
	if g.RLock(); g.steered {
		g.RUnlock()
		return false
	}
	return true
}

func (g *gate) leave(moved int64) {
	if g == nil {
		return
	}
	g.RUnlock()
	if left := g.untilBulky.Add(-moved); left <= 0 && left+moved > 0 {
		select {
		case g.bulky <- struct{}{}:
		default:
		}
	}
}

func (x *exchange) maySteer() bool {
	return x.server.fastPath != nil && plain(x.conn) != nil && plain(x.guest.socket) != nil
}

// offer returns the stream's flow, or nil once it is clear that the relay will keep it.
func (s *stream) offer(life context.Context, relayed <-chan struct{}, large bool) *steer.Flow {
	if !s.maySteer() {
		return nil
	}
	bytes, age := int64(bulkyAfter), longAfter
	for offers := range maxOffers {
		if offers > 0 || !large {
			s.gate.untilBulky.Store(bytes)
			select {
			case <-s.gate.bulky:
			case <-time.After(age):
			case <-relayed:
				return nil
			case <-life.Done():
				return nil
			}
		}
		flow, err := s.server.fastPath.Steer(life, steer.Stream{Client: s.tcp, Guest: s.guest.conn.TCPConn, OneWay: !s.bothWays, Relay: &s.gate})
		s.server.counts.offered(err)
		if err == nil {
			s.gate.steered = true
			s.gate.Unlock()
			return flow
		}
		slog.Debug("a stream stays on the ordinary path", "sandbox", s.to.sandboxID, "port", s.to.port, "why", err)
		if !errors.Is(err, steer.ErrBusy) {
			break
		}
		bytes, age = bytes*backOff, age*backOff
	}
	return nil
}

// carry waits for a steered stream to end.
func (s *stream) carry(life context.Context, flow *steer.Flow) {
	s.server.counts.steered.Add(1)
	defer s.server.counts.steered.Add(-1)
	if err := flow.Wait(life); err != nil {
		slog.Warn("a steered stream's teardown failed", "sandbox", s.to.sandboxID, "error", err)
	}
}
