package ebpf

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	cilium "github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"agentenv/envd/api"
)

// These tests hand frames to the programs with BPF_PROG_TEST_RUN. Nothing is sent.

const verdictDrop, verdictRedirect = 2, 7

var (
	testPorts = dnsPorts{udp: 40053, tcp: 41053}
	testNode  = nodeAddr(DefaultCIDR)
	slotEnd   = netip.MustParseAddrPort("10.117.3.9:40000")
	remoteEnd = netip.MustParseAddrPort("203.0.113.9:443")
)

type bench struct {
	*datapath
	gate *gate
}

func newBench(t *testing.T, opened ...OpenRange) bench {
	d := keep(loadDatapath(DefaultCIDR, testPorts, opened))(t)
	ok(t, d.add(slotEnd.Addr()))
	b := bench{d, newGate(d, slotEnd.Addr())}
	ok(t, b.gate.set(Policy{}))
	return b
}

// run returns the frame that the program redirects, or nil if it drops it.
func run(t *testing.T, program *cilium.Program, index uint32, frame []byte) []byte {
	t.Helper()
	var skb [48]uint32 // struct __sk_buff
	skb[9] = index     // ingress_ifindex
	options := cilium.RunOptions{Data: frame, DataOut: make([]byte, len(frame)+256), Context: skb}
	if verdict := must(program.Run(&options))(t); verdict != verdictDrop {
		wantEqual(t, "verdict", verdict, verdictRedirect)
		return options.DataOut
	}
	return nil
}

func (b bench) send(t *testing.T, frame []byte) []byte {
	t.Helper()
	return run(t, b.AenvFromGuest, tapIndex(slotEnd.Addr()), frame)
}

func (b bench) receive(t *testing.T, frame []byte) []byte {
	t.Helper()
	return run(t, b.AenvToGuest, vethIndex(slotEnd.Addr()), frame)
}

func wantFrame(t *testing.T, what string, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Errorf("%s:\n got %x\nwant %x", what, got, want)
	}
}

// shapes builds one packet of every kind from one end to the other.
func shapes(from, to netip.AddrPort, protocol byte, data []byte) map[string][]byte {
	build := func(from, to netip.AddrPort) []byte {
		if protocol == unix.IPPROTO_TCP {
			return segment{from: from, to: to, flags: flagACK, data: data}.packet()
		}
		return datagram(from, to, data)
	}
	p, back := build(from, to), build(to, from)
	a, b := from.Addr(), to.Addr()
	all := map[string][]byte{
		"whole":                  p,
		"padded":                 append(slices.Clone(p), 0, 0, 0),
		"first fragment":         fragment(p, 0, 24),
		"last fragment":          fragment(p, 24, len(p)-ipLen),
		"echo":                   icmpPacket(a, b, icmpEcho, data),
		"other protocol":         ipPacket(a, b, unix.IPPROTO_GRE, 0, data),
		"error":                  icmpPacket(a, b, icmpUnreachable, back),
		"error, short quote":     icmpPacket(a, b, icmpTimeExceeded, back[:ipLen+8]),
		"error about a fragment": icmpPacket(a, b, icmpUnreachable, fragment(back, 24, 32)),
		"error about an echo":    icmpPacket(a, b, icmpTimeExceeded, icmpPacket(b, a, icmpEcho, data)),
	}
	if protocol == unix.IPPROTO_UDP {
		all["no checksum"] = with(p, ipLen+6, 0, 0)
		all["error, no checksum"] = icmpPacket(a, b, icmpUnreachable, with(back, ipLen+6, 0, 0))
	}
	return all
}

func TestTranslation(t *testing.T) {
	b := newBench(t)
	random := rand.New(rand.NewPCG(1, 2))
	for protocol, dnsPort := range map[byte]uint16{unix.IPPROTO_TCP: testPorts.tcp, unix.IPPROTO_UDP: testPorts.udp} {
		for _, peer := range []struct{ inside, outside netip.AddrPort }{
			{remoteEnd, remoteEnd},
			{netip.AddrPortFrom(remoteEnd.Addr(), 53), netip.AddrPortFrom(remoteEnd.Addr(), 53)},
			{netip.AddrPortFrom(api.GatewayAddr, 50000), netip.AddrPortFrom(testNode, 50000)},
			{netip.AddrPortFrom(api.GatewayAddr, 53), netip.AddrPortFrom(testNode, dnsPort)},
		} {
			for range 20 {
				data := noise(32 + random.IntN(1200))
				want := shapes(slotEnd, peer.outside, protocol, data)
				for name, p := range shapes(guestEnd, peer.inside, protocol, data) {
					wantFrame(t, name+" to "+peer.inside.String(), b.send(t, outbound(p)), outbound(want[name]))
				}
				want = shapes(peer.inside, guestEnd, protocol, data)
				for name, p := range shapes(peer.outside, slotEnd, protocol, data) {
					wantFrame(t, name+" from "+peer.outside.String(), b.receive(t, inbound(p)), inbound(want[name]))
				}
			}
		}
	}
}

func TestDeniedDestinations(t *testing.T) {
	b := newBench(t)
	for _, text := range []string{
		"0.0.0.0", "0.255.255.255", "10.0.0.0", "10.117.0.1", "10.117.3.10", "10.255.255.255", "100.64.0.0",
		"100.127.255.255", "127.0.0.1", "168.63.129.16", "169.254.0.21", "169.254.169.254", "172.16.0.0", "172.31.255.255",
		"192.0.0.192", "192.88.99.1", "192.168.0.0", "192.168.255.255", "198.18.0.0", "198.19.255.255", "224.0.0.1",
		"239.255.255.255", "240.0.0.0", "255.255.255.255",
	} {
		to := netip.AddrPortFrom(netip.MustParseAddr(text), 80)
		for name, p := range shapes(guestEnd, to, unix.IPPROTO_UDP, noise(32)) {
			wantFrame(t, name+" to "+text, b.send(t, outbound(p)), nil)
		}
		syn := segment{from: guestEnd, to: to, flags: flagSYN, seq: 9, data: noise(5)}
		wantFrame(t, "SYN to "+text, b.send(t, outbound(syn.packet())),
			inbound(segment{from: to, to: guestEnd, flags: flagRST | flagACK, ack: 15}.packet()))
		ack := segment{from: guestEnd, to: to, flags: flagACK, seq: 9, ack: 77}
		wantFrame(t, "ACK to "+text, b.send(t, outbound(ack.packet())),
			inbound(segment{from: to, to: guestEnd, flags: flagRST, seq: 77}.packet()))
		wantFrame(t, "RST to "+text, b.send(t, outbound(segment{from: guestEnd, to: to, flags: flagRST}.packet())), nil)
	}
	for _, text := range []string{
		"1.0.0.0", "9.255.255.255", "11.0.0.0", "100.63.255.255", "100.128.0.0", "126.255.255.255", "128.0.0.0",
		"169.253.255.255", "169.255.0.0", "172.15.255.255", "172.32.0.0", "192.0.2.1", "192.167.255.255", "192.169.0.0",
		"198.17.255.255", "198.20.0.0", "198.51.100.1", "223.255.255.255",
	} {
		to := netip.AddrPortFrom(netip.MustParseAddr(text), 80)
		wantFrame(t, "to "+text, b.send(t, outbound(datagram(guestEnd, to, nil))), outbound(datagram(slotEnd, to, nil)))
	}
}

func malformed(from, to netip.AddrPort) map[string][]byte {
	tcp := segment{from: from, to: to, flags: flagSYN, data: noise(20)}.packet()
	back := datagram(to, from, noise(20))
	report := func(quote []byte) []byte { return icmpPacket(from.Addr(), to.Addr(), icmpUnreachable, quote) }
	return map[string][]byte{
		"version 6":                with(tcp, 0, 0x65),
		"short IP header":          with(tcp, 0, 0x44),
		"IP options":               with(tcp, 0, 0x46),
		"length 0":                 with(tcp, 2, 0, 0),
		"cut short":                tcp[:len(tcp)-1],
		"TCP header in padding":    with(tcp, 2, 0, ipLen+10),
		"tiny first fragment":      fragment(tcp, 0, 8),
		"fragment over the flags":  fragment(tcp, 8, 24),
		"short UDP header":         ipPacket(from.Addr(), to.Addr(), unix.IPPROTO_UDP, 0, noise(7)),
		"short ICMP header":        ipPacket(from.Addr(), to.Addr(), unix.IPPROTO_ICMP, 0, []byte{icmpEcho}),
		"error with no quote":      report(nil),
		"error with a short quote": report(back[:ipLen+7]),
		"error quoting options":    report(with(back, 0, 0x46)),
		"error about a stranger":   report(datagram(remoteEnd, remoteEnd, nil)),
	}
}

func TestRefusedFrames(t *testing.T) {
	b := newBench(t)
	good := outbound(datagram(guestEnd, remoteEnd, noise(40)))
	sent := map[string][]byte{
		"IPv6":                      with(good, 12, 0x86, 0xdd),
		"VLAN":                      slices.Concat(good[:12], []byte{0x81, 0, 0, 1}, good[12:]),
		"source of the slot":        outbound(datagram(slotEnd, remoteEnd, nil)),
		"source of the gateway":     outbound(datagram(netip.AddrPortFrom(api.GatewayAddr, 1), remoteEnd, nil)),
		"spoofed, denied":           outbound(segment{from: remoteEnd, to: slotEnd, flags: flagSYN}.packet()),
		"the forwarder's real port": outbound(datagram(guestEnd, netip.AddrPortFrom(api.GatewayAddr, testPorts.udp), nil)),
	}
	for name, p := range malformed(guestEnd, remoteEnd) {
		sent[name] = outbound(p)
	}
	for name, frame := range sent {
		wantFrame(t, "sent "+name, b.send(t, frame), nil)
	}

	received := malformed(remoteEnd, slotEnd)
	received["from the gateway's address"] = datagram(netip.AddrPortFrom(api.GatewayAddr, 1), slotEnd, nil)
	received["from the guest's address"] = datagram(guestEnd, slotEnd, nil)
	received["for another slot"] = datagram(remoteEnd, netip.AddrPortFrom(slotEnd.Addr().Next(), 1), nil)
	received["a stranger's error about the node"] = icmpPacket(remoteEnd.Addr(), slotEnd.Addr(), icmpUnreachable,
		datagram(slotEnd, netip.AddrPortFrom(testNode, 1), nil))
	for name, p := range received {
		wantFrame(t, "received "+name, b.receive(t, inbound(p)), nil)
	}

	wantFrame(t, "with no slot", run(t, b.AenvFromGuest, tapIndex(slotEnd.Addr().Next()), good), nil)
	b.send(t, good)
	wantEqual(t, "stats", must(b.gate.trace())(t).Stats, Stats{
		Sent:     Counters{Bytes: uint64(len(good)), Packets: 1, Drops: [Reasons]uint64{Malformed: 15, Spoofed: 5}},
		Received: Counters{Drops: [Reasons]uint64{Malformed: 13, Spoofed: 3, Private: 2}},
	})
}

func TestErrorFromPrivateRouterPasses(t *testing.T) {
	router := netip.MustParseAddr("10.0.0.1")
	got := newBench(t).receive(t, inbound(icmpPacket(router, slotEnd.Addr(), icmpUnreachable, datagram(slotEnd, remoteEnd, nil))))
	wantFrame(t, "error", got, inbound(icmpPacket(router, guestEnd.Addr(), icmpUnreachable, datagram(guestEnd, remoteEnd, nil))))
}

func TestARP(t *testing.T) {
	b := newBench(t)
	header := []byte{8, 6, 0, 1, 8, 0, 6, 4, 0}
	request := func(target netip.Addr) []byte {
		return slices.Concat(bytes.Repeat([]byte{0xff}, 6), api.GuestMAC, header, []byte{1},
			api.GuestMAC, guestEnd.Addr().AsSlice(), make([]byte, 6), target.AsSlice())
	}
	reply := slices.Concat(api.GuestMAC, api.GatewayMAC, header, []byte{2},
		api.GatewayMAC, api.GatewayAddr.AsSlice(), api.GuestMAC, guestEnd.Addr().AsSlice())
	wantFrame(t, "for the gateway", b.send(t, request(api.GatewayAddr)), reply)
	wantFrame(t, "for the node", b.send(t, request(testNode)), nil)
	wantFrame(t, "a reply", b.send(t, reply), nil)
	wantFrame(t, "cut short", b.send(t, request(api.GatewayAddr)[:ethLen+20]), nil)
}
