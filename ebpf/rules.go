package ebpf

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A clause is a match or an action in an nftables rule. Each uses register 1.
type clause = []expr.Any

func rule(clauses ...clause) []expr.Any { return slices.Concat(clauses...) }

const (
	is    = expr.CmpOpEq
	isNot = expr.CmpOpNeq

	sourceOffset      = 12 // in the IP header
	destinationOffset = 16

	flagSYN, flagRST = 0x02, 0x04

	statusDNAT = 1 << 5 // IPS_DST_NAT
)

var (
	accept     = clause{&expr.Verdict{Kind: expr.VerdictAccept}}
	drop       = clause{&expr.Verdict{Kind: expr.VerdictDrop}}
	reset      = clause{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}}
	prohibit   = clause{&expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: 13}} // administratively prohibited
	masquerade = clause{&expr.Masq{}}

	// clampMSS lowers a SYN's maximum segment size to what the route carries.
	clampMSS = clause{
		&expr.Rt{Register: 1, Key: expr.RtTCPMSS},
		&expr.Byteorder{SourceRegister: 1, DestRegister: 1, Op: expr.ByteorderHton, Len: 2, Size: 2},
		&expr.Exthdr{SourceRegister: 1, Op: expr.ExthdrOpTcpopt, Type: 2, Offset: 2, Len: 2},
	}

	ipv4        = meta(expr.MetaKeyNFPROTO, is, []byte{unix.NFPROTO_IPV4})
	tcp         = meta(expr.MetaKeyL4PROTO, is, []byte{unix.IPPROTO_TCP})
	udp         = meta(expr.MetaKeyL4PROTO, is, []byte{unix.IPPROTO_UDP})
	notLoopback = meta(expr.MetaKeyIIF, isNot, native(1))

	opening   = tcpFlags(flagSYN, flagSYN)
	midstream = tcpFlags(flagSYN|flagRST, 0)
	resetting = tcpFlags(flagSYN|flagRST, flagRST)

	known      = conntrack(expr.CtKeySTATE, expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)
	invalid    = conntrack(expr.CtKeySTATE, expr.CtStateBitINVALID)
	redirected = conntrack(expr.CtKeySTATUS, statusDNAT)
)

func native(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

func compare(op expr.CmpOp, data []byte) expr.Any { return &expr.Cmp{Register: 1, Op: op, Data: data} }

func mask(bits []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(bits)), Mask: bits, Xor: make([]byte, len(bits))}
}

func load(base expr.PayloadBase, offset, size uint32) expr.Any {
	return &expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: size}
}

func meta(key expr.MetaKey, op expr.CmpOp, value []byte) clause {
	return clause{&expr.Meta{Register: 1, Key: key}, compare(op, value)}
}

// conntrack matches when any of the bits is set.
func conntrack(key expr.CtKey, bits uint32) clause {
	return clause{&expr.Ct{Register: 1, Key: key}, mask(native(bits)), compare(isNot, native(0))}
}

func addressIn(offset uint32, p netip.Prefix) clause {
	return clause{load(expr.PayloadBaseNetworkHeader, offset, 4), mask(ipNet(p).Mask), compare(is, p.Addr().AsSlice())}
}

// madeTo matches by the address that a connection's first packet had. It matches no invalid packet.
func madeTo(addr netip.Addr) clause {
	return clause{&expr.Ct{Register: 1, Key: expr.CtKeyDST}, compare(is, addr.AsSlice())}
}

func madeToPorts(first, last uint16) clause {
	return clause{&expr.Ct{Register: 1, Key: expr.CtKeyPROTODST}, compare(expr.CmpOpGte, wirePort(first)), compare(expr.CmpOpLte, wirePort(last))}
}

func toPort(port uint16) clause {
	return clause{load(expr.PayloadBaseTransportHeader, 2, 2), compare(is, wirePort(port))}
}

// tcpFlags matches the segments that have, of the flags in among, just those in set.
func tcpFlags(among, set byte) clause {
	return rule(tcp, clause{load(expr.PayloadBaseTransportHeader, 13, 1), mask([]byte{among}), compare(is, []byte{set})})
}
