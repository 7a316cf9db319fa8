package ebpf

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"agentenv/envd/api"
)

// Builders of packets. They compute each checksum afresh, where the programs adjust it.

const (
	ethLen = 14
	ipLen  = 20

	flagFIN, flagACK = 0x01, 0x10

	icmpEchoReply, icmpUnreachable, icmpEcho, icmpTimeExceeded = 0, 3, 8, 11

	dontFragment, moreFragments = 0x4000, 0x2000
)

var (
	be       = binary.BigEndian
	guestEnd = netip.AddrPortFrom(api.GuestAddr.Addr(), 40000)
)

func ipPacket(from, to netip.Addr, protocol byte, fragment uint16, body []byte) []byte {
	p := slices.Concat([]byte{0x45, 0, 0, 0, 0, 0, 0, 0, 64, protocol, 0, 0}, from.AsSlice(), to.AsSlice(), body)
	be.PutUint16(p[2:], uint16(len(p)))
	be.PutUint16(p[6:], fragment)
	be.PutUint16(p[10:], checksum(p[:ipLen]))
	return p
}

// transport fills in the ports and the checksum of a TCP or UDP body.
func transport(from, to netip.AddrPort, protocol byte, body []byte, checkAt int) []byte {
	be.PutUint16(body, from.Port())
	be.PutUint16(body[2:], to.Port())
	pseudo := be.AppendUint16(slices.Concat(from.Addr().AsSlice(), to.Addr().AsSlice(), []byte{0, protocol}), uint16(len(body)))
	sum := checksum(append(pseudo, body...))
	if sum == 0 && protocol == unix.IPPROTO_UDP {
		sum = 0xffff
	}
	be.PutUint16(body[checkAt:], sum)
	return ipPacket(from.Addr(), to.Addr(), protocol, dontFragment, body)
}

type segment struct {
	from, to netip.AddrPort
	flags    byte
	seq, ack uint32
	data     []byte
}

func (s segment) packet() []byte {
	body := append(make([]byte, 20), s.data...)
	be.PutUint32(body[4:], s.seq)
	be.PutUint32(body[8:], s.ack)
	body[12], body[13] = 5<<4, s.flags
	return transport(s.from, s.to, unix.IPPROTO_TCP, body, 16)
}

func datagram(from, to netip.AddrPort, data []byte) []byte {
	body := append(make([]byte, 8), data...)
	be.PutUint16(body[4:], uint16(len(body)))
	return transport(from, to, unix.IPPROTO_UDP, body, 6)
}

func icmp(kind byte, data []byte) []byte {
	body := append([]byte{kind, 0, 0, 0, 0, 7, 0, 1}, data...)
	be.PutUint16(body[2:], checksum(body))
	return body
}

func icmpPacket(from, to netip.Addr, kind byte, data []byte) []byte {
	return ipPacket(from, to, unix.IPPROTO_ICMP, 0, icmp(kind, data))
}

// fragment cuts bytes start to end out of a packet's body.
func fragment(p []byte, start, end int) []byte {
	field := uint16(start / 8)
	if end < len(p)-ipLen {
		field |= moreFragments
	}
	return ipPacket(addrOf(p[12:16]), addrOf(p[16:20]), p[9], field, p[ipLen+start:ipLen+end])
}

// with returns a copy of p that has other bytes at an offset.
func with(p []byte, offset int, b ...byte) []byte {
	p = slices.Clone(p)
	copy(p[offset:], b)
	return p
}

func outbound(p []byte) []byte { return slices.Concat(api.GatewayMAC, api.GuestMAC, []byte{8, 0}, p) }

func inbound(p []byte) []byte { return slices.Concat(api.GuestMAC, api.GatewayMAC, []byte{8, 0}, p) }
