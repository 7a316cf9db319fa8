package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"agentenv/ebpf/nettest"
)

const (
	siteAddr, otherAddr, lanAddr = "203.0.113.2", "198.51.100.2", "192.168.77.2"
	everywhere                   = "0.0.0.0/0"
)

// world is three hosts that serve HTTP, and their names. It comes after newServer, which must not count their links.
type world struct {
	site, other, lan *nettest.Host
	asked            func(name string) bool
}

func newWorld(t *testing.T) world {
	w := world{site: testHost(t, siteAddr+"/24"), other: testHost(t, otherAddr+"/24"), lan: testHost(t, lanAddr+"/24")}
	w.asked = resolve(t, map[string]netip.Addr{
		"site.test.": w.site.Addr(), "www.site.test.": w.site.Addr(), "other.test.": w.other.Addr(), "lan.site.test.": w.lan.Addr(),
	})
	return w
}

// reached lists the targets that answer the guest's request.
func (b box) reached(targets ...string) string {
	b.s.t.Helper()
	return b.run(`echo $(for t in ` + strings.Join(targets, " ") + `; do curl -s -o /dev/null --max-time 60 http://$t && echo $t; done)`)
}

func (b box) setNetwork(fields object) {
	b.s.t.Helper()
	b.s.call("PUT", b.Path()+"/network", fields, nil)
}

type networkInfo struct {
	AllowInternetAccess             bool
	AllowOut, DenyOut               []string
	SendLimitMbps, ReceiveLimitMbps int
	Sent, Received                  struct {
		Bytes int
		Drops map[string]int
	}
}

func (b box) network() (n networkInfo) {
	b.s.t.Helper()
	b.s.call("GET", b.Path()+"/network", nil, &n)
	return n
}

func accept(t *testing.T, l net.Listener) net.Conn {
	t.Helper()
	deadline := time.Now().Add(5 * time.Minute)
	must(t, l.(*net.TCPListener).SetDeadline(deadline))
	conn, err := l.Accept()
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	must(t, conn.SetDeadline(deadline))
	return conn
}

func listenOn(t *testing.T, host *nettest.Host, port uint16) net.Listener {
	l, err := host.Listen(port)
	must(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func TestEgressPolicy(t *testing.T) {
	slowInLab(t)
	l, err := net.Listen("tcp4", ":0")
	model := fmt.Sprint("192.168.77.1:", serveCaller(t, l, err)) // the node's address on the LAN
	s := newServer(t, "--open-ranges", "model="+model)
	w := newWorld(t)
	unopened := fmt.Sprint(w.site.NodeAddr(), model[strings.Index(model, ":"):])

	b := s.create(object{"network": object{"allowOut": []string{"*.site.test", lanAddr, w.site.NodeAddr().String()}, "denyOut": []string{everywhere}}})
	equal(t, b.reached(siteAddr, "www.site.test", "lan.site.test", "other.test", otherAddr, unopened, model), "www.site.test "+model)
	equal(t, w.asked("other.test."), false)

	// The guest may remember the address, so it stays open with no new question.
	child := b.fork(1)[0]
	child.pause()
	refused(t, s.try("PUT", child.Path()+"/network", object{}), 409, "paused")
	child.resume()
	equal(t, child.reached(siteAddr, otherAddr), siteAddr)

	idle := listenOn(t, w.site, 7000)
	b.run(`(cat </dev/tcp/` + siteAddr + `/7000; echo ended) >flow 2>&1 &`)
	conn := accept(t, idle)
	b.setNetwork(object{"allow_internet_access": false})
	_, err = conn.Read(make([]byte, 1))
	equal(t, errors.Is(err, syscall.ECONNRESET), true)
	equal(t, b.run(`until grep -q ended flow; do sleep 0.1; done; grep -c reset flow`), "1")
	equal(t, b.reached(siteAddr, "www.site.test", model), model)

	u := cliUser{t, t.TempDir()}
	u.run("auth", s.URL, "--api-key", s.Key)
	shown := strings.Join(strings.Fields(u.run("net", b.ID, "--output", "table")), " ")
	for _, want := range []string{"internet access false", "model=" + model, "policy tcp " + otherAddr + ":80", "private tcp " + lanAddr + ":80", "name other.test"} {
		if !strings.Contains(shown, want) {
			t.Errorf("aenv net does not show %q: %s", want, shown)
		}
	}
	equal(t, b.network().Sent.Drops["malformed"], 0)
	var samples []struct{ NetSentBytes, NetReceivedBytes, NetSentDrops int }
	s.call("GET", b.Path()+"/metrics", nil, &samples)
	equal(t, min(samples[0].NetSentBytes, samples[0].NetReceivedBytes, samples[0].NetSentDrops) > 0, true)
	equal(t, s.metric("aenv_network_drops_total", "reason", "name"), float64(b.network().Sent.Drops["name"]))
	equal(t, s.metric("aenv_network_bytes_total", "direction", "sent") > float64(samples[0].NetSentBytes), true)
}

func TestEgressThroughTheSDKs(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	newWorld(t)
	program := s.sdkProgram("test/sdk", python, "egress.py", siteAddr, otherAddr)
	program.Stderr = t.Output()
	id, err := program.Output()
	must(t, err)
	b := box{s: s}
	b.ID = strings.TrimSpace(string(id))
	equal(t, b.network().SendLimitMbps, 50) // which the SDK's updates could not repeat
	if !testing.Short() {
		script, err := os.ReadFile("../sdk/egress.mjs")
		must(t, err)
		must(t, runProgram(s.sdkProgram("examples", nodeNewest, "--input-type=module", "-e", string(script), siteAddr, otherAddr)))
	}
}

func TestEgressOutlastsRollbackAndRestart(t *testing.T) {
	slow(t)
	s := newServer(t)
	newWorld(t)
	b := s.create(nil)
	equal(t, b.reached("site.test", "other.test"), "site.test other.test")
	open := b.snapshot()
	b.setNetwork(object{"allowOut": []string{"site.test"}, "denyOut": []string{everywhere}, "receiveLimitMbps": 100})
	before := b.network()

	must(t, s.Rollback(t.Context(), b.Sandbox, open))
	equal(t, b.reached(siteAddr, otherAddr), siteAddr)
	equal(t, b.network().Sent.Bytes > before.Sent.Bytes, true)
	s.restart()
	equal(t, b.reached(siteAddr, otherAddr, "other.test"), siteAddr)
	b.post("/pause", object{"memory": false})
	b.resume()
	equal(t, b.reached("site.test", otherAddr), "site.test")

	b.setNetwork(object{"denyOut": []string{siteAddr}})
	s.crash()
	equal(t, len(filesUnder(s.path("run/bpf"))) > len(s.idle.pins), true)
	s.start()
	must(t, s.Rollback(t.Context(), b.Sandbox, open))
	equal(t, b.reached(siteAddr, otherAddr), otherAddr)
	equal(t, b.network().ReceiveLimitMbps, 100)
}

// The snapshot's process sends from its first instruction, wherever it is restored.
func TestNothingLeavesBeforeThePolicy(t *testing.T) {
	slow(t)
	s := newPoolingServer(t)
	w := newWorld(t)
	heard, err := w.site.ListenPacket(7000)
	must(t, err)
	defer heard.Close()
	hears := func(patience time.Duration) bool {
		must(t, heard.SetDeadline(time.Now().Add(patience)))
		_, _, err := heard.ReadFrom(make([]byte, 1))
		return err == nil
	}
	source := s.create(object{"allow_internet_access": false})
	source.run(`python3 -c "
import socket, time
s = socket.socket(type=socket.SOCK_DGRAM)
while True:
    s.sendto(b'x', ('` + siteAddr + `', 7000))
    time.sleep(0.002)
" >/dev/null 2>&1 &`)
	eventually(t, func() error {
		if source.network().Sent.Drops["policy"] == 0 {
			return errors.New("the guest does not send yet")
		}
		return nil
	})
	closed := object{"templateID": source.snapshot(), "allow_internet_access": false}
	source.fork(1)[0].kill()
	source.kill()

	s.awaitWarm(closed)
	hits := s.warmHits()
	s.create(closed).kill()
	equal(t, s.warmHits(), hits+1)
	// Another shape has the guest restored to write out its files.
	s.create(object{"templateID": closed["templateID"], "memoryMB": 384}).kill()
	equal(t, s.metric("aenv_network_drops_total", "reason", "unassigned") > 0, true)
	equal(t, hears(100*time.Millisecond), false)

	s.create(object{"templateID": closed["templateID"]})
	equal(t, hears(time.Minute), true)
}

func TestBuildsHaveEgress(t *testing.T) {
	slow(t)
	s := newServer(t)
	w := newWorld(t)
	path := s.startBuild("fetched", object{"fromTemplate": "base", "steps": []object{{"type": "RUN", "args": []string{"curl -sS http://site.test >fetched"}}}})
	equal(t, s.awaitBuild(path, func(b buildStatus) bool { return b.Status == "ready" || b.Status == "error" }).Status, "ready")
	equal(t, s.create(object{"templateID": "fetched", "allow_internet_access": false}).run("cat fetched"), w.site.NodeAddr().String())
}

// A busy machine can only make a transfer slower, so only the least time is checked.
func TestRateLimits(t *testing.T) {
	slow(t)
	const size, bytesPerSecond = 4 << 20, 1e6
	s := newServer(t, "--send-limit-mbps", "8")
	l := listenOn(t, newWorld(t).site, 7000)
	b := s.create(nil)
	transfer := func(command string, work func(net.Conn) (int64, error)) {
		t.Helper()
		b.run(fmt.Sprintf(command, "/dev/tcp/"+siteAddr+"/7000") + " 2>/dev/null &")
		conn := accept(t, l)
		start := time.Now()
		n, err := work(conn)
		must(t, err)
		equal(t, n, size)
		t.Logf("%s: %.1f Mbit/s", command, 8e-6*size/time.Since(start).Seconds())
		equal(t, time.Since(start).Seconds() > size/bytesPerSecond-0.5, true)
	}
	transfer("(exec 3<>%s; read <&3; head -c 4M /dev/zero >&3) >/dev/null", func(conn net.Conn) (int64, error) {
		_, _ = conn.Write([]byte("\n")) // a failure shows in the read
		return io.Copy(io.Discard, conn)
	})
	b.setNetwork(object{"sendLimitMbps": 0, "receiveLimitMbps": 8})
	transfer("head -c 4M <%s >/dev/null", func(conn net.Conn) (int64, error) {
		n, err := conn.Write(make([]byte, size))
		_, ended := io.Copy(io.Discard, conn)
		return int64(n), errors.Join(err, ended)
	})
	n := b.network()
	equal(t, []int{n.SendLimitMbps, n.ReceiveLimitMbps}, []int{0, 8})
	equal(t, min(n.Sent.Drops["rate"], n.Received.Drops["rate"]) > 0, true)
}
