package ebpf

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"agentenv/ebpf/internal/namespace"
	"agentenv/ebpf/nettest"
	"agentenv/envd/api"
)

func TestTraffic(t *testing.T) {
	n := open(t, Config{})
	host := newHost(t, "203.0.113.2/24")
	finishChecksums(t, host)
	for _, o := range []offloads{{true, true}, {true, false}, {false, false}} {
		t.Run(fmt.Sprintf("%+v", o), func(t *testing.T) {
			const bulk = 4 << 20
			g := newGuestWith(t, n, o)

			l := keep(g.listen())(t)
			conn := keep(dialFromNode("tcp", at(g.Addr(), l.Addr())))(t)
			wantEqual(t, "the node's address", echoTCP(t, conn, l, bulk), api.GatewayAddr)
			l = keep(host.Listen(0))(t)
			conn = keep(g.dial("tcp", addrPortOf(l.Addr())))(t)
			wantEqual(t, "the guest's address", echoTCP(t, conn, l, bulk), host.NodeAddr())

			stats := must(g.Stats())(t)
			for _, c := range []Counters{stats.Sent, stats.Received} {
				if c.Bytes < 2*bulk || c.Dropped() != 0 {
					t.Errorf("counted %+v for %d bytes", c, 2*bulk)
				}
			}
			wantEqual(t, "sent GSO frames", stats.Sent.Bytes/stats.Sent.Packets > 1514, o.sent)

			for _, size := range []int{1, 1472, 9000} { // the last is fragmented
				p := keep(g.listenPacket())(t)
				conn = keep(dialFromNode("udp", at(g.Addr(), p.LocalAddr())))(t)
				wantEqual(t, "the node's address", echoUDP(t, conn, p, size), api.GatewayAddr)
				p = keep(host.ListenPacket(0))(t)
				conn = keep(g.dial("udp", addrPortOf(p.LocalAddr())))(t)
				wantEqual(t, "the guest's address", echoUDP(t, conn, p, size), host.NodeAddr())
				ping(t, g.inside, host.Addr(), size)
				ping(t, n.node, g.Addr(), size)
			}

			// A refusal needs the quoted headers of an ICMP error, or a reset, to be right.
			wantError(t, readError(t, keep(g.dial("udp", netip.AddrPortFrom(host.Addr(), 9)))(t), 1, patience), unix.ECONNREFUSED)
			wantError(t, readError(t, keep(dialFromNode("udp", netip.AddrPortFrom(g.Addr(), 9)))(t), 1, patience), unix.ECONNREFUSED)
			_, err := g.dial("tcp", netip.AddrPortFrom(api.GatewayAddr, 9))
			wantError(t, err, unix.ECONNREFUSED)
		})
	}
}

func ping(t *testing.T, from *os.File, to netip.Addr, size int) {
	t.Helper()
	conn := keep(namespace.Get(from, func() (net.PacketConn, error) { return net.ListenPacket("ip4:icmp", "0.0.0.0") }))(t)
	defer conn.Close()
	ok(t, conn.SetDeadline(time.Now().Add(patience)))
	must(conn.WriteTo(icmp(icmpEcho, noise(size)), &net.IPAddr{IP: to.AsSlice()}))(t)
	reply := make([]byte, size+100)
	n, source, err := conn.ReadFrom(reply)
	ok(t, err)
	if source.String() != to.String() || !bytes.Equal(reply[:n], icmp(icmpEchoReply, noise(size))) {
		t.Fatalf("ping %s: wrong reply from %s", to, source)
	}
}

func TestSmallUplink(t *testing.T) {
	g := newGuest(t, open(t, Config{}))
	host := newHost(t, "203.0.113.2/24")
	ok(t, host.SetMTU(1400))

	l := keep(host.Listen(0))(t)
	echoTCP(t, keep(g.dial("tcp", addrPortOf(l.Addr())))(t), l, 1<<20)

	p := keep(host.ListenPacket(0))(t)
	conn := keep(g.dial("udp", addrPortOf(p.LocalAddr())))(t)
	wantError(t, readError(t, conn, 1472, patience), unix.EMSGSIZE)
	echoUDP(t, conn, p, 1472)
}

// The host's own link is wide, so only the node can tell it to send less.
func TestSegmentSizeIsClamped(t *testing.T) {
	g := newGuest(t, open(t, Config{}))
	host := newHost(t, "203.0.113.2/24")
	uplink := must(netlink.RouteGet(host.Addr().AsSlice()))(t)[0].LinkIndex
	ok(t, netlink.LinkSetMTU(must(netlink.LinkByIndex(uplink))(t), 1400))

	l := keep(host.Listen(0))(t)
	keep(g.dial("tcp", addrPortOf(l.Addr())))(t)
	const headers = ipLen + 20 + 12 // with TCP timestamps
	wantEqual(t, "the host's segment size", tcpInfo(t, keep(l.Accept())(t)).Snd_mss, 1400-headers)
}

// The narrow link lies behind a router, so only its ICMP errors reveal it.
func TestPathMTUDiscovery(t *testing.T) {
	g := newGuest(t, open(t, Config{}))
	router := newHost(t, "203.0.113.2/24")
	var far *nettest.Host
	ok(t, router.Do(func() (err error) {
		if far, err = nettest.NewHost(netip.MustParsePrefix("198.51.100.2/24")); err != nil {
			return err
		}
		direct, err := netlink.RouteGet(far.Addr().AsSlice())
		if err != nil {
			return err
		}
		narrow := &netlink.Route{Dst: ipNet(netip.PrefixFrom(far.Addr(), 32)), LinkIndex: direct[0].LinkIndex, MTU: 1300}
		if err := netlink.RouteAdd(narrow); err != nil {
			return err
		}
		return enableForwarding()
	}))
	keep(far, nil)(t)
	ok(t, netlink.RouteAdd(&netlink.Route{Dst: ipNet(netip.PrefixFrom(far.Addr(), 32)), Gw: router.Addr().AsSlice()}))

	l := keep(far.Listen(0))(t)
	conn := keep(g.dial("tcp", addrPortOf(l.Addr())))(t)
	echoTCP(t, conn, l, 1<<20)
	wantEqual(t, "path MTU", tcpInfo(t, conn).Pmtu, 1300)
}

func tcpInfo(t *testing.T, conn net.Conn) (info *unix.TCPInfo) {
	t.Helper()
	ok(t, must(conn.(*net.TCPConn).SyscallConn())(t).Control(func(fd uintptr) {
		info = must(unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO))(t)
	}))
	return info
}

func TestGuestCannotReachNodeOrNeighbours(t *testing.T) {
	n := open(t, Config{})
	g, neighbour := newGuest(t, n), newGuest(t, n)
	public, private := newHost(t, "203.0.113.2/24"), newHost(t, "192.168.77.2/24") // both newer than the network

	nodeTCP, nodeUDP := keep(net.Listen("tcp4", ":0"))(t), keep(net.ListenPacket("udp4", ":0"))(t)
	for _, c := range []struct {
		name string
		addr netip.Addr
		tcp  net.Listener
		udp  net.PacketConn
	}{
		{"gateway", api.GatewayAddr, nodeTCP, nodeUDP},
		{"node in the range", nodeAddr(n.cidr), nodeTCP, nodeUDP},
		{"node, public", public.NodeAddr(), nodeTCP, nodeUDP},
		{"node, private", private.NodeAddr(), nodeTCP, nodeUDP},
		{"private host", private.Addr(), keep(private.Listen(0))(t), keep(private.ListenPacket(0))(t)},
		{"other sandbox", neighbour.Addr(), keep(neighbour.listen())(t), keep(neighbour.listenPacket())(t)},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, err := g.dial("tcp", at(c.addr, c.tcp.Addr()))
			wantError(t, err, unix.ECONNREFUSED)
			must(keep(g.dial("udp", at(c.addr, c.udp.LocalAddr())))(t).Write([]byte("x")))(t)
			wantSilence(t, c.udp)
		})
	}
}

func TestGuestCannotReachPublishedPort(t *testing.T) {
	g := newGuest(t, open(t, Config{}))
	public, container := newHost(t, "203.0.113.2/24"), newHost(t, "172.17.0.2/24")
	l := keep(container.Listen(8080))(t)
	addHostChain(t, &nftables.Chain{
		Name: "PREROUTING", Table: &nftables.Table{Name: "nat", Family: nftables.TableFamilyIPv4},
		Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityNATDest,
	}, rule(tcp, toPort(8080), clause{
		&expr.Immediate{Register: 1, Data: container.Addr().AsSlice()},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1},
	}))

	published := netip.AddrPortFrom(public.NodeAddr(), 8080)
	echoTCP(t, keep(public.Dial("tcp", published, patience))(t), l, 1)
	_, err := g.dial("tcp", published)
	wantError(t, err, unix.ECONNREFUSED)
}

func TestOtherMachinesCannotReachGuest(t *testing.T) {
	g := newGuest(t, open(t, Config{}))
	host := newHost(t, "203.0.113.2/24") // its default route is the node
	_, err := host.Dial("tcp", at(g.Addr(), keep(g.listen())(t).Addr()), silence)
	if !os.IsTimeout(err) {
		t.Fatalf("got error %v, want a timeout", err)
	}
	p := keep(g.listenPacket())(t)
	must(keep(host.Dial("udp", at(g.Addr(), p.LocalAddr()), patience))(t).Write([]byte("x")))(t)
	wantSilence(t, p)
	wantEqual(t, "received", must(g.Stats())(t).Received, Counters{})
}

// A restored clone holds connections of which the node knows nothing.
func TestStaleConnectionIsReset(t *testing.T) {
	g := newGuestWith(t, open(t, Config{}), offloads{})
	raw := keep(namespace.Get(g.inside, func() (net.PacketConn, error) { return net.ListenPacket("ip4:tcp", "0.0.0.0") }))(t)
	ok(t, raw.SetDeadline(time.Now().Add(patience)))
	listening := addrPortOf(keep(net.Listen("tcp4", ":0"))(t).Addr()).Port()
	for _, port := range []uint16{9, listening} {
		for _, flags := range []byte{flagACK, flagACK | flagFIN} {
			stale := segment{from: guestEnd, to: netip.AddrPortFrom(api.GatewayAddr, port), flags: flags, seq: 7, ack: 1000}
			must(raw.WriteTo(stale.packet()[ipLen:], &net.IPAddr{IP: api.GatewayAddr.AsSlice()}))(t)
			got := make([]byte, 100)
			size, _, err := raw.ReadFrom(got)
			ok(t, err)
			want := segment{from: stale.to, to: stale.from, flags: flagRST, seq: 1000}.packet()[ipLen:]
			if !bytes.Equal(got[:size], want) {
				t.Errorf("port %d, flags %#x:\n got %x\nwant %x", port, flags, got[:size], want)
			}
		}
	}
}

func TestFirstPacketPasses(t *testing.T) {
	n := open(t, Config{})
	for range 10 {
		s := keep(n.Attach(vmmUID))(t)
		conn := keep(dialFromNode("udp", netip.AddrPortFrom(s.Addr(), 9)))(t)
		if s.Ready() == nil {
			t.Fatal("ready with no VMM")
		}
		tap := keep(openTap(s.Namespace(), vmmUID, false))(t)
		ok(t, s.Ready())
		must(conn.Write([]byte("first")))(t)
		ok(t, tap.SetDeadline(time.Now().Add(patience)))
		frame := make([]byte, 2000)
		if frame = frame[:must(tap.Read(frame))(t)]; !bytes.HasSuffix(frame, []byte("first")) {
			t.Fatalf("the first frame is %x", frame)
		}
	}
}
