package steer

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"agentenv/internal/sock"
)

// From linux/tcp.h.
const (
	optionTimestamps = 1
	optionSACK       = 2
	optionScale      = 4

	recvQueue = 1
	sendQueue = 2
)

// socket is one of the node's two connections.
type socket struct{ *net.TCPConn }

func (s socket) control(do func(fd int) error) error { return sock.Control(s.TCPConn, do) }

// terms are what a connection's handshake settled.
type terms struct {
	peer, node           netip.AddrPort
	options              uint8
	peerScale, nodeScale uint8
	takes, gets          uint32 // the largest segment that the peer takes, and that it may send
	rttMicros            uint32
}

func (s socket) terms() (t terms, err error) {
	unmap := func(a net.Addr) netip.AddrPort {
		at := a.(*net.TCPAddr).AddrPort()
		return netip.AddrPortFrom(at.Addr().Unmap(), at.Port())
	}
	if t.peer, t.node = unmap(s.RemoteAddr()), unmap(s.LocalAddr()); !t.peer.Addr().Is4() {
		return t, unsuitable("a peer is not IPv4")
	}
	err = s.control(func(fd int) error {
		if protocol, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL); err != nil || protocol != unix.IPPROTO_TCP {
			return unsuitable("a connection is not plain TCP")
		}
		info, err := established(fd)
		if err != nil {
			return err
		}
		if info.Options&^(optionTimestamps|optionSACK|optionScale) != 0 {
			return unsuitable("a connection uses ECN or another extension")
		}
		// The scales are the bit fields after Options, which unix.TCPInfo leaves as padding.
		scales := *(*uint8)(unsafe.Add(unsafe.Pointer(&info.Options), 1))
		t.options, t.peerScale, t.nodeScale = info.Options&^optionScale, scales&15, scales>>4
		t.takes, t.gets, t.rttMicros = info.Snd_mss, info.Advmss, info.Rtt
		return nil
	})
	return t, err
}

func (t terms) tuple(link uint32) bpfTuple {
	addr := func(a netip.AddrPort) uint32 { return binary.NativeEndian.Uint32(a.Addr().AsSlice()) }
	port := func(a netip.AddrPort) uint16 {
		return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, a.Port()))
	}
	return bpfTuple{Ifindex: link, PeerAddr: addr(t.peer), NodeAddr: addr(t.node), PeerPort: port(t.peer), NodePort: port(t.node)}
}

func established(fd int) (*unix.TCPInfo, error) {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err == nil && info.State != unix.BPF_TCP_ESTABLISHED {
		err = unsuitable("a connection has begun to close")
	}
	return info, err
}

// backlog counts the bytes that are unread, and those that the peer has yet to acknowledge.
func (s socket) backlog() (n int, err error) {
	err = s.control(func(fd int) error {
		unread, inErr := unix.IoctlGetInt(fd, unix.SIOCINQ)
		unacknowledged, outErr := unix.IoctlGetInt(fd, unix.SIOCOUTQ)
		n = unread + unacknowledged
		_, err := established(fd) // last, since a FIN is no byte
		return errors.Join(inErr, outErr, err)
	})
	return n, err
}

// inRepair calls do with the socket in repair mode, in which nothing else may read or write it.
func (s socket) inRepair(leave int, do func(fd int) error) error {
	return s.control(func(fd int) error {
		if err := unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_ON); err != nil {
			return err
		}
		return errors.Join(do(fd), unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_REPAIR, leave),
			// Repair clears this, and the socket's remains would keep the next server off its port.
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	})
}

// probe has the socket send an empty segment from just before its next byte, as it does on leaving repair.
func (s socket) probe() error {
	return s.inRepair(unix.TCP_REPAIR_OFF, func(int) error { return nil })
}

// cut is where a socket stands.
type cut struct{ recvNext, sendNext, clock uint32 }

// cut is for a socket that has nothing to send. In repair it would only pretend to.
func (s socket) cut() (c cut, err error) {
	err = s.inRepair(unix.TCP_REPAIR_OFF_NO_WP, func(fd int) (err error) {
		get := func(option int) uint32 {
			value, getErr := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, option)
			err = errors.Join(err, getErr)
			return uint32(value)
		}
		next := func(queue int) uint32 {
			err = errors.Join(err, unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_REPAIR_QUEUE, queue))
			return get(unix.TCP_QUEUE_SEQ)
		}
		c.sendNext, c.recvNext = next(sendQueue), next(recvQueue)
		c.clock = get(unix.TCP_TIMESTAMP) | 1 // the kernel has a flag in that bit
		return err
	})
	return c, err
}

// reset ends the connection before it returns. Close leaves that to whoever has the descriptor last, perhaps a child.
func (s socket) reset() {
	_ = s.control(func(fd int) error { // it fails only if the socket is closed already
		nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
		// The kernel reads the address during the call alone.
		_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
		return nil
	})
}
