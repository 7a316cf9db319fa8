package ebpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"agentenv/envd/api"
	"agentenv/internal/undo"
)

//go:generate go tool bpf2go -target bpfel -type counters bpf bpf/datapath.c -- -Wall -Werror -I/usr/include/x86_64-linux-gnu

var sharedRange = netip.MustParsePrefix("100.64.0.0/10") // carrier-grade NAT

// deniedRanges are the destinations that no guest may send to. The
// documentation ranges are left open for test hosts.
var deniedRanges = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/8"), // this network
	netip.MustParsePrefix("10.0.0.0/8"),
	sharedRange,
	netip.MustParsePrefix("127.0.0.0/8"),
	netip.MustParsePrefix("168.63.129.16/32"), // Azure's host services
	netip.MustParsePrefix("169.254.0.0/16"),   // link-local, with the clouds' metadata
	netip.MustParsePrefix("172.16.0.0/12"),
	netip.MustParsePrefix("192.0.0.0/24"),   // protocol assignments
	netip.MustParsePrefix("192.88.99.0/24"), // 6to4 relays
	netip.MustParsePrefix("192.168.0.0/16"),
	netip.MustParsePrefix("198.18.0.0/15"), // benchmarking
	netip.MustParsePrefix("224.0.0.0/4"),   // multicast
	netip.MustParsePrefix("240.0.0.0/4"),   // reserved, and broadcast
}

// datapath is the loaded programs and their maps.
type datapath struct{ bpfObjects }

func loadDatapath(node netip.Addr, dns dnsPorts) (*datapath, error) {
	spec, err := loadBpf()
	if err != nil {
		return nil, err
	}
	var vars bpfVariableSpecs
	if err := spec.Assign(&vars); err != nil {
		return nil, err
	}
	err = errors.Join(
		vars.GuestAddr.Set(wireAddr(api.GuestAddr.Addr())),
		vars.GatewayAddr.Set(wireAddr(api.GatewayAddr)),
		vars.GatewayMac.Set([]byte(api.GatewayMAC)),
		vars.NodeAddr.Set(wireAddr(node)),
		vars.DnsUdpPort.Set(wirePort(dns.udp)),
		vars.DnsTcpPort.Set(wirePort(dns.tcp)),
	)
	if err != nil {
		return nil, err
	}
	denied := spec.Maps["denied"]
	for _, r := range deniedRanges {
		key := bpfPrefix{Bits: uint32(r.Bits()), Addr: wireAddr(r.Addr())}
		denied.Contents = append(denied.Contents, cilium.MapKV{Key: key, Value: uint8(1)})
	}
	var d datapath
	if err := spec.LoadAndAssign(&d.bpfObjects, nil); err != nil {
		return nil, fmt.Errorf("load the eBPF programs: %w", err)
	}
	return &d, nil
}

// tapIndex is the interface index of a slot's tap, and the slot's key in the
// maps. A program sees only the index, so no two slots share one, though each
// has its own namespace. Low indexes are left to the kernel's own devices.
func tapIndex(addr netip.Addr) uint32 { return 256 + 2*(number(addr)&0xffff) }

func vethIndex(addr netip.Addr) uint32 { return tapIndex(addr) + 1 }

// add gives addr its state, with the counters at zero.
func (d *datapath) add(addr netip.Addr) error {
	return d.Slots.Put(tapIndex(addr), bpfSlot{Addr: wireAddr(addr)})
}

func (d *datapath) remove(addr netip.Addr) error { return d.Slots.Delete(tapIndex(addr)) }

// attach puts the programs on the links of addr's namespace, which the thread is in.
func (d *datapath) attach(addr netip.Addr, teardown *undo.Stack) error {
	for index, program := range map[uint32]*cilium.Program{tapIndex(addr): d.FromGuest, vethIndex(addr): d.ToGuest} {
		l, err := link.AttachTCX(link.TCXOptions{Interface: int(index), Program: program, Attach: cilium.AttachTCXIngress})
		if err != nil {
			return fmt.Errorf("attach a tcx program: %w", err)
		}
		teardown.Push(l.Close)
	}
	return nil
}

func (d *datapath) stats(addr netip.Addr) (Stats, error) {
	var s bpfSlot
	if err := d.Slots.Lookup(tapIndex(addr), &s); err != nil {
		return Stats{}, err
	}
	counters := func(c bpfCounters) Counters { return Counters{Bytes: c.Bytes, Packets: c.Packets, Drops: c.Drops} }
	return Stats{Sent: counters(s.Sent), Received: counters(s.Received)}, nil
}

// wireAddr is the integer whose bytes in memory are addr in network order.
func wireAddr(addr netip.Addr) uint32 { return binary.NativeEndian.Uint32(addr.AsSlice()) }

func wirePort(port uint16) []byte { return binary.BigEndian.AppendUint16(nil, port) }
