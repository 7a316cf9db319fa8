package ebpf

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	cilium "github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"agentenv/envd/api"
)

// These tests hand frames to the programs too. Nothing is sent.

func prefixes(texts ...string) (all []netip.Prefix) {
	for _, text := range texts {
		all = append(all, netip.MustParsePrefix(text))
	}
	return all
}

func openRanges(t *testing.T, texts ...string) (all []OpenRange) {
	for _, text := range texts {
		all = append(all, must(ParseOpenRange(text))(t))
	}
	return all
}

var noInternet = Policy{Deny: []netip.Prefix{Internet}}

// reaches reports whether datagrams pass between the guest and peer, and fails if they pass one way only.
func (b bench) reaches(t *testing.T, peer netip.AddrPort) bool {
	t.Helper()
	out := b.send(t, outbound(datagram(guestEnd, peer, nil))) != nil
	wantEqual(t, "passes from "+peer.String(), b.receive(t, inbound(datagram(peer, slotEnd, nil))) != nil, out)
	return out
}

func (b bench) want(t *testing.T, reached bool, peers ...string) {
	t.Helper()
	for _, peer := range peers {
		wantEqual(t, "reaches "+peer, b.reaches(t, netip.MustParseAddrPort(peer)), reached)
	}
}

func entries(t *testing.T, m *cilium.Map) (count int) {
	var key, value []byte
	all := m.Iterate()
	for all.Next(&key, &value) {
		count++
	}
	ok(t, all.Err())
	return count
}

func TestPoliciesAgainstAModel(t *testing.T) {
	b := newBench(t)
	random := rand.New(rand.NewPCG(3, 4))
	// Few addresses, so that ranges nest, and some of them private.
	addr := func() netip.Addr {
		return netip.AddrFrom4([4]byte{[]byte{10, 11, 172, 203}[random.IntN(4)], byte(16 * random.IntN(3)), 0, byte(random.IntN(4))})
	}
	ranges := func() (all []netip.Prefix) {
		for range random.IntN(5) {
			all = append(all, netip.PrefixFrom(addr(), []int{0, 1, 7, 8, 11, 12, 30, 31, 32, 32}[random.IntN(10)]))
		}
		return all
	}
	outcomes := map[bool]int{}
	for range 150 {
		p := Policy{Allow: ranges(), Deny: ranges()}
		ok(t, b.gate.set(p))
		for range 20 {
			peer := addr()
			in := func(all []netip.Prefix) bool {
				return slices.ContainsFunc(all, func(r netip.Prefix) bool { return r.Contains(peer) })
			}
			want := !peer.IsPrivate() && (in(p.Allow) || !in(p.Deny))
			wantEqual(t, fmt.Sprintf("%v reaches %s", p, peer), b.reaches(t, netip.AddrPortFrom(peer, 80)), want)
			outcomes[want]++
		}
	}
	wantEqual(t, "both outcomes are common", min(outcomes[true], outcomes[false]) > 500, true)
	ok(t, b.gate.close())
	wantEqual(t, "rules left", entries(t, b.AenvRules), 0)
}

func TestNoKindOfPacketPassesADenial(t *testing.T) {
	b := newBench(t)
	ok(t, b.gate.set(noInternet))
	for name, p := range shapes(guestEnd, remoteEnd, unix.IPPROTO_UDP, noise(32)) {
		wantFrame(t, "sent "+name, b.send(t, outbound(p)), nil)
	}
	for name, p := range shapes(remoteEnd, slotEnd, unix.IPPROTO_UDP, noise(32)) {
		wantFrame(t, "received "+name, b.receive(t, inbound(p)), nil)
	}
	for name, p := range malformed(guestEnd, remoteEnd) {
		wantFrame(t, "sent "+name, b.send(t, outbound(p)), nil)
	}
	out := segment{from: guestEnd, to: remoteEnd, flags: flagACK, seq: 9, ack: 77, data: noise(40)}.packet()
	wantFrame(t, "a later TCP fragment", b.send(t, outbound(fragment(out, 24, 60))), nil)
	wantFrame(t, "a segment out", b.send(t, outbound(out)), inbound(segment{from: remoteEnd, to: guestEnd, flags: flagRST, seq: 77}.packet()))
	in := segment{from: remoteEnd, to: slotEnd, flags: flagACK, seq: 77, ack: 9, data: noise(40)}.packet()
	wantFrame(t, "a segment in", b.receive(t, inbound(in)), outbound(segment{from: slotEnd, to: remoteEnd, flags: flagRST, seq: 9}.packet()))
	wantEqual(t, "passed", must(b.gate.trace())(t).Sent.Packets+must(b.gate.trace())(t).Received.Packets, 0)
}

func TestNothingAGuestIsAllowedOpensPrivateRanges(t *testing.T) {
	b := newBench(t)
	ok(t, b.gate.set(Policy{Allow: privateRanges, Deny: noInternet.Deny, Domains: []string{"*"}}))
	for _, r := range privateRanges {
		ok(t, b.gate.learn("inside.test.", []netip.Addr{r.Addr()}))
		b.want(t, false, netip.AddrPortFrom(r.Addr(), 80).String())
	}
	for _, to := range []netip.Addr{testNode, slotEnd.Addr().Next(), netip.MustParseAddr("169.254.169.254")} {
		ok(t, b.gate.learn("inside.test.", []netip.Addr{to}))
		wantFrame(t, "to "+to.String(), b.send(t, outbound(datagram(guestEnd, netip.AddrPortFrom(to, 80), nil))), nil)
	}
}

func TestUnassignedSlotIsSilent(t *testing.T) {
	b := newBench(t)
	ok(t, b.gate.close())
	for _, to := range []netip.AddrPort{remoteEnd, gatewayDNS, netip.MustParseAddrPort("192.168.0.1:80")} {
		wantFrame(t, "SYN", b.send(t, outbound(segment{from: guestEnd, to: to, flags: flagSYN}.packet())), nil)
		wantFrame(t, "datagram", b.send(t, outbound(datagram(guestEnd, to, nil))), nil)
	}
	wantFrame(t, "segment in", b.receive(t, inbound(segment{from: remoteEnd, to: slotEnd, flags: flagACK}.packet())), nil)
	answer := segment{from: guestEnd, to: netip.AddrPortFrom(api.GatewayAddr, 50000), flags: flagSYN | flagACK}
	wantEqual(t, "it answers the node", b.send(t, outbound(answer.packet())) != nil, true)
}

func TestOpenRanges(t *testing.T) {
	b := newBench(t, openRanges(t, "lan=10.0.0.0/8", "model=192.168.5.0/24:8000-8003", "metrics=192.168.5.7:9100", "mirror=198.51.100.9")...)
	open := []string{"10.1.2.3:22", "192.168.5.1:8000", "192.168.5.7:8003", "192.168.5.7:9100", "198.51.100.9:80"}
	for _, p := range []Policy{{}, noInternet} {
		ok(t, b.gate.set(p))
		b.want(t, true, open...)
		b.want(t, false, "10.117.3.10:80", "192.168.5.1:7999", "192.168.5.1:8004", "192.168.5.1:9100", "192.168.5.1:0", "192.168.6.1:8000")
	}
	model := netip.MustParseAddrPort("192.168.5.1:8000")
	for name, p := range shapes(guestEnd, model, unix.IPPROTO_UDP, noise(32)) {
		wantEqual(t, name+" passes", b.send(t, outbound(p)) != nil, p[9] == unix.IPPROTO_UDP)
	}
	tooBig := icmpPacket(netip.MustParseAddr("172.16.0.1"), slotEnd.Addr(), icmpUnreachable, datagram(slotEnd, model, nil))
	wantEqual(t, "a router's error passes", b.receive(t, inbound(tooBig)) != nil, true)

	ok(t, b.gate.set(Policy{Deny: prefixes("0.0.0.0/0", "10.0.0.0/8", "192.168.0.0/16", "198.51.100.9/32"), Allow: prefixes("192.168.5.1/32")}))
	b.want(t, true, "192.168.5.1:8000")
	b.want(t, false, "10.1.2.3:22", "192.168.5.7:8000", "192.168.5.1:22", "198.51.100.9:80")
}

func TestBadOpenRanges(t *testing.T) {
	for text, want := range map[string]string{
		"10.0.0.1":               "is not NAME=",
		"a=model.test":           "is not NAME=",
		"a=10.0.0.256":           "no IPv4 address",
		"a=10.0.0.1:0":           "from 1 to 65535",
		"a=10.0.0.1:65536":       "from 1 to 65535",
		"a=10.0.0.1:9-8":         "the lower first",
		"a=10.0.0.1/8":           "did you mean 10.0.0.0/8",
		"a=10.117.0.1:8000":      "sandboxes' own",
		"a=127.0.0.1:8000":       "one of its links",
		"a=0.0.0.0/0":            "overlaps",
		"a=169.254.0.22:80-8000": "overlaps",
	} {
		r, err := ParseOpenRange(text)
		if err == nil {
			wantEqual(t, "text", r.String(), text)
			err = CheckOpenRanges(DefaultCIDR, []OpenRange{r})
		}
		wantMention(t, err, want)
	}
}

// Both policies deny the peer, each by a rule inside a range that would pass without it.
func TestChangeOfPolicyIsAtomic(t *testing.T) {
	b := newBench(t)
	policies := []Policy{{Deny: prefixes("203.0.113.0/24", "192.0.2.0/24")}, {Deny: prefixes("203.0.113.9/32"), Allow: prefixes("192.0.2.0/24")}}
	ok(t, b.gate.set(policies[0]))
	var (
		changing sync.WaitGroup
		done     atomic.Bool
	)
	changing.Go(func() {
		defer done.Store(true)
		for i := range 5000 {
			if err := b.gate.set(policies[i%2]); err != nil {
				t.Error(err)
			}
		}
	})
	var skb [48]uint32
	skb[9] = tapIndex(slotEnd.Addr())
	for sent := false; !sent || !done.Load(); sent = true {
		must(b.AenvFromGuest.Run(&cilium.RunOptions{Data: outbound(datagram(guestEnd, remoteEnd, nil)), Context: skb, Repeat: 1000}))(t)
	}
	changing.Wait()
	sent := must(b.gate.trace())(t).Sent
	wantEqual(t, "passed", sent.Packets, 0)
	wantEqual(t, "denied", sent.Drops[Denied] > 0, true)
}

func TestDomainPatterns(t *testing.T) {
	d := newDomains([]string{"Exact.test", "*.wild.test."})
	for name, want := range map[string]bool{
		"exact.test.": true, "a.wild.test.": true, "a.b.wild.test.": true,
		"a.exact.test.": false, "wild.test.": false, "awild.test.": false, `a\.wild.test.`: false, "exact.test.evil.": false, "test.": false, ".": false,
	} {
		wantEqual(t, name, d.match(name), want)
	}
	wantEqual(t, "*", newDomains([]string{"*"}).match("any.test."), true)
}

func TestResolvedAddressesAreBounded(t *testing.T) {
	b := newBench(t)
	nth := func(i int) netip.AddrPort { return netip.AddrPortFrom(fromNumber(11<<24+uint32(i)), 443) }
	ok(t, b.gate.set(Policy{Deny: append(prefixes("11.0.0.2/32"), Internet), Allow: prefixes("11.0.0.3/32"), Domains: []string{"*.test"}}))
	ok(t, b.gate.learn("busy.test.", []netip.Addr{nth(0).Addr()}))
	wantEqual(t, "reached", b.reaches(t, nth(0)), true)
	for i := 1; i < maxResolved+10; i++ {
		ok(t, b.gate.learn(fmt.Sprintf("n%d.test.", i), []netip.Addr{nth(i).Addr()}))
	}
	for i, want := range map[int]bool{0: true, 1: false, 2: false, 3: true, 10: false, 11: true, maxResolved + 9: true} {
		wantEqual(t, "reaches "+nth(i).String(), b.reaches(t, nth(i)), want)
	}
	wantEqual(t, "answers", len(b.gate.resolved()), maxResolved)
	wantEqual(t, "rules", entries(t, b.AenvRules), maxResolved+3)
}

func TestAnAnswerKeepsAllItsAddresses(t *testing.T) {
	b := newBench(t)
	nth := func(i int) netip.AddrPort { return netip.AddrPortFrom(fromNumber(11<<24+uint32(i)), 443) }
	ok(t, b.gate.set(Policy{Deny: []netip.Prefix{Internet}, Domains: []string{"*.test"}}))
	for i := range maxResolved {
		ok(t, b.gate.learn("busy.test.", []netip.Addr{nth(i).Addr()}))
		wantEqual(t, "reached", b.reaches(t, nth(i)), true)
	}
	var many []netip.Addr
	for i := range 100 {
		many = append(many, nth(maxResolved+i).Addr())
	}
	ok(t, b.gate.learn("many.test.", many))
	for _, addr := range many {
		wantEqual(t, "reaches "+addr.String(), b.reaches(t, netip.AddrPortFrom(addr, 443)), true)
	}
	wantEqual(t, "answers", len(b.gate.resolved()), maxResolved)
}

func TestRateLimit(t *testing.T) {
	b := newBench(t)
	const perSecond = 1e6 / 8
	out, in := outbound(datagram(guestEnd, remoteEnd, noise(1400))), inbound(datagram(remoteEnd, slotEnd, noise(1400)))
	for _, c := range []struct {
		policy        Policy
		limited, free func() []byte
	}{
		{Policy{SendMbps: 1}, func() []byte { return b.send(t, out) }, func() []byte { return b.receive(t, in) }},
		{Policy{ReceiveMbps: 1}, func() []byte { return b.receive(t, in) }, func() []byte { return b.send(t, out) }},
	} {
		ok(t, b.gate.set(c.policy))
		start, passed := time.Now(), 0
		for range 500 {
			passed += len(c.limited())
			wantEqual(t, "the other direction passes", c.free() != nil, true)
			wantEqual(t, "the node's traffic passes", b.reachesNode(t), true)
		}
		least, most := 0.25*perSecond, (0.25+time.Since(start).Seconds())*perSecond+float64(len(out))
		if float64(passed) < least || float64(passed) > most {
			t.Errorf("%+v passed %d bytes, want from %.0f to %.0f", c.policy, passed, least, most)
		}
		for deadline := time.Now().Add(patience); c.limited() == nil; time.Sleep(time.Millisecond) {
			wantEqual(t, "the allowance comes back", time.Now().Before(deadline), true)
		}
	}
}

func (b bench) reachesNode(t *testing.T) bool {
	return b.send(t, outbound(datagram(guestEnd, netip.AddrPortFrom(api.GatewayAddr, 50000), noise(1400)))) != nil &&
		b.receive(t, inbound(datagram(netip.AddrPortFrom(testNode, 50000), slotEnd, noise(1400)))) != nil
}

func TestRecentDrops(t *testing.T) {
	b := newBench(t)
	ok(t, b.gate.set(noInternet))
	before := time.Now()
	for port := range uint16(recentDrops + 5) {
		for range 3 {
			b.send(t, outbound(datagram(guestEnd, netip.AddrPortFrom(remoteEnd.Addr(), port), nil)))
		}
	}
	b.receive(t, inbound(datagram(remoteEnd, slotEnd, nil)))
	b.gate.mayAsk("a.test.")
	b.gate.mayAsk("a.test.")
	ok(t, b.gate.close())

	recent := must(b.gate.trace())(t).Recent
	wantEqual(t, "runs", len(recent), recentDrops+1)
	for i := range recent {
		wantEqual(t, "is recent", recent[i].Time.Sub(before).Abs() < patience, true)
		recent[i].Time = time.Time{}
	}
	for _, want := range []Drop{
		{Count: 3, Reason: Denied, Sent: true, Protocol: unix.IPPROTO_UDP, Peer: netip.AddrPortFrom(remoteEnd.Addr(), 6)},
		{Count: 1, Reason: Denied, Protocol: unix.IPPROTO_UDP, Peer: remoteEnd},
		{Count: 2, Reason: NameDenied, Sent: true, Name: "a.test"},
	} {
		wantEqual(t, fmt.Sprintf("%+v is among %+v", want, recent), slices.Contains(recent, want), true)
	}
}
