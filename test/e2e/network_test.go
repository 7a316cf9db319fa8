package e2e

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"testing"

	"github.com/miekg/dns"

	"agentenv/ebpf/nettest"
)

// resolverAddr is every server's resolver, on loopback as systemd's is.
const resolverAddr = "127.0.0.53:5300"

// serveCaller answers each request with the address that it came from.
func serveCaller(t *testing.T, l net.Listener, err error) int {
	must(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, netip.MustParseAddrPort(r.RemoteAddr).Addr().Unmap())
	})}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { server.Close() })
	return l.Addr().(*net.TCPAddr).Port
}

func testHost(t *testing.T, prefix string) *nettest.Host {
	host, err := nettest.NewHost(netip.MustParsePrefix(prefix))
	must(t, err)
	t.Cleanup(func() { must(t, host.Close()) })
	l, err := host.Listen(80)
	serveCaller(t, l, err)
	return host
}

// resolve serves a zone at resolverAddr until the test ends. It returns whether a name has been asked about.
func resolve(t *testing.T, zone map[string]netip.Addr) (asked func(name string) bool) {
	udp, err := net.ListenPacket("udp", resolverAddr)
	must(t, err)
	t.Cleanup(func() { udp.Close() })
	var names sync.Map
	go func() {
		_ = dns.ActivateAndServe(nil, udp, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			reply, q := new(dns.Msg).SetReply(query), query.Question[0]
			names.Store(q.Name, true)
			if addr, ok := zone[q.Name]; ok && q.Qtype == dns.TypeA {
				reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: addr.AsSlice()}}
			}
			_ = w.WriteMsg(reply)
		}))
	}()
	return func(name string) bool {
		_, ok := names.Load(name)
		return ok
	}
}

func TestGuestNetwork(t *testing.T) {
	s := newServer(t)
	public, private := testHost(t, "203.0.113.2/24"), testHost(t, "192.168.77.2/24")
	l, err := net.Listen("tcp4", ":0")
	nodePort := serveCaller(t, l, err)
	resolve(t, map[string]netip.Addr{"site.test.": public.Addr()})

	// A fork, so that the link is one that has been through a capture.
	b := s.create(nil).fork(1)[0]
	equal(t, b.run("curl -sS http://site.test/"), public.NodeAddr().String())

	for _, target := range []string{
		private.Addr().String(),
		fmt.Sprintf("%s:%d", public.NodeAddr(), nodePort),
		fmt.Sprintf("%s:%d", private.NodeAddr(), nodePort),
	} {
		resp, err := s.HTTP.Get("http://" + target) // it is there for the node
		must(t, err)
		must(t, resp.Body.Close())
		equal(t, b.run("curl -s --max-time 20 http://"+target+" || echo denied"), "denied")
	}
}
