package ebpf

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"

	"agentenv/ebpf/internal/namespace"
	"agentenv/internal/undo"
)

const (
	// The most queries, and the most TCP connections, that are served at once.
	dnsPerSandbox = 64
	dnsPerNode    = 1024

	// dnsTimeout bounds one exchange with a resolver, and one write to a guest.
	dnsTimeout = 2 * time.Second
	// dnsMaxUDP is the largest UDP message that is read.
	dnsMaxUDP = 4096

	// The most aliases that are followed in one answer, and addresses that it can open.
	maxAliases  = 16
	maxAnswered = 256
)

// dnsPorts is where the forwarder really listens. The programs map port 53 to it.
type dnsPorts struct{ udp, tcp uint16 }

// forwarder answers the guests' DNS queries by asking the node's resolvers,
// about the names that their policies allow.
type forwarder struct {
	node      *os.File
	resolvers func() []netip.AddrPort
	gateOf    func(netip.Addr) *gate
	refused   atomic.Uint64 // names
	ports     dnsPorts
	queries   *quota
	closing   context.Context
	teardown  undo.Stack
}

// listenDNS starts a forwarder in node, which is the calling thread's namespace.
func listenDNS(node *os.File, cidr netip.Prefix, resolvers []netip.AddrPort, gateOf func(netip.Addr) *gate) (_ *forwarder, err error) {
	f := &forwarder{node: node, resolvers: resolverSource(resolvers), gateOf: gateOf, queries: newQuota(dnsPerSandbox, dnsPerNode)}
	defer f.teardown.OnError(&err)
	closing, cancel := context.WithCancel(context.Background())
	f.closing = closing
	defer f.teardown.Do(cancel) // the last step pushed runs first, and ends the queries that the others wait for

	anyPort := netip.AddrPortFrom(nodeAddr(cidr), 0)
	packets, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(anyPort))
	if err != nil {
		return nil, err
	}
	f.ports.udp = addrPortOf(packets.LocalAddr()).Port()
	if err := f.serve(&dns.Server{PacketConn: packets, UDPSize: dnsMaxUDP}); err != nil {
		return nil, errors.Join(err, packets.Close())
	}

	streams, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(anyPort))
	if err != nil {
		return nil, err
	}
	f.ports.tcp = addrPortOf(streams.Addr()).Port()
	if err := f.serve(&dns.Server{Listener: quotaListener{streams, newQuota(dnsPerSandbox, dnsPerNode)}}); err != nil {
		return nil, errors.Join(err, streams.Close())
	}
	return f, nil
}

// serve runs server until the forwarder closes.
func (f *forwarder) serve(server *dns.Server) error {
	started, done := make(chan struct{}), make(chan error, 1)
	server.Handler, server.NotifyStartedFunc = f, func() { close(started) }
	go func() { done <- server.ActivateAndServe() }()
	select {
	case err := <-done:
		return err
	case <-started:
		f.teardown.Push(func() error { return errors.Join(server.Shutdown(), <-done) })
		return nil
	}
}

func (f *forwarder) close() error { return f.teardown.Run() }

// ServeDNS answers one query.
func (f *forwarder) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	network := w.RemoteAddr().Network()
	reply := f.answer(addrPortOf(w.RemoteAddr()).Addr(), network, query)
	if network == "udp" {
		reply.Truncate(int(udpSize(query)))
	} else {
		reply.Compress = true
	}
	if w.WriteMsg(reply) != nil {
		_ = w.Close() // the guest has gone, or does not read
	}
}

func (f *forwarder) answer(sandbox netip.Addr, network string, query *dns.Msg) *dns.Msg {
	failure := func(code int) *dns.Msg {
		reply := new(dns.Msg).SetRcode(query, code)
		reply.RecursionAvailable = true
		return reply
	}
	gate := f.gateOf(sandbox)
	if gate == nil || !isLookup(query) {
		return failure(dns.RcodeRefused)
	}
	name := dns.CanonicalName(query.Question[0].Name)
	if !gate.mayAsk(name) {
		f.refused.Add(1)
		return failure(dns.RcodeNameError) // some C libraries ignore any other refusal, and wait
	}
	if !f.queries.take(sandbox) {
		return failure(dns.RcodeServerFailure)
	}
	defer f.queries.give(sandbox)
	for _, resolver := range f.resolvers() {
		reply, err := f.exchange(network, resolver, restate(query))
		if err == nil && reply.Rcode != dns.RcodeServerFailure && reply.Rcode != dns.RcodeRefused {
			if gate.learn(name, addressesOf(name, reply.Answer)) != nil {
				break
			}
			reply.Id = query.Id
			return reply
		}
	}
	return failure(dns.RcodeServerFailure)
}

// addressesOf follows name's aliases to its IPv4 addresses, and ignores the records of other names.
func addressesOf(name string, answer []dns.RR) (addrs []netip.Addr) {
	for range maxAliases + 1 {
		next := ""
		for _, record := range answer {
			if !strings.EqualFold(record.Header().Name, name) {
				continue
			}
			switch record := record.(type) {
			case *dns.A:
				if addr := addrOf(record.A); addr.Is4() && len(addrs) < maxAnswered {
					addrs = append(addrs, addr)
				}
			case *dns.CNAME:
				next = record.Target
			}
		}
		if name = next; name == "" {
			break
		}
	}
	return addrs
}

// isLookup is false for updates, zone transfers and the like, which a resolver
// might allow because they seem to come from the node.
func isLookup(query *dns.Msg) bool {
	if query.Opcode != dns.OpcodeQuery || len(query.Question) != 1 {
		return false
	}
	q := query.Question[0]
	return q.Qclass == dns.ClassINET && q.Qtype != dns.TypeAXFR && q.Qtype != dns.TypeIXFR
}

// restate keeps only the question and its flags, under an id that the guest cannot guess.
func restate(query *dns.Msg) *dns.Msg {
	out := &dns.Msg{Question: query.Question, MsgHdr: dns.MsgHdr{
		Id:                dns.Id(),
		RecursionDesired:  query.RecursionDesired,
		AuthenticatedData: query.AuthenticatedData,
		CheckingDisabled:  query.CheckingDisabled,
	}}
	if edns := query.IsEdns0(); edns != nil {
		out.SetEdns0(udpSize(query), edns.Do())
	}
	return out
}

func udpSize(query *dns.Msg) uint16 {
	if edns := query.IsEdns0(); edns != nil {
		return min(max(edns.UDPSize(), dns.MinMsgSize), dnsMaxUDP)
	}
	return dns.MinMsgSize
}

// exchange asks one resolver. With no route to it, the dial fails at once.
func (f *forwarder) exchange(network string, resolver netip.AddrPort, query *dns.Msg) (*dns.Msg, error) {
	ctx, cancel := context.WithTimeout(f.closing, dnsTimeout)
	defer cancel()
	conn, err := namespace.Get(f.node, func() (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, resolver.String())
	})
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	reply, _, err := new(dns.Client).ExchangeWithConnContext(ctx, query, &dns.Conn{Conn: conn})
	return reply, err
}

// addrPortOf takes a TCP or UDP address.
func addrPortOf(addr net.Addr) netip.AddrPort {
	return addr.(interface{ AddrPort() netip.AddrPort }).AddrPort()
}
