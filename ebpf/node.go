package ebpf

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// The functions of this file act on the calling thread's namespace.

// routeProtocol marks our routes. The kernel gives the number no meaning.
const routeProtocol netlink.RouteProtocol = 0xae

// nodeAddr is the node's own address in cidr, which guests see as the gateway.
func nodeAddr(cidr netip.Prefix) netip.Addr { return cidr.Addr().Next() }

// claimRange takes the lock on cidr. An abstract socket belongs to a network
// namespace, as the range does, and is released when its process dies.
func claimRange(cidr netip.Prefix) (io.Closer, error) {
	claim, err := net.ListenPacket("unixgram", "@aenv/network/"+cidr.String())
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, errors.New("another running server holds this range; stop it or choose another range")
	}
	return claim, err
}

// checkOverlap refuses a range that the node already routes somewhere.
func checkOverlap(cidr netip.Prefix) error {
	routes, err := allRoutes()
	if err != nil {
		return err
	}
	for _, r := range routes {
		// Anything wider than a /8 is a default route, or a VPN's part of one.
		if dst := prefixOf(r.Dst); dst.Bits() >= 8 && dst.Overlaps(cidr) {
			owner := "the host's route to"
			if r.Protocol == routeProtocol {
				owner = "another server's route to"
			}
			return fmt.Errorf("it overlaps %s %s; choose another range", owner, dst)
		}
	}
	return nil
}

// addRoutes makes the node's address local, and the addresses that no slot has
// unreachable, so that they never follow the default route. A route, unlike an
// address on a link, is not picked up by programs looking for the host's address.
func addRoutes(cidr netip.Prefix) error {
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	local := localRoute(cidr)
	local.LinkIndex = lo.Attrs().Index
	for _, r := range []netlink.Route{{Type: unix.RTN_UNREACHABLE, Dst: ipNet(cidr), Protocol: routeProtocol}, local} {
		if err := netlink.RouteAdd(&r); err != nil {
			return fmt.Errorf("add the route to %s: %w", r.Dst, err)
		}
	}
	return nil
}

func localRoute(cidr netip.Prefix) netlink.Route {
	return netlink.Route{
		Type: unix.RTN_LOCAL, Dst: ipNet(netip.PrefixFrom(nodeAddr(cidr), 32)),
		Table: unix.RT_TABLE_LOCAL, Scope: netlink.SCOPE_HOST, Protocol: routeProtocol,
	}
}

func enableForwarding() error {
	const path = "/proc/sys/net/ipv4/ip_forward"
	if now, err := os.ReadFile(path); err == nil && bytes.HasPrefix(now, []byte("1")) {
		return nil
	}
	if err := os.WriteFile(path, []byte("1"), 0); err != nil {
		return fmt.Errorf("turn on IP forwarding: %w", err)
	}
	return nil
}

// ownRoute finds cidr's unreachable route, which comes first and goes last. Without it
// nothing here is ours, and what lies in cidr may be a running server's, with a wider range.
func ownRoute(cidr netip.Prefix) (*netlink.Route, error) {
	routes, err := allRoutes()
	for _, r := range routes {
		if r.Protocol == routeProtocol && r.Type == unix.RTN_UNREACHABLE && prefixOf(r.Dst) == cidr {
			return &r, nil
		}
	}
	return nil, err
}

// sweep removes everything that a network on cidr puts on the node, but what the
// slots of keep need. The caller holds the claim. The table outlasts the links that it guards.
func sweep(cidr netip.Prefix, keep []netip.Addr) error {
	ours, err := ownRoute(cidr)
	if err != nil {
		return err
	}
	if ours == nil {
		return errors.Join(deleteExemptions(cidr), deleteTable(cidr))
	}
	kept := setOf(keep)
	stale := func(addr netip.Addr) bool { return cidr.Contains(addr) && !kept[addr] }
	links, err := consistent(netlink.LinkList)
	if err != nil {
		return fmt.Errorf("list links: %w", err)
	}
	for _, l := range links {
		if name := l.Attrs().Name; stale(linkAddr(name)) {
			if err := deleteLink(name); err != nil {
				return err
			}
		}
	}
	if len(keep) > 0 {
		return forgetFlows(stale)
	}
	if err := errors.Join(deleteExemptions(cidr), deleteTable(cidr), forgetFlows(stale), deleteRoute(localRoute(cidr))); err != nil {
		return err
	}
	return deleteRoute(*ours)
}

func deleteRoute(r netlink.Route) error {
	if err := netlink.RouteDel(&r); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("delete the route to %s: %w", r.Dst, err)
	}
	return nil
}

// forgetFlows deletes the conntrack entries that involve a stale address.
func forgetFlows(stale func(netip.Addr) bool) error {
	_, err := consistent(func() (uint, error) {
		return netlink.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, flowFilter(stale))
	})
	if err != nil {
		return fmt.Errorf("delete conntrack entries: %w", err)
	}
	return nil
}

type flowFilter func(netip.Addr) bool

func (stale flowFilter) MatchConntrackFlow(f *netlink.ConntrackFlow) bool {
	return stale(addrOf(f.Forward.SrcIP)) || stale(addrOf(f.Reverse.SrcIP))
}

func allRoutes() ([]netlink.Route, error) {
	routes, err := consistent(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(unix.AF_INET, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	})
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	return routes, nil
}

// consistent repeats a netlink dump that a concurrent change has spoilt.
func consistent[T any](dump func() (T, error)) (result T, err error) {
	for range 100 {
		if result, err = dump(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return result, err
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), 32)}
}

func prefixOf(n *net.IPNet) netip.Prefix {
	if n == nil {
		return netip.Prefix{}
	}
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(addrOf(n.IP), bits)
}

func addrOf(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}
