package ebpf

import (
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
)

// zoneResolver answers a name with records of a zone file, and notes what it was asked.
type zoneResolver struct {
	addr  netip.AddrPort
	mu    sync.Mutex
	asked []string
}

func startZone(t *testing.T, zone map[string][]string) *zoneResolver {
	packets := keep(net.ListenPacket("udp4", "127.0.0.1:0"))(t)
	z := &zoneResolver{addr: addrPortOf(packets.LocalAddr())}
	started, done := make(chan struct{}), make(chan error)
	server := &dns.Server{PacketConn: packets, NotifyStartedFunc: func() { close(started) }}
	server.Handler = dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply, name := new(dns.Msg).SetReply(query), dns.CanonicalName(query.Question[0].Name)
		z.mu.Lock()
		z.asked = append(z.asked, name)
		z.mu.Unlock()
		for _, line := range zone[name] {
			record, _ := dns.NewRR(line) // a mistake shows at the client
			reply.Answer = append(reply.Answer, record)
		}
		_ = w.WriteMsg(reply)
	})
	go func() { done <- server.ActivateAndServe() }()
	<-started
	t.Cleanup(func() { ok(t, server.Shutdown()); ok(t, <-done) })
	return z
}

func (g *guest) wantRefused(t *testing.T, to netip.AddrPort) {
	t.Helper()
	_, err := g.dial("tcp", to)
	wantError(t, err, unix.ECONNREFUSED)
}

func (g *guest) wantEcho(t *testing.T, addr netip.Addr, l net.Listener) {
	t.Helper()
	echoTCP(t, keep(g.dial("tcp", at(addr, l.Addr())))(t), l, 1)
}

func TestDomains(t *testing.T) {
	site, other, private := newHost(t, "203.0.113.2/24"), newHost(t, "198.51.100.2/24"), newHost(t, "192.168.77.2/24")
	onSite, onOther, onPrivate, onNode := keep(site.Listen(0))(t), keep(other.Listen(0))(t), keep(private.Listen(0))(t), keep(net.Listen("tcp4", ":0"))(t)
	zone := startZone(t, map[string][]string{
		"www.site.test.": {
			"edge.cdn.test. 0 A 203.0.113.2", "www.site.test. 0 CNAME Alias.cdn.test.", "alias.cdn.test. 0 CNAME edge.cdn.test.",
			"stray.test. 0 A 198.51.100.2",
		},
		"loop.site.test.":   {"loop.site.test. 0 CNAME loop.site.test."},
		"inside.site.test.": {"inside.site.test. 0 A 192.168.77.2", "inside.site.test. 0 A 203.0.113.1"},
		"other.test.":       {"other.test. 0 A 198.51.100.2"},
	})
	n := open(t, Config{Resolvers: []netip.AddrPort{zone.addr}})
	g, sibling := newGuest(t, n), newGuest(t, n)
	policy := Policy{Deny: noInternet.Deny, Domains: []string{"*.site.test"}}
	ok(t, g.SetPolicy(policy))
	ok(t, sibling.SetPolicy(policy))

	g.wantRefused(t, addrPortOf(onSite.Addr()))
	for _, name := range []string{"WWW.site.test.", "loop.site.test.", "inside.site.test."} {
		wantEqual(t, name, g.ask(t, "udp", question(name)).Rcode, dns.RcodeSuccess)
	}
	g.wantEcho(t, site.Addr(), onSite)
	g.wantRefused(t, addrPortOf(onOther.Addr()))
	g.wantRefused(t, addrPortOf(onPrivate.Addr()))
	g.wantRefused(t, at(site.NodeAddr(), onNode.Addr()))
	sibling.wantRefused(t, addrPortOf(onSite.Addr()))

	for _, network := range []string{"udp", "tcp"} {
		for _, name := range []string{"other.test.", "site.test.", `secret\.site.test.`} {
			wantEqual(t, name, g.ask(t, network, question(name)).Rcode, dns.RcodeNameError)
		}
	}
	zone.mu.Lock()
	wantEqual(t, "asked", strings.Join(zone.asked, " "), "www.site.test. loop.site.test. inside.site.test.")
	zone.mu.Unlock()
	wantEqual(t, "refused names", must(n.Totals())(t).Sent.Drops[NameDenied], 6)

	// The guest of a later slot has not forgotten the address.
	ok(t, g.Close())
	policy.Resolved = g.Resolved()
	ok(t, sibling.SetPolicy(policy))
	sibling.wantEcho(t, site.Addr(), onSite)

	// What was answered with no rules stays open under rules that allow the name.
	ok(t, sibling.SetPolicy(Policy{}))
	sibling.ask(t, "udp", question("other.test."))
	conn := keep(sibling.dial("tcp", addrPortOf(onOther.Addr())))(t)
	ok(t, sibling.SetPolicy(Policy{Deny: noInternet.Deny, Domains: []string{"other.test"}}))
	echoTCP(t, conn, onOther, 1)
	sibling.wantRefused(t, addrPortOf(onSite.Addr()))
}

// drain reads until a connection ends, and returns why it did.
func drain(conn net.Conn) error {
	_ = conn.SetDeadline(time.Now().Add(patience))
	_, err := io.Copy(io.Discard, conn)
	return err
}

func TestDenialEndsOpenFlows(t *testing.T) {
	n := open(t, Config{})
	denied, allowed := newHost(t, "203.0.113.2/24"), newHost(t, "198.51.100.2/24")
	finishChecksums(t, denied)
	l, stays := keep(denied.Listen(0))(t), keep(allowed.Listen(0))(t)
	for name, sender := range map[string]int{"idle": -1, "upload": 0, "download": 1} {
		t.Run(name, func(t *testing.T) {
			g := newGuest(t, n)
			kept := keep(g.dial("tcp", addrPortOf(stays.Addr())))(t)
			ends := []net.Conn{keep(g.dial("tcp", addrPortOf(l.Addr())))(t), keep(l.Accept())(t)}
			p := keep(denied.ListenPacket(0))(t)
			datagrams := keep(g.dial("udp", addrPortOf(p.LocalAddr())))(t)
			must(datagrams.Write([]byte("x")))(t)
			ok(t, p.SetDeadline(time.Now().Add(patience)))
			_, from, err := p.ReadFrom(make([]byte, 1))
			ok(t, err)

			ended := make(chan error, len(ends))
			for i, end := range ends {
				if i != sender {
					continue
				}
				go func() {
					_ = end.SetDeadline(time.Now().Add(patience))
					for data := noise(64 << 10); ; {
						if _, err := end.Write(data); err != nil {
							ended <- err
							return
						}
					}
				}()
				must(io.CopyN(io.Discard, ends[1-i], 1<<20))(t)
			}
			for i, end := range ends {
				if i != sender {
					go func() { ended <- drain(end) }()
				}
			}
			ok(t, g.SetPolicy(Policy{Deny: noInternet.Deny, Allow: prefixes("198.51.100.0/24")}))
			for range ends {
				wantError(t, <-ended, unix.ECONNRESET)
			}
			must(p.WriteTo([]byte("x"), from))(t)
			wantError(t, readError(t, datagrams, 1, silence), os.ErrDeadlineExceeded)
			wantSilence(t, p)
			echoTCP(t, kept, stays, 1)
		})
	}
}

func TestConnectionWaitsForAPolicy(t *testing.T) {
	host := newHost(t, "203.0.113.2/24")
	l := keep(host.Listen(0))(t)
	slot, inside, err := open(t, Config{}).AttachNative()
	g := &guest{keep(slot, err)(t), inside}
	var (
		conn    net.Conn
		dialing sync.WaitGroup
	)
	dialing.Go(func() { conn, err = g.dial("tcp", addrPortOf(l.Addr())) })
	for deadline := time.Now().Add(patience); must(g.Stats())(t).Sent.Drops[Unassigned] == 0; time.Sleep(time.Millisecond) {
		wantEqual(t, "a SYN is dropped", time.Now().Before(deadline), true)
	}
	ok(t, g.SetPolicy(Policy{}))
	dialing.Wait()
	echoTCP(t, keep(conn, err)(t), l, 1)
}

func TestOpenRangesReachTheNode(t *testing.T) {
	lan, container := newHost(t, "192.168.77.2/24"), newHost(t, "172.17.0.2/24")
	onLAN, inContainer := keep(lan.Listen(0))(t), keep(container.Listen(8080))(t)
	model, api := keep(net.Listen("tcp4", ":8001"))(t), keep(net.Listen("tcp4", ":8000"))(t)
	addHostChain(t, &nftables.Chain{
		Name: "PREROUTING", Table: &nftables.Table{Name: "nat", Family: nftables.TableFamilyIPv4},
		Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityNATDest,
	}, rule(tcp, toPort(8080), clause{
		&expr.Immediate{Register: 1, Data: container.Addr().AsSlice()},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1},
	}))
	n := open(t, Config{Open: openRanges(t, "lan=192.168.0.0/16", "models=192.168.0.0/16:8000", "all=10.0.0.0/8", "model=192.168.77.1:8001-8080", "bridge=172.17.0.1")})
	g, neighbour := newGuest(t, n), newGuest(t, n)
	ok(t, g.SetPolicy(noInternet))

	g.wantEcho(t, lan.Addr(), onLAN)
	g.wantEcho(t, lan.NodeAddr(), model)
	g.wantEcho(t, lan.NodeAddr(), inContainer)
	g.wantEcho(t, container.NodeAddr(), api)
	g.wantRefused(t, at(lan.NodeAddr(), api.Addr())) // though two ranges have it
	g.wantRefused(t, at(container.Addr(), inContainer.Addr()))
	g.wantRefused(t, at(nodeAddr(n.cidr), api.Addr()))
	g.wantRefused(t, at(neighbour.Addr(), keep(neighbour.listen())(t).Addr()))
}
