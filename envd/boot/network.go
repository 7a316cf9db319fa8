package boot

import (
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"agentenv/envd/api"
	"agentenv/envd/rootfs"
)

// nicName is what the kernel calls its first NIC. No udev runs to rename it.
const nicName = "eth0"

// setUpNetwork leaves the link silent until a program uses it: no IPv6
// discovery, and no ARP for the gateway.
func setUpNetwork() error {
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return fmt.Errorf("find lo: %w", err)
	}
	nic, err := netlink.LinkByName(nicName)
	if err != nil {
		return fmt.Errorf("find %s: %w", nicName, err)
	}
	if err := sysctl("net/ipv6/conf/"+nicName+"/disable_ipv6", "1"); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	index, gateway := nic.Attrs().Index, net.IP(api.GatewayAddr.AsSlice())
	addr := &net.IPNet{IP: api.GuestAddr.Addr().AsSlice(), Mask: net.CIDRMask(api.GuestAddr.Bits(), 32)}
	return errors.Join(
		unix.Sethostname([]byte(rootfs.Hostname)),
		netlink.LinkSetUp(lo),
		netlink.LinkSetHardwareAddr(nic, api.GuestMAC),
		netlink.AddrAdd(nic, &netlink.Addr{IPNet: addr}),
		netlink.LinkSetUp(nic),
		netlink.NeighSet(&netlink.Neigh{LinkIndex: index, IP: gateway, HardwareAddr: api.GatewayMAC, State: netlink.NUD_PERMANENT}),
		netlink.RouteAdd(&netlink.Route{LinkIndex: index, Gw: gateway}),
	)
}
