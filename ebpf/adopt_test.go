package ebpf

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"agentenv/ebpf/internal/namespace"
)

const (
	crashRole  = "AENV_TEST_PINS"
	sharedPins = "maps/aenv_ending maps/aenv_opened maps/aenv_policies maps/aenv_private maps/aenv_rules maps/aenv_slots maps/aenv_totals " +
		"programs/aenv_from_guest programs/aenv_to_guest"
)

var sitePolicy = Policy{Deny: noInternet.Deny, Domains: []string{"*.site.test"}}

func pinned(t *testing.T, root string) string {
	paths := must(filepath.Glob(root + "/*/*/*"))(t)
	return strings.ReplaceAll(strings.Join(paths, " "), root+"/10_117_0_0_16/", "")
}

func pinsWith(orphans ...orphan) (links string) {
	for _, o := range orphans {
		links += fmt.Sprintf("links/10_117_0_%[1]d_from_guest links/10_117_0_%[1]d_to_guest ", o.addr.As4()[3])
	}
	return links + sharedPins
}

// orphan is a guest whose server has died. The test holds its namespaces, as a VMM would.
type orphan struct {
	*guest
	addr netip.Addr
	ns   *os.File
}

// crashWith runs the test again as a server that makes slots under sitePolicy, whose guests have resolved 203.0.113.2, and is killed.
func crashWith(t *testing.T, count int) (root string, orphans []orphan) {
	if root := os.Getenv(crashRole); root != "" {
		n := open(t, Config{Pins: root})
		for range count {
			s, inside, err := n.AttachNative()
			ok(t, err)
			ok(t, s.SetPolicy(sitePolicy))
			ok(t, s.gate.learn("www.site.test.", []netip.Addr{netip.MustParseAddr("203.0.113.2")}))
			ok(t, unix.Sendmsg(3, []byte{0}, unix.UnixRights(int(s.Namespace().Fd()), int(inside.Fd())), nil, 0))
		}
		ok(t, unix.Kill(os.Getpid(), unix.SIGKILL))
	}
	root = filepath.Join(t.TempDir(), "bpf")
	pair := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0))(t)
	keep(os.NewFile(uintptr(pair[0]), "vmm"), nil)(t)
	server := exec.Command(must(os.Executable())(t), "-test.run=^"+t.Name()+"$")
	server.ExtraFiles = []*os.File{keep(os.NewFile(uintptr(pair[1]), "server"), nil)(t)}
	server.Env = append(os.Environ(), crashRole+"="+root, fmt.Sprintf("AENV_ISOLATED_BY=%d", os.Getpid()))
	wantMention(t, server.Run(), "killed")
	for addr := nodeAddr(DefaultCIDR).Next(); len(orphans) < count; addr = addr.Next() {
		rights := make([]byte, unix.CmsgSpace(8))
		_, _, _, _, err := unix.Recvmsg(pair[0], make([]byte, 1), rights, unix.MSG_CMSG_CLOEXEC)
		ok(t, err)
		fds := must(unix.ParseUnixRights(&must(unix.ParseSocketControlMessage(rights))(t)[0]))(t)
		file := func(fd int) *os.File { return keep(os.NewFile(uintptr(fd), "namespace"), nil)(t) }
		orphans = append(orphans, orphan{&guest{inside: file(fds[1])}, addr, file(fds[0])})
	}
	return root, orphans
}

// awaitCutOff returns when the slot has neither a link to the node nor a program.
func (o orphan) awaitCutOff(t *testing.T) {
	t.Helper()
	_, err := net.InterfaceByName(linkName(o.addr))
	wantMention(t, err, "no such network interface")
	for deadline := time.Now().Add(patience); ; time.Sleep(10 * time.Millisecond) {
		attached := must(namespace.Get(o.ns, func() (*link.QueryResult, error) {
			return link.QueryPrograms(link.QueryOptions{Target: int(tapIndex(o.addr)), Attach: cilium.AttachTCXIngress})
		}))(t)
		if len(attached.Programs) == 0 {
			return
		}
		wantEqual(t, "the old program is detached", time.Now().Before(deadline), true)
	}
}

func TestPinsOutliveACrash(t *testing.T) {
	root, orphans := crashWith(t, 1)
	g, allowed, denied := orphans[0], newHost(t, "203.0.113.2/24"), newHost(t, "198.51.100.2/24")
	wantEqual(t, "pins", pinned(t, root), pinsWith(g))
	g.wantEcho(t, allowed.Addr(), keep(allowed.Listen(0))(t))
	g.wantRefused(t, addrPortOf(keep(denied.Listen(0))(t).Addr()))

	n := open(t, Config{Pins: root})
	g.awaitCutOff(t)
	ok(t, must(n.Attach(vmmUID))(t).Close())
	wantEqual(t, "pins", pinned(t, root), sharedPins)
	ok(t, n.Close())
	ok(t, os.Remove(root)) // so it is empty, and no mount
}

func TestAdoption(t *testing.T) {
	if os.Getenv(crashRole) == "" {
		addHostChain(t, filterChain("filter", nftables.TableFamilyIPv4, nftables.ChainHookForward, nftables.ChainPolicyDrop))
	}
	before := nodeState(t)
	root, orphans := crashWith(t, 5)
	g, narrowed, mistaken, disowned, unkept := orphans[0], orphans[1], orphans[2], orphans[3], orphans[4]
	allowed, denied := newHost(t, "203.0.113.2/24"), newHost(t, "198.51.100.2/24")
	l, heard := keep(allowed.Listen(0))(t), keep(denied.ListenPacket(0))(t)
	flow, far := keep(g.dial("tcp", addrPortOf(l.Addr())))(t), keep(l.Accept())(t)
	carries := func() {
		t.Helper()
		ok(t, far.SetDeadline(time.Now().Add(patience)))
		must(flow.Write([]byte("x")))(t)
		must(far.Read(make([]byte, 1)))(t)
	}
	var (
		trying sync.WaitGroup
		done   atomic.Bool
	)
	stop := func() { done.Store(true); trying.Wait() }
	defer stop()
	leak := keep(g.dial("udp", addrPortOf(heard.LocalAddr())))(t)
	trying.Go(func() {
		for ; !done.Load(); time.Sleep(100 * time.Microsecond) {
			_, _ = leak.Write([]byte("x")) // the counters show that it was sent
		}
	})

	zone := startZone(t, map[string][]string{"new.site.test.": {"new.site.test. 0 A 203.0.113.3"}})
	cfg := Config{Pins: root, Resolvers: []netip.AddrPort{zone.addr}, Keep: []netip.Addr{g.addr, narrowed.addr, mistaken.addr, disowned.addr}}
	_, err := Open(Config{CIDR: netip.MustParsePrefix("10.118.0.0/16"), Keep: cfg.Keep})
	wantMention(t, err, "start with the earlier range")
	_, err = Open(Config{Pins: "/dev/null/bpf", Resolvers: noResolver, Keep: cfg.Keep})
	wantError(t, err, unix.ENOTDIR)
	carries()

	n := open(t, cfg)
	unkept.awaitCutOff(t)
	wantEqual(t, "pins", pinned(t, root), pinsWith(g, narrowed, mistaken, disowned))
	wantEqual(t, "exemptions", len(must(hostChains(new(nftables.Conn)))(t)[0].rules), 2)
	wantEqual(t, "a new slot's address", must(n.Attach(vmmUID))(t).Addr(), unkept.addr)
	carries()

	g.Slot = must(n.Adopt(g.addr, g.ns, sitePolicy))(t)
	carries()
	wantEqual(t, "seen from", echoTCP(t, keep(g.dial("tcp", addrPortOf(l.Addr())))(t), l, 1), allowed.NodeAddr())
	wantEqual(t, "records", len(g.ask(t, "udp", question("new.site.test.")).Answer), 1)
	wantEqual(t, "resolved", fmt.Sprint(g.Resolved()), "[{*.site.test 203.0.113.2} {new.site.test 203.0.113.3}]")
	wantSilence(t, heard)
	stop()
	wantEqual(t, "it tried", must(g.Stats())(t).Sent.Drops[Denied] > 0, true)

	// The server died after it had stored a policy, and before it had enforced it.
	must(n.Adopt(narrowed.addr, narrowed.ns, Policy{Deny: noInternet.Deny, Domains: []string{"other.test"}}))(t)
	narrowed.wantRefused(t, addrPortOf(l.Addr()))

	_, err = n.Adopt(mistaken.addr, must(namespace.New())(t), sitePolicy)
	wantMention(t, err, "another's")
	mistaken.awaitCutOff(t)
	disowned.wantEcho(t, allowed.Addr(), l)
	ok(t, n.Disown())
	disowned.awaitCutOff(t)
	_, err = n.Adopt(disowned.addr, disowned.ns, sitePolicy)
	wantMention(t, err, "no network was kept")
	carries()

	ok(t, n.Close())
	ok(t, os.Remove(root))
	ok(t, allowed.Close())
	ok(t, denied.Close())
	wantEqual(t, "the node", nodeState(t), before)
}
