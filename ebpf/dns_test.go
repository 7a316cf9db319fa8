package ebpf

import (
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"agentenv/envd/api"
)

var gatewayDNS = netip.AddrPortFrom(api.GatewayAddr, 53)

const manyRecords = 150 // more than one frame holds

// startResolver serves one record for small.test and many for large.test.
func startResolver(t *testing.T, packets net.PacketConn, streams net.Listener) netip.AddrPort {
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply, name := new(dns.Msg).SetReply(query), query.Question[0].Name
		for i := range map[string]int{"small.test.": 1, "large.test.": manyRecords}[name] {
			header := dns.RR_Header{Name: name, Rrtype: dns.TypeA, Class: dns.ClassINET}
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: net.IP{192, 0, 2, byte(i)}})
		}
		if reply.Answer == nil {
			reply.Rcode = dns.RcodeNameError
		}
		if w.RemoteAddr().Network() == "udp" {
			reply.Truncate(int(udpSize(query)))
		}
		_ = w.WriteMsg(reply) // a failure shows at the client
	})
	for _, server := range []*dns.Server{{PacketConn: packets}, {Listener: streams}} {
		started, done := make(chan struct{}), make(chan error)
		server.Handler, server.NotifyStartedFunc = handler, func() { close(started) }
		go func() { done <- server.ActivateAndServe() }()
		<-started
		t.Cleanup(func() { ok(t, server.Shutdown()); ok(t, <-done) })
	}
	return addrPortOf(packets.LocalAddr())
}

func loopbackResolver(t *testing.T) netip.AddrPort {
	const addr = "127.0.0.53:53"
	return startResolver(t, keep(net.ListenPacket("udp4", addr))(t), keep(net.Listen("tcp4", addr))(t))
}

func question(name string) *dns.Msg { return new(dns.Msg).SetQuestion(name, dns.TypeA) }

func (g *guest) ask(t *testing.T, network string, query *dns.Msg) *dns.Msg {
	t.Helper()
	conn := keep(g.dial(network, gatewayDNS))(t)
	reply, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(query, &dns.Conn{Conn: conn})
	ok(t, err)
	return reply
}

func TestDNS(t *testing.T) {
	host := newHost(t, "192.168.77.2/24")
	for name, resolvers := range map[string][]netip.AddrPort{
		"loopback": {loopbackResolver(t)},
		"private, after a dead one": {
			noResolver[0], startResolver(t, keep(host.ListenPacket(53))(t), keep(host.Listen(53))(t)),
		},
	} {
		t.Run(name, func(t *testing.T) {
			g := newGuestWith(t, open(t, Config{Resolvers: resolvers}), offloads{sent: true})
			for _, network := range []string{"udp", "tcp"} {
				wantEqual(t, "records", len(g.ask(t, network, question("small.test.")).Answer), 1)
				wantEqual(t, "code", g.ask(t, network, question("missing.test.")).Rcode, dns.RcodeNameError)
				wantEqual(t, "records", len(g.ask(t, network, question("large.test.").SetEdns0(4096, false)).Answer), manyRecords)
				wantEqual(t, "truncated", g.ask(t, network, question("large.test.")).Truncated, network == "udp")
				wantEqual(t, "code", g.ask(t, network, new(dns.Msg).SetAxfr("test.")).Rcode, dns.RcodeRefused)
			}
		})
	}
}

func TestDNSWithNoUplink(t *testing.T) {
	host := newHost(t, "203.0.113.2/24")
	g := newGuest(t, open(t, Config{Resolvers: []netip.AddrPort{netip.AddrPortFrom(host.Addr(), 53)}}))
	ok(t, host.Close())
	for _, network := range []string{"udp", "tcp"} {
		wantEqual(t, "code", g.ask(t, network, question("small.test.")).Rcode, dns.RcodeServerFailure)
	}
}

func TestDNSIsBoundedPerSandbox(t *testing.T) {
	mute := keep(net.ListenPacket("udp4", "127.0.0.1:0"))(t)
	ok(t, mute.SetDeadline(time.Now().Add(patience)))
	n := open(t, Config{Resolvers: []netip.AddrPort{addrPortOf(mute.LocalAddr())}})
	greedy, other := newGuest(t, n), newGuest(t, n)
	forward := func(g *guest) {
		ok(t, (&dns.Conn{Conn: keep(g.dial("udp", gatewayDNS))(t)}).WriteMsg(question("small.test.")))
		_, _, err := mute.ReadFrom(make([]byte, 512))
		ok(t, err)
	}
	for range dnsPerSandbox {
		forward(greedy)
	}
	wantEqual(t, "code", greedy.ask(t, "udp", question("small.test.")).Rcode, dns.RcodeServerFailure)
	forward(other)
	wantSilence(t, mute)
}

func TestQuotaListener(t *testing.T) {
	l := quotaListener{keep(net.Listen("tcp4", "127.0.0.1:0"))(t), newQuota(1, 10)}
	dial := func() net.Conn { return keep(dialFromNode("tcp", addrPortOf(l.Addr())))(t) }
	dial()
	first := keep(l.Accept())(t)
	next := make(chan net.Conn, 1)
	go func() { conn, _ := l.Accept(); next <- conn }()

	_, err := dial().Read(make([]byte, 1))
	wantError(t, err, io.EOF)
	ok(t, first.Close())
	third := dial()
	wantEqual(t, "accepted", keep(<-next, nil)(t).RemoteAddr().String(), third.LocalAddr().String())
}

func TestDNSServesOnlySandboxes(t *testing.T) {
	n := open(t, Config{})
	host := newHost(t, "203.0.113.2/24")
	port := make([]byte, 2)
	ok(t, n.datapath.DnsUdpPort.Get(port))
	forwarder := netip.AddrPortFrom(nodeAddr(n.cidr), be.Uint16(port))

	wantError(t, readError(t, keep(dialFromNode("udp", forwarder))(t), 1, patience), unix.EHOSTUNREACH)
	conn := &dns.Conn{Conn: keep(host.Dial("udp", forwarder, patience))(t)}
	_, _, err := (&dns.Client{Timeout: silence}).ExchangeWithConn(question("small.test."), conn)
	wantError(t, err, os.ErrDeadlineExceeded)
}

func TestReadResolvers(t *testing.T) {
	path := filepath.Join(t.TempDir(), "resolv.conf")
	for conf, want := range map[string][]string{
		"# none\n": {"127.0.0.1:53"},
		"search a\nnameserver 127.0.0.53\nnameserver bad\nnameserver fe80::1%eth0\nnameserver 192.0.2.1\nnameserver 192.0.2.2\n": {
			"127.0.0.53:53", "[fe80::1%eth0]:53", "192.0.2.1:53",
		},
	} {
		ok(t, os.WriteFile(path, []byte(conf), 0o600))
		got := readResolvers(path)
		if !slices.EqualFunc(got, want, func(a netip.AddrPort, b string) bool { return a.String() == b }) {
			t.Errorf("%q: got %v, want %v", conf, got, want)
		}
	}
}
