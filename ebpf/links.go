package ebpf

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"agentenv/envd/api"
)

// The functions of this file act on the calling thread's namespace.

// TapName is the tap's name in every slot's namespace.
const TapName = "tap0"

const linkPrefix = "aenv"

// linkName names the node's end of a slot's veth.
func linkName(addr netip.Addr) string { return fmt.Sprintf("%s%08x", linkPrefix, number(addr)) }

// linkAddr is the inverse of linkName. It is invalid for any other name.
func linkAddr(name string) netip.Addr {
	n, err := strconv.ParseUint(strings.TrimPrefix(name, linkPrefix), 16, 32)
	if addr := fromNumber(uint32(n)); err == nil && linkName(addr) == name {
		return addr
	}
	return netip.Addr{}
}

// linkGroup is the device group by which nftables knows a network's links.
func linkGroup(cidr netip.Prefix) uint32 { return number(cidr.Addr()) >> 1 } // iproute2 wants it positive

func addTap(addr netip.Addr, uid int) error {
	index := tapIndex(addr)
	if err := createTap(index, uid); err != nil {
		return err
	}
	tap := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: int(index)}}
	if err := netlink.LinkSetHardwareAddr(tap, api.GatewayMAC); err != nil {
		return err
	}
	return netlink.LinkSetUp(tap)
}

// createTap uses the ioctls because netlink.Tuntap cannot choose an index.
func createTap(index uint32, uid int) error {
	// A child forked now would hold the tap until its exec, and the VMM would find it busy.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open /dev/net/tun: %w", err)
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq(TapName)
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	if err := unix.IoctlSetPointerInt(fd, unix.TUNSETIFINDEX, int(index)); err != nil {
		return err
	}
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return err
	}
	if err := unix.IoctlSetInt(fd, unix.TUNSETOWNER, uid); err != nil {
		return err
	}
	return unix.IoctlSetInt(fd, unix.TUNSETPERSIST, 1)
}

// syncTap asks for the tap's state. Since Linux 6.8 that first applies a
// pending change of carrier.
func syncTap() error {
	tap, err := netlink.LinkByName(TapName)
	if err != nil {
		return err
	}
	if tap.Attrs().RawFlags&unix.IFF_LOWER_UP == 0 {
		return fmt.Errorf("no process has opened %s", TapName)
	}
	return nil
}

// addVeth joins this namespace to the node. The node's end has the gateway's
// MAC, so frames cross unchanged.
//
// The end that comes up first cannot transmit until a kernel worker has seen
// its carrier. That is this end, which transmits only the resets of open connections.
func addVeth(addr netip.Addr, node *os.File) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.Index, attrs.Flags = "veth0", int(vethIndex(addr)), net.FlagUp
	attrs.NumRxQueues, attrs.NumTxQueues = 1, 1 // not one per CPU
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = linkName(addr), api.GatewayMAC, netlink.NsFd(node.Fd())
	return netlink.LinkAdd(veth)
}

// routeToSlot configures the node's end of a slot's veth.
func routeToSlot(cidr netip.Prefix, addr netip.Addr) error {
	name := linkName(addr)
	veth, err := netlink.LinkByName(name)
	if err != nil {
		return fmt.Errorf("find %s: %w", name, err)
	}
	if err := disableIPv6(name); err != nil {
		return err
	}
	if err := netlink.LinkSetGroup(veth, int(linkGroup(cidr))); err != nil {
		return fmt.Errorf("set the group of %s: %w", name, err)
	}
	if err := netlink.LinkSetUp(veth); err != nil {
		return fmt.Errorf("bring up %s: %w", name, err)
	}
	// A permanent entry needs no ARP, and does not count towards the table's limit.
	index := veth.Attrs().Index
	neighbour := &netlink.Neigh{LinkIndex: index, IP: addr.AsSlice(), HardwareAddr: api.GuestMAC, State: netlink.NUD_PERMANENT}
	if err := netlink.NeighSet(neighbour); err != nil {
		return fmt.Errorf("add the neighbour on %s: %w", name, err)
	}
	route := &netlink.Route{
		Dst: ipNet(netip.PrefixFrom(addr, 32)), LinkIndex: index, Scope: netlink.SCOPE_LINK,
		Src: nodeAddr(cidr).AsSlice(), Protocol: routeProtocol,
	}
	if err := netlink.RouteAdd(route); err != nil {
		return fmt.Errorf("add the route through %s: %w", name, err)
	}
	return nil
}

func setUp(name string) error {
	return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: name}})
}

// deleteLink deletes a link, unless it has gone already.
func deleteLink(name string) error {
	l, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkDel(l)
	}
	if err == nil || errors.Is(err, unix.ENODEV) || errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil
	}
	return fmt.Errorf("delete %s: %w", name, err)
}

// disableIPv6 spares a link its addresses, routes, neighbours and solicitations.
func disableIPv6(name string) error {
	err := os.WriteFile("/proc/sys/net/ipv6/conf/"+name+"/disable_ipv6", []byte("1"), 0)
	if errors.Is(err, fs.ErrNotExist) { // the kernel has no IPv6
		return nil
	}
	return err
}
