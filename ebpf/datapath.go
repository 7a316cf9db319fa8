package ebpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"unsafe"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"agentenv/envd/api"
	"agentenv/internal/undo"
)

//go:generate go tool bpf2go -target bpfel -type counters -type reason -type direction -type version -type action bpf bpf/datapath.c -- -Wall -Werror -I/usr/include/x86_64-linux-gnu

var sharedRange = netip.MustParsePrefix("100.64.0.0/10") // carrier-grade NAT

// privateRanges are the destinations that only the operator can open. The
// documentation ranges are left out, for test hosts.
var privateRanges = []netip.Prefix{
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
type datapath struct {
	bpfObjects
	policies []bpfPolicy // the map's own memory
	teardown undo.Stack
}

func loadDatapath(cidr netip.Prefix, dns dnsPorts, opened []OpenRange) (_ *datapath, err error) {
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
		vars.NodeAddr.Set(wireAddr(nodeAddr(cidr))),
		vars.RangeAddr.Set(wireAddr(cidr.Addr())),
		vars.RangeMask.Set(wireMask(cidr)),
		vars.OpenedCount.Set(uint32(len(opened))),
		vars.DnsUdpPort.Set(wirePort(dns.udp)),
		vars.DnsTcpPort.Set(wirePort(dns.tcp)),
	)
	if err != nil {
		return nil, err
	}
	fill := func(name string, key, value any) {
		spec.Maps[name].Contents = append(spec.Maps[name].Contents, cilium.MapKV{Key: key, Value: value})
	}
	for _, r := range privateRanges {
		fill(bpfMapAenvPrivate, bpfPrefix{Bits: uint32(r.Bits()), Addr: wireAddr(r.Addr())}, uint8(1))
	}
	for i, r := range opened {
		fill(bpfMapAenvOpened, uint32(i), bpfOpened{Addr: wireAddr(r.Prefix.Addr()), Mask: wireMask(r.Prefix), FirstPort: r.FirstPort, LastPort: r.LastPort})
	}

	d := new(datapath)
	defer d.teardown.OnError(&err)
	if err := spec.LoadAndAssign(&d.bpfObjects, nil); err != nil {
		return nil, fmt.Errorf("load the eBPF programs: %w", err)
	}
	d.teardown.Push(d.bpfObjects.Close)
	return d, d.mapPolicies()
}

// mapPolicies lets a policy be changed by an atomic store. An update by system call is a copy, which a program may see half done.
func (d *datapath) mapPolicies() error {
	count := int(d.AenvPolicies.MaxEntries())
	memory, err := unix.Mmap(d.AenvPolicies.FD(), 0, count*int(unsafe.Sizeof(bpfPolicy{})), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map the policies: %w", err)
	}
	d.teardown.Push(func() error { return unix.Munmap(memory) })
	// The kernel spaces values by multiples of 8 bytes, which bpfPolicy's size is.
	d.policies = unsafe.Slice((*bpfPolicy)(unsafe.Pointer(&memory[0])), count)
	return nil
}

// Close must come after every slot's.
func (d *datapath) Close() error { return d.teardown.Run() }

func (d *datapath) pin(in pins) error {
	var errs []error
	for name, program := range map[string]*cilium.Program{bpfProgAenvFromGuest: d.AenvFromGuest, bpfProgAenvToGuest: d.AenvToGuest} {
		errs = append(errs, in.pin(program, pinnedPrograms, name))
	}
	for name, m := range map[string]*cilium.Map{
		bpfMapAenvSlots: d.AenvSlots, bpfMapAenvTotals: d.AenvTotals, bpfMapAenvPolicies: d.AenvPolicies, bpfMapAenvRules: d.AenvRules,
		bpfMapAenvPrivate: d.AenvPrivate, bpfMapAenvOpened: d.AenvOpened, bpfMapAenvEnding: d.AenvEnding,
	} {
		errs = append(errs, in.pin(m, pinnedMaps, name))
	}
	return errors.Join(errs...)
}

// slotNumber is what a slot's policy and rules are kept under.
func slotNumber(addr netip.Addr) uint16 { return uint16(number(addr)) }

// tapIndex is the interface index of a slot's tap, and the slot's key in the
// maps. A program sees only the index, so no two slots share one, though each
// has its own namespace. Low indexes are left to the kernel's own devices.
func tapIndex(addr netip.Addr) uint32 { return 256 + 2*uint32(slotNumber(addr)) }

func vethIndex(addr netip.Addr) uint32 { return tapIndex(addr) + 1 }

// add gives addr its state, with the counters at zero.
func (d *datapath) add(addr netip.Addr) error {
	return d.AenvSlots.Put(tapIndex(addr), bpfSlot{Addr: wireAddr(addr)})
}

func (d *datapath) remove(addr netip.Addr) error { return d.AenvSlots.Delete(tapIndex(addr)) }

// hook is where one of a slot's programs goes.
type hook struct {
	pin     string
	index   uint32
	program *cilium.Program
}

func (d *datapath) hooks(addr netip.Addr) []hook {
	names := linkPins(addr)
	return []hook{{names[0], tapIndex(addr), d.AenvFromGuest}, {names[1], vethIndex(addr), d.AenvToGuest}}
}

// attach puts the programs on the links of addr's namespace, which the thread is in.
func (d *datapath) attach(addr netip.Addr, in pins, teardown *undo.Stack) error {
	for _, h := range d.hooks(addr) {
		l, err := link.AttachTCX(link.TCXOptions{Interface: int(h.index), Program: h.program, Attach: cilium.AttachTCXIngress})
		if err != nil {
			return fmt.Errorf("attach a tcx program: %w", err)
		}
		teardown.Push(func() error { return release(l) })
		if err := in.pin(l, pinnedLinks, h.pin); err != nil {
			return err
		}
	}
	return nil
}

// reattach puts the programs in place of those on addr's pinned links, each in one step.
func (d *datapath) reattach(addr netip.Addr, in pins, teardown *undo.Stack) error {
	if in == "" {
		return errors.New("nothing is pinned")
	}
	for _, h := range d.hooks(addr) {
		l, err := link.LoadPinnedLink(in.path(pinnedLinks, h.pin), nil)
		if err != nil {
			return err
		}
		teardown.Push(func() error { return release(l) })
		if err := l.Update(h.program); err != nil {
			return fmt.Errorf("replace a tcx program: %w", err)
		}
	}
	return nil
}

// release detaches first, since a pin lets go of its link late.
func release(l link.Link) error { return errors.Join(l.Detach(), l.Unpin(), l.Close()) }

// wireAddr is the integer whose bytes in memory are addr in network order.
func wireAddr(addr netip.Addr) uint32 { return binary.NativeEndian.Uint32(addr.AsSlice()) }

func fromWire(n uint32) netip.Addr {
	return netip.AddrFrom4([4]byte(binary.NativeEndian.AppendUint32(nil, n)))
}

func wireMask(p netip.Prefix) uint32 { return binary.NativeEndian.Uint32(ipNet(p).Mask) }

func wirePort(port uint16) []byte { return binary.BigEndian.AppendUint16(nil, port) }
