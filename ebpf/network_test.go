package ebpf

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"agentenv/ebpf/internal/namespace"
	"agentenv/envd/api"
)

func wantMention(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want one that mentions %q", err, text)
	}
}

// nodeState lists the node's links, routes, tables and rules.
func nodeState(t *testing.T) string {
	t.Helper()
	var state []any
	for _, l := range must(netlink.LinkList())(t) {
		state = append(state, l.Attrs().Name)
	}
	for _, r := range must(allRoutes())(t) {
		state = append(state, r.Dst)
	}
	var conn nftables.Conn
	for _, table := range must(conn.ListTables())(t) {
		state = append(state, table.Name)
	}
	for _, c := range must(hostChains(&conn))(t) {
		state = append(state, c, len(c.rules))
	}
	return fmt.Sprintln(state...)
}

func descriptors(t *testing.T) int { return len(must(os.ReadDir("/proc/self/fd"))(t)) }

func flows(t *testing.T, addr netip.Addr) (count int) {
	for _, f := range must(netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_INET))(t) {
		if addrOf(f.Forward.SrcIP) == addr || addrOf(f.Forward.DstIP) == addr {
			count++
		}
	}
	return count
}

func TestCheckChangesNothing(t *testing.T) {
	const forwarding = "/proc/sys/net/ipv4/ip_forward"
	ok(t, os.WriteFile(forwarding, []byte("0"), 0))
	before := nodeState(t)
	ok(t, Check())
	wantEqual(t, "the node", nodeState(t), before)
	wantEqual(t, "forwarding", string(must(os.ReadFile(forwarding))(t)), "0\n")
}

func TestCloseLeavesNothing(t *testing.T) {
	ok(t, Check()) // opens what the runtime keeps for good
	before, held := nodeState(t), descriptors(t)
	n := open(t, Config{})
	slots := make([]*Slot, 12)
	errs := make([]error, len(slots))
	var attaching sync.WaitGroup
	for i := range slots {
		attaching.Go(func() { slots[i], errs[i] = n.Attach(vmmUID) })
	}
	attaching.Wait()
	ok(t, errors.Join(errs...))

	for _, s := range slots {
		index := must(netlink.LinkByName(linkName(s.Addr())))(t).Attrs().Index
		neighbours := must(netlink.NeighList(index, netlink.FAMILY_ALL))(t)
		if len(neighbours) != 1 || neighbours[0].State != netlink.NUD_PERMANENT {
			t.Errorf("%s has entries that count towards the neighbour table's limit: %v", s.Addr(), neighbours)
		}
	}

	s := slots[0]
	vmm := keep(openTap(s.Namespace(), vmmUID, false))(t) // keeps the namespace alive
	ok(t, s.Close())
	if _, err := netlink.LinkByName(linkName(s.Addr())); err == nil {
		t.Error("the link outlived its slot")
	}
	_, err := dialFromNode("tcp", netip.AddrPortFrom(s.Addr(), 80))
	wantError(t, err, unix.EHOSTUNREACH)
	wantError(t, s.SetPolicy(Policy{}), ErrClosed)
	ok(t, s.Close())
	ok(t, vmm.Close())

	ok(t, n.Close())
	wantEqual(t, "the node", nodeState(t), before)
	wantEqual(t, "descriptors", descriptors(t), held)
	_, err = n.Attach(vmmUID)
	wantError(t, err, ErrClosed)
}

func TestTapBelongsToItsOwner(t *testing.T) {
	s := keep(open(t, Config{}).Attach(vmmUID))(t)
	_, err := openTap(s.Namespace(), vmmUID+1, false)
	wantError(t, err, unix.EPERM)
	tap := must(namespace.Get(s.Namespace(), func() (netlink.Link, error) { return netlink.LinkByName(TapName) }))(t)
	wantEqual(t, "MAC", tap.Attrs().HardwareAddr.String(), api.GatewayMAC.String())
}

func TestFailedAttachIsUndone(t *testing.T) {
	n := open(t, Config{CIDR: netip.MustParsePrefix("10.117.0.0/30")})
	_, err := n.Attach(-1)
	wantMention(t, err, "not a uid")

	// Another route to the only address fails the last step.
	obstacle := &netlink.Route{Type: unix.RTN_BLACKHOLE, Dst: ipNet(netip.MustParsePrefix("10.117.0.2/32"))}
	ok(t, netlink.RouteAdd(obstacle))
	before, held := nodeState(t), descriptors(t)
	_, err = n.Attach(vmmUID)
	wantError(t, err, unix.EEXIST)
	wantEqual(t, "the node", nodeState(t), before)
	wantEqual(t, "descriptors", descriptors(t), held)
	ok(t, netlink.RouteDel(obstacle))
	keep(n.Attach(vmmUID))(t)
}

func TestReusedAddressStartsClean(t *testing.T) {
	n := open(t, Config{CIDR: netip.MustParsePrefix("10.117.0.0/30")})
	host := newHost(t, "203.0.113.2/24")
	first := newGuest(t, n)
	_, err := n.Attach(vmmUID)
	wantError(t, err, ErrFull)

	p := keep(host.ListenPacket(0))(t)
	echoUDP(t, keep(first.dial("udp", addrPortOf(p.LocalAddr())))(t), p, 1)
	p = keep(first.listenPacket())(t)
	echoUDP(t, keep(dialFromNode("udp", at(first.Addr(), p.LocalAddr())))(t), p, 1)
	l := keep(first.listen())(t)
	stale := keep(dialFromNode("tcp", at(first.Addr(), l.Addr())))(t)
	echoTCP(t, stale, l, 1)
	wantEqual(t, "flows", flows(t, first.Addr()), 3)
	ok(t, first.Close())

	second := keep(n.Attach(vmmUID))(t)
	wantEqual(t, "address", second.Addr(), first.Addr())
	wantEqual(t, "flows", flows(t, second.Addr()), 0)
	wantError(t, readError(t, stale, 100, patience), unix.ECONNRESET)
	wantEqual(t, "stats", must(second.Stats())(t), Stats{})
}

func TestAddressesAreReusedLastAndScrubbedFirst(t *testing.T) {
	const size = 253
	cidr := netip.MustParsePrefix("10.117.0.0/24")
	dirty := map[netip.Addr]bool{}
	pool := newAddressPool(cidr, func(stale func(netip.Addr) bool) error {
		for addr := range dirty {
			dirty[addr] = dirty[addr] && !stale(addr)
		}
		return nil
	})
	for i := range uint32(3 * size) {
		addr := must(pool.take())(t)
		wantEqual(t, "address", addr, fromNumber(number(cidr.Addr())+2+i%size))
		wantEqual(t, "dirty", dirty[addr], false)
		dirty[addr] = true
		ok(t, pool.release(addr))
	}
}

func TestOpenRefuses(t *testing.T) {
	open(t, Config{})
	newHost(t, "192.168.77.2/24")
	g := newGuest(t, open(t, Config{CIDR: netip.MustParsePrefix("10.118.0.0/16")}))
	before := nodeState(t)
	for cidr, want := range map[string]string{
		"10.117.0.0/16":   "another running server",
		"10.118.0.0/24":   "another server's route to 10.118.0.",
		"192.168.0.0/16":  "the host's route to 192.168.77.",
		"192.168.77.8/29": "the host's route to 192.168.77.",
		"203.0.113.0/24":  "not a private range",
		"10.119.0.1/16":   "did you mean 10.119.0.0/16",
		"10.0.0.0/8":      "from /16 to /30",
		"fd00::/16":       "IPv4",
	} {
		_, err := Open(Config{CIDR: netip.MustParsePrefix(cidr), Resolvers: noResolver})
		wantMention(t, err, want)
	}
	wantEqual(t, "the node", nodeState(t), before)
	ping(t, g.network.node, g.Addr(), 1)
}

func TestTwoNetworksCoexist(t *testing.T) {
	host := newHost(t, "203.0.113.2/24")
	first := open(t, Config{})
	a, b := newGuest(t, first), newGuest(t, open(t, Config{CIDR: netip.MustParsePrefix("10.118.0.0/16")}))
	ping(t, a.inside, host.Addr(), 1)
	_, err := a.dial("tcp", at(b.Addr(), keep(b.listen())(t).Addr()))
	wantError(t, err, unix.ECONNREFUSED)
	ping(t, b.inside, host.Addr(), 1)
	ok(t, first.Close())
	ping(t, b.inside, host.Addr(), 2)
}

// TestOpenAfterCrash runs itself again as a server that dies, while this
// process, like a VMM, keeps the slot's namespace alive.
func TestOpenAfterCrash(t *testing.T) {
	const role = "AENV_TEST_CRASH"
	if os.Getenv(role) != "" {
		s := must(open(t, Config{}).Attach(vmmUID))(t)
		must(must(dialFromNode("udp", netip.AddrPortFrom(s.Addr(), 9)))(t).Write([]byte("x")))(t)
		ok(t, unix.Sendmsg(3, []byte{0}, unix.UnixRights(int(s.Namespace().Fd())), nil, 0))
		ok(t, unix.Kill(os.Getpid(), unix.SIGKILL))
	}
	addHostChain(t, filterChain("filter", nftables.TableFamilyIPv4, nftables.ChainHookForward, nftables.ChainPolicyDrop))
	before := nodeState(t)

	// The namespace lives for as long as its descriptor waits in the socket.
	pair := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0))(t)
	keep(os.NewFile(uintptr(pair[0]), "vmm"), nil)(t)
	server := exec.Command(must(os.Executable())(t), "-test.run=^TestOpenAfterCrash$")
	server.ExtraFiles = []*os.File{keep(os.NewFile(uintptr(pair[1]), "server"), nil)(t)}
	// It stays in this process's namespaces, as isolate.Main's own child does.
	server.Env = append(os.Environ(), role+"=1", fmt.Sprintf("AENV_ISOLATED_BY=%d", os.Getpid()))
	wantMention(t, server.Run(), "killed")
	addr := nodeAddr(DefaultCIDR).Next()
	must(net.InterfaceByName(linkName(addr)))(t)
	wantEqual(t, "flows", flows(t, addr), 1)

	n := open(t, Config{})
	g := newGuest(t, n)
	wantEqual(t, "flows", flows(t, addr), 0)
	ping(t, n.node, g.Addr(), 1)
	ok(t, n.Close())
	wantEqual(t, "the node", nodeState(t), before)
}

func BenchmarkAttach(b *testing.B) {
	n := open(b, Config{})
	for b.Loop() {
		must(n.Attach(vmmUID))(b)
	}
}

// BenchmarkFirstPolicy times what a policy adds to a start.
func BenchmarkFirstPolicy(b *testing.B) {
	n := open(b, Config{})
	s := must(n.Attach(vmmUID))(b)
	for name, p := range map[string]Policy{"none": {}, "allow list": {Allow: prefixes("192.0.2.0/24"), Deny: noInternet.Deny, Domains: []string{"*.test"}}} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				ok(b, s.SetPolicy(p))
				s.gate.enforce(ruleSet{}, 0, 0)
			}
		})
	}
}
