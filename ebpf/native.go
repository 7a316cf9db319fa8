package ebpf

import (
	"errors"
	"net"
	"os"

	"github.com/vishvananda/netlink"

	"agentenv/ebpf/internal/namespace"
	"agentenv/envd/api"
)

// AttachNative makes a slot for measurements, whose guest is a namespace of this
// kernel, with a veth in place of the tap. The slot owns the namespace's file.
func (n *Network) AttachNative() (_ *Slot, guest *os.File, err error) {
	s, err := n.attach(func(s *Slot) (err error) {
		if guest, err = namespace.New(); err != nil {
			return err
		}
		s.teardown.Push(guest.Close)
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.Index, attrs.Flags, attrs.HardwareAddr = TapName, int(tapIndex(s.addr)), net.FlagUp, api.GatewayMAC
		veth := netlink.NewVeth(attrs)
		veth.PeerName, veth.PeerNamespace = TapName, netlink.NsFd(guest.Fd())
		if err := netlink.LinkAdd(veth); err != nil {
			return err
		}
		if err := namespace.Do(guest, configureGuest); err != nil {
			return err
		}
		return syncTap()
	})
	return s, guest, err
}

// configureGuest makes the calling thread's namespace look like a guest, whose link is TapName. It needs ARP for the gateway.
func configureGuest() error {
	tap, err := netlink.LinkByName(TapName)
	if err != nil {
		return err
	}
	return errors.Join(
		disableIPv6(TapName),
		netlink.LinkSetHardwareAddr(tap, api.GuestMAC),
		netlink.AddrAdd(tap, &netlink.Addr{IPNet: ipNet(api.GuestAddr)}),
		netlink.LinkSetUp(tap),
		setUp("lo"),
		netlink.RouteAdd(&netlink.Route{Gw: api.GatewayAddr.AsSlice()}),
	)
}
