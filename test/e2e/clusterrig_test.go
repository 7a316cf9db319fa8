package e2e

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"agentenv/cluster"
	"agentenv/cluster/etcdtest"
	"agentenv/ebpf/nettest"
	"agentenv/internal/e2b"
	"agentenv/internal/testenv"
	"agentenv/internal/trust"
)

// rig is a cluster of real processes, each in a network namespace of its own. The
// test's namespace routes between them, and has the S3 store.
type rig struct {
	*fleet
	// api is the cluster as its users see it, through the first gateway.
	api                  *server
	etcd                 *etcdtest.Server
	gateways, schedulers []*role
	members              []*member

	flags []string // that all of its processes take
	key   string
	hosts byte
}

// role is a gateway or a scheduler.
type role struct {
	*server
	verb string
}

// member is a node. Its own client reaches it from inside, whatever has been cut.
type member struct {
	*node
	id string
}

// newRig starts 2 gateways, 2 schedulers and 3 nodes, the last with args. When the test ends, all of
// them must be running. It then deletes everything through a gateway, and checks that nothing is left.
func newRig(t *testing.T, args ...string) *rig {
	r := newEmptyRig(t)
	for range 3 {
		r.addMember(args...)
	}
	r.startMembers()
	return r
}

// longOnACluster is slow for a test that starts many nodes or guests.
func longOnACluster(t *testing.T) {
	if slow(t); testenv.InLab() {
		t.Skip("on one emulated processor, a cluster takes over ten minutes to start")
	}
}

// newEmptyRig has no node yet.
func newEmptyRig(t *testing.T) *rig {
	r := &rig{fleet: newOSSFleet(t)}
	must(t, os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0))
	dir := t.TempDir()
	secretFile := filepath.Join(dir, "secret")
	must(t, os.WriteFile(secretFile, []byte(rand.Text()+rand.Text()+"\n"), 0o600))
	secret, err := trust.Load(secretFile)
	must(t, err)
	host := r.newHost()
	r.etcd = etcdtest.New(dir, netip.AddrPortFrom(host.Addr(), 2379).String(), "127.0.0.1:2380")
	r.etcd.Enter = host.Do
	must(t, r.etcd.Start())
	t.Cleanup(func() { r.etcd.Kill() })
	r.key, r.flags = secret.OperatorKey(), []string{"--etcd", r.etcd.Endpoint, "--cluster-secret-file", secretFile}
	for range 2 {
		r.schedulers = append(r.schedulers, r.newRole("scheduler", cluster.SchedulerPort, "--failover-after", "1h"))
		r.gateways = append(r.gateways, r.newRole("gateway", 8080))
	}
	r.api = r.gateways[0].server
	return r
}

func (r *rig) newHost() *nettest.Host {
	r.hosts++
	host, err := nettest.NewHost(netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 90, r.hosts, 2}), 24))
	must(r.t, err)
	r.t.Cleanup(func() { must(r.t, host.Close()) })
	return host
}

func (r *rig) newRole(verb string, port int, args ...string) *role {
	s := &server{t: r.t, home: r.t.TempDir(), host: r.newHost(), args: append(args, r.flags...)}
	s.Client = e2b.NewClient(fmt.Sprintf("http://%s:%d", s.host.Addr(), port), r.key)
	// This home is for the commands that call it.
	must(r.t, os.Mkdir(s.path("run"), 0o700))
	must(r.t, os.WriteFile(s.path("run/address"), []byte(s.URL), 0o600))
	must(r.t, os.WriteFile(s.path("api-key"), []byte(r.key), 0o600))
	p := &role{s, verb}
	r.t.Cleanup(func() {
		if r.t.Failed() {
			r.t.Logf("a %s's log:\n%s", verb, s.read("server.log"))
		}
		if s.cmd != nil {
			s.stop()
		}
	})
	p.start()
	return p
}

func (p *role) start() {
	p.t.Helper()
	p.spawn(append([]string{p.verb}, p.args...)...)
	eventually(p.t, func() error {
		if len(p.exited) > 0 {
			p.t.Fatalf("the %s has ended:\n%s", p.verb, p.read("server.log"))
		}
		return p.try("GET", "/ready", nil)
	})
}

// addMember prepares a node. The first has a base template already.
func (r *rig) addMember(args ...string) *member {
	m := &member{node: r.nodes[0]}
	if len(r.members) > 0 {
		home, err := os.MkdirTemp(scratch, "node")
		must(r.t, err)
		m.node = r.add(home)
	}
	m.host = r.newHost()
	way, err := net.Listen("tcp", net.JoinHostPort(m.host.NodeAddr().String(), "0"))
	must(r.t, err)
	forward(r.t, way, strings.TrimPrefix(m.store.URL, "http://"))
	m.args = slices.Concat(m.args, r.flags, []string{"--oss-endpoint", "http://" + way.Addr().String()}, args)
	r.members = append(r.members, m)
	return m
}

// startMembers starts them together, since each but the first has a guest to boot. On the
// lab's one processor that would starve the store, so there they take turns.
func (r *rig) startMembers() {
	r.t.Cleanup(r.dismantle)
	for _, m := range r.members {
		if m.launch(); testenv.InLab() {
			m.awaitServing(0)
		}
	}
	for _, m := range r.members {
		m.awaitServing(0)
		m.id = joinedLine.FindStringSubmatch(m.read("server.log"))[1]
	}
	r.awaitReady()
}

// awaitReady waits until every gateway and scheduler that runs knows every node to be ready.
func (r *rig) awaitReady() {
	r.t.Helper()
	for _, m := range r.members {
		r.awaitStatus(m, "ready")
	}
}

func (r *rig) awaitStatus(m *member, status string) {
	r.t.Helper()
	for _, p := range slices.Concat(r.schedulers, r.gateways) {
		eventually(r.t, func() error {
			if p.cmd == nil {
				return nil
			}
			var view cluster.NodeView
			if err := p.Call(r.t.Context(), "GET", "/nodes/"+m.id, nil, &view); err != nil || view.Status == status {
				return err
			}
			return fmt.Errorf("a %s has the node as %+v, want %s", p.verb, view, status)
		})
	}
}

func (r *rig) dismantle() {
	defer func() {
		for _, m := range r.members {
			if m.cmd != nil { // the test has failed
				m.lose()
			}
		}
	}()
	if r.t.Failed() {
		return
	}
	r.api.deleteEverything()
	eventually(r.t, func() error {
		for _, m := range r.members[1:] { // or they would hold for ten minutes what they have used
			m.collect()
		}
		return r.onlyBuiltIns(r.nodes[0])
	})
	eventually(r.t, r.etcdIsBare)
	for _, m := range r.members {
		m.stop()
		equal(r.t, filesUnder(m.path("work")), nil)
		eventually(r.t, func() error {
			if left := m.processes(); len(left) > 0 {
				return fmt.Errorf("a node has left %v", left)
			}
			return nil
		})
	}
}

// etcdIsBare fails while etcd has a key of any sandbox.
func (r *rig) etcdIsBare() error {
	for _, kind := range []string{"offers", "moved", "away"} {
		var found struct{ Kvs []struct{ Key []byte } }
		keys := object{"key": []byte("/aenv/" + kind + "/"), "range_end": []byte("/aenv/" + kind + "0")}
		if err := e2b.NewClient(r.etcd.Endpoint, "").Call(context.Background(), "POST", "/v3/kv/range", keys, &found); err != nil {
			return err
		}
		if len(found.Kvs) > 0 {
			return fmt.Errorf("etcd still has %s", found.Kvs)
		}
	}
	return nil
}

// forward passes l's connections on to an address in the test's namespace.
func forward(t testing.TB, l net.Listener, to string) {
	t.Cleanup(func() { l.Close() })
	go func() {
		for in, err := l.Accept(); err == nil; in, err = l.Accept() {
			out, err := net.Dial("tcp", to)
			if err != nil {
				in.Close()
				continue
			}
			for _, way := range [][2]net.Conn{{in, out}, {out, in}} {
				go func() {
					_, _ = io.Copy(way[0], way[1]) // its end is the connection's
					in.Close()
					out.Close()
				}()
			}
		}
	}()
}

// share puts an address of the test's loopback on each node's.
func (r *rig) share(t testing.TB, address string) {
	for _, m := range r.members {
		must(t, m.host.Do(func() error {
			l, err := net.Listen("tcp", address)
			if err == nil {
				forward(t, l, address)
			}
			return err
		}))
	}
}

// from makes a transport whose connections begin inside host.
func from(host *nettest.Host) *http.Transport {
	return &http.Transport{DialContext: func(_ context.Context, network, address string) (net.Conn, error) {
		return host.Dial(network, netip.MustParseAddrPort(address), 0)
	}}
}

// processes lists the node's server, its storage process and its VMMs.
func (m *member) processes() []process {
	vms, _ := filepath.Glob(m.path("run/staging/vms/*/pid"))
	for i, file := range vms {
		pid, _ := os.ReadFile(file)
		vms[i] = strings.TrimSpace(string(pid))
	}
	return slices.DeleteFunc(descendants(m.t), func(p process) bool {
		env, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", p.pid))
		return !slices.Contains(vms, strconv.Itoa(p.pid)) && !bytes.Contains(env, []byte("AENV_HOME="+m.home+"\x00"))
	})
}

// lose is a power cut of one node.
func (m *member) lose() {
	m.t.Helper()
	doomed := m.processes()
	_ = m.signal(syscall.SIGKILL) // it may have ended
	eventually(m.t, func() error {
		for _, p := range doomed {
			_ = syscall.Kill(p.pid, syscall.SIGKILL) // it may have ended
		}
		if doomed = m.processes(); len(doomed) > 0 {
			return fmt.Errorf("still running: %v", doomed)
		}
		return nil
	})
	m.unmount()
}

// cutOff drops all that passes between the node and those addresses, or with none the rest of the world.
func (m *member) cutOff(addresses ...netip.Addr) (heal func()) {
	m.t.Helper()
	nft := func(script string) {
		cmd := exec.Command("nft", "-f", "-")
		cmd.Stdin = strings.NewReader(script)
		must(m.t, m.host.Do(func() error { return runProgram(cmd) }))
	}
	set := "0.0.0.0/0"
	if len(addresses) > 0 {
		set = strings.ReplaceAll(strings.Trim(fmt.Sprint(addresses), "[]"), " ", ",")
	}
	nft(fmt.Sprintf(`table ip partition {
		chain in { type filter hook prerouting priority -400; iifname eth0 ip saddr { %s } drop; }
		chain out { type filter hook postrouting priority 400; oifname eth0 ip daddr { %[1]s } drop; }
	}`, set))
	return func() { nft("delete table ip partition") }
}

// on starts a sandbox on one node, and returns it as the gateway's.
func (r *rig) on(m *member, fields object) box {
	r.t.Helper()
	return box{m.create(fields).Sandbox, r.api}
}

// via is the sandbox through another gateway, or through a node.
func (b box) via(s *server) box { return box{b.Sandbox, s} }

// ownerOf asks each node that runs for its own list, and fails unless exactly one has the sandbox in that state.
func (r *rig) ownerOf(b box, state string) (owner *member) {
	r.t.Helper()
	var owners []string
	for _, m := range r.members {
		if m.cmd != nil && slices.Contains(m.list("state="+state), b.ID) {
			owner, owners = m, append(owners, m.id)
		}
	}
	if len(owners) != 1 {
		r.t.Fatalf("sandbox %s is %s on %v", b.ID, state, owners)
	}
	return owner
}

// awaitGuests waits until the whole cluster has that many VMs that are not spares, and so none twice.
func (r *rig) awaitGuests(count int) {
	r.t.Helper()
	eventually(r.t, func() error {
		if running := vmms(r.t); len(running) != count {
			return fmt.Errorf("the VMMs are %v, want %d", running, count)
		}
		return nil
	})
}
