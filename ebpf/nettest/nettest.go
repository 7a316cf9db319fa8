// Package nettest makes other machines for tests to talk to. Each is a network
// namespace on a veth, so traffic to it never leaves this machine. Use it under
// isolate.Main.
//
// Guests may reach the documentation ranges (192.0.2.0/24, 198.51.100.0/24 and
// 203.0.113.0/24), so a host there stands for the internet.
package nettest

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"

	"agentenv/ebpf/internal/namespace"
	"agentenv/internal/undo"
)

// Host is a machine on a link of its own to the node, the namespace that made
// it. Its default route is the node.
type Host struct {
	addr     netip.Prefix
	node, ns *os.File
	teardown undo.Stack
}

// NewHost makes a host with addr, such as 203.0.113.2/24. The node takes the
// subnet's first address. Hosts that exist together need different subnets.
func NewHost(addr netip.Prefix) (_ *Host, err error) {
	h := &Host{addr: addr}
	if !addr.Addr().Is4() || addr.Addr().Compare(h.NodeAddr()) <= 0 {
		return nil, fmt.Errorf("test host %s: want an IPv4 address after the first of its subnet", addr)
	}
	defer h.teardown.OnError(&err)
	if h.node, err = namespace.Current(); err != nil {
		return nil, err
	}
	h.teardown.Push(h.node.Close)
	if h.ns, err = namespace.New(); err != nil {
		return nil, err
	}
	h.teardown.Push(h.ns.Close)
	if err := h.connect(); err != nil {
		return nil, fmt.Errorf("test host %s: %w", addr, err)
	}
	return h, nil
}

const hostLink = "eth0"

func (h *Host) nodeLink() string { return fmt.Sprintf("host%x", h.addr.Addr().AsSlice()) }

func (h *Host) connect() error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = h.nodeLink()
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = hostLink, netlink.NsFd(h.ns.Fd())
	if err := netlink.LinkAdd(veth); err != nil {
		return err
	}
	h.teardown.Push(func() error { return namespace.Do(h.node, func() error { return netlink.LinkDel(veth) }) })
	if err := configure(h.nodeLink(), netip.PrefixFrom(h.NodeAddr(), h.addr.Bits())); err != nil {
		return err
	}
	err := h.Do(func() error {
		if err := netlink.LinkSetUp(named("lo")); err != nil {
			return err
		}
		if err := configure(hostLink, h.addr); err != nil {
			return err
		}
		return netlink.RouteAdd(&netlink.Route{Gw: h.NodeAddr().AsSlice()})
	})
	if err != nil {
		return err
	}
	_, err = netlink.LinkByName(h.nodeLink()) // applies the new carrier, so the first packet passes
	return err
}

func named(name string) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: name}}
}

func configure(name string, addr netip.Prefix) error {
	ip := &net.IPNet{IP: addr.Addr().AsSlice(), Mask: net.CIDRMask(addr.Bits(), 32)}
	if err := netlink.AddrAdd(named(name), &netlink.Addr{IPNet: ip}); err != nil {
		return err
	}
	return netlink.LinkSetUp(named(name))
}

// Addr is the host's address.
func (h *Host) Addr() netip.Addr { return h.addr.Addr() }

// NodeAddr is the node's address on the host's link. The host sees guests come from it.
func (h *Host) NodeAddr() netip.Addr { return h.addr.Masked().Addr().Next() }

// Do calls fn inside the host. Sockets that fn opens stay there; goroutines
// that it starts do not run there. NewHost within fn makes a host behind this one.
func (h *Host) Do(fn func() error) error { return namespace.Do(h.ns, fn) }

// Listen listens on a TCP port of the host, or on any free one for 0.
func (h *Host) Listen(port uint16) (net.Listener, error) {
	return namespace.Get(h.ns, func() (net.Listener, error) {
		return net.Listen("tcp4", netip.AddrPortFrom(h.Addr(), port).String())
	})
}

// ListenPacket listens on a UDP port of the host, or on any free one for 0.
func (h *Host) ListenPacket(port uint16) (net.PacketConn, error) {
	return namespace.Get(h.ns, func() (net.PacketConn, error) {
		return net.ListenPacket("udp4", netip.AddrPortFrom(h.Addr(), port).String())
	})
}

// Dial connects from the host.
func (h *Host) Dial(network string, to netip.AddrPort, timeout time.Duration) (net.Conn, error) {
	return namespace.Get(h.ns, func() (net.Conn, error) { return net.DialTimeout(network, to.String(), timeout) })
}

// SetMTU sets the MTU of both ends of the host's link.
func (h *Host) SetMTU(mtu int) error {
	if err := h.Do(func() error { return netlink.LinkSetMTU(named(hostLink), mtu) }); err != nil {
		return err
	}
	return namespace.Do(h.node, func() error { return netlink.LinkSetMTU(named(h.nodeLink()), mtu) })
}

// Close removes the host's link. The caller closes the sockets that it opened.
func (h *Host) Close() error { return h.teardown.Run() }
