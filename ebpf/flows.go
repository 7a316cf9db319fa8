package ebpf

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"agentenv/ebpf/internal/namespace"
	"agentenv/envd/api"
)

// The programs reset a refused connection when a segment of it comes. One that
// is idle has none, and only its ends know the sequence numbers that a reset
// needs. So the guest is prodded with a stray acknowledgement, which TCP answers.

// flow is a TCP connection that a guest has opened.
type flow struct {
	port uint16 // the guest's
	peer netip.AddrPort
}

// What the netlink package lacks of conntrack's interface.
const (
	ctaFilter          = 25
	ctaFilterOrigFlags = 1
	filterBySource     = 1 << 0
	filterByProtocol   = 1 << 3
)

// markFlows lists the slot's connections, and lets each send a last reset should it be refused.
func (s *Slot) markFlows() ([]flow, error) {
	flows, err := namespace.Get(s.network.node, func() ([]flow, error) { return openFlows(s.addr) })
	if err != nil {
		return nil, fmt.Errorf("list the connections of %s: %w", s.addr, err)
	}
	wire := func(port uint16) uint16 { return binary.NativeEndian.Uint16(wirePort(port)) }
	for _, f := range flows {
		key := bpfFlow{SlotAddr: wireAddr(s.addr), PeerAddr: wireAddr(f.peer.Addr()), GuestPort: wire(f.port), PeerPort: wire(f.peer.Port())}
		if err := s.network.datapath.AenvEnding.Put(&key, uint8(1)); err != nil {
			return nil, err
		}
	}
	return flows, nil
}

// openFlows has the kernel pick one address's connections out of the whole node's.
func openFlows(from netip.Addr) (flows []flow, err error) {
	entries, err := consistent(func() ([][]byte, error) {
		request := nl.NewNetlinkRequest(int(netlink.ConntrackTable)<<8|nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
		request.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_INET, Version: nl.NFNETLINK_V0})
		tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
		tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil).AddRtAttr(nl.CTA_IP_V4_SRC, from.AsSlice())
		tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil).AddRtAttr(nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_TCP})
		filter := nl.NewRtAttr(unix.NLA_F_NESTED|ctaFilter, nil)
		filter.AddRtAttr(ctaFilterOrigFlags, native(filterBySource|filterByProtocol))
		request.AddData(tuple)
		request.AddData(filter)
		return request.Execute(unix.NETLINK_NETFILTER, 0)
	})
	for _, entry := range entries {
		entry = entry[nl.SizeofNfgenmsg:]
		var (
			state    = attribute(entry, nl.CTA_PROTOINFO, nl.CTA_PROTOINFO_TCP, nl.CTA_PROTOINFO_TCP_STATE)
			peer     = addrOf(attribute(entry, nl.CTA_TUPLE_ORIG, nl.CTA_TUPLE_IP, nl.CTA_IP_V4_DST))
			port     = attribute(entry, nl.CTA_TUPLE_ORIG, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_SRC_PORT)
			peerPort = attribute(entry, nl.CTA_TUPLE_ORIG, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_DST_PORT)
		)
		if len(state) == 1 && state[0] < nl.TCP_CONNTRACK_LAST_ACK && peer.Is4() && len(port) == 2 && len(peerPort) == 2 {
			flows = append(flows, flow{binary.BigEndian.Uint16(port), netip.AddrPortFrom(peer, binary.BigEndian.Uint16(peerPort))})
		}
	}
	return flows, err
}

// attribute descends through nested netlink attributes. It is nil if one is missing.
func attribute(data []byte, path ...uint16) []byte {
	for _, kind := range path {
		attrs, _ := nl.ParseRouteAttr(data)
		data = nil
		for _, a := range attrs {
			if a.Attr.Type&nl.NLA_TYPE_MASK == kind {
				data = a.Value
			}
		}
	}
	return data
}

// prod writes to the guest's link, past the programs.
func (s *Slot) prod(flows []flow) error {
	if len(flows) == 0 {
		return nil
	}
	return namespace.Do(s.ns, func() error {
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		for _, f := range flows {
			if err := unix.Sendto(fd, f.strayACK(), 0, &unix.SockaddrLinklayer{Ifindex: int(tapIndex(s.addr))}); err != nil {
				return err
			}
		}
		return nil
	})
}

// strayACK is a frame from the peer with no data, whose sequence numbers are zero.
func (f flow) strayACK() []byte {
	const headerLen, flagACK = 20, 0x10
	addrs := append(f.peer.Addr().AsSlice(), api.GuestAddr.Addr().AsSlice()...)
	ip := append([]byte{0x45, 0, 0, 2 * headerLen, 0, 0, 0, 0, 64, unix.IPPROTO_TCP, 0, 0}, addrs...)
	binary.BigEndian.PutUint16(ip[10:], checksum(ip))
	tcp := slices.Concat(wirePort(f.peer.Port()), wirePort(f.port), make([]byte, 8), []byte{headerLen / 4 << 4, flagACK}, make([]byte, 6))
	binary.BigEndian.PutUint16(tcp[16:], checksum(slices.Concat(addrs, []byte{0, unix.IPPROTO_TCP, 0, headerLen}, tcp)))
	return slices.Concat(api.GuestMAC, api.GatewayMAC, wirePort(unix.ETH_P_IP), ip, tcp)
}

// checksum is the internet's.
func checksum(data []byte) uint16 {
	var sum uint32
	for i, b := range data {
		sum += uint32(b) << (8 * (1 - i%2))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return ^uint16(sum)
}
