package proxy

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"testing"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"agentenv/ebpf"
	"agentenv/ebpf/nettest"
	"agentenv/ebpf/steer"
	"agentenv/internal/isolate"
	"agentenv/internal/testenv"
	"agentenv/proxy/standin"
	"agentenv/sandbox"
)

func TestMain(m *testing.M) { isolate.Main(m) }

// patience only ends a test that would hang.
const patience = 3 * time.Minute

// path is how a client reaches the proxy, and what should then carry its streams.
type path struct {
	name              string
	fastPath, steered bool
	remote            bool // from another machine, whose link checks sums and loses packets
	tls               bool
	relayed           bool // by another server, which has no sandbox
	mtu               int
}

var (
	ordinaryPath = path{name: "ordinary"}
	fastPath     = path{name: "fast", fastPath: true, steered: true}
	remotePath   = path{name: "fast, remote", fastPath: true, steered: true, remote: true}
	narrowPath   = path{name: "narrow link", fastPath: true, remote: true, mtu: 1280}
	tlsPath      = path{name: "TLS", fastPath: true, tls: true}
	relayedPath  = path{name: "relayed", relayed: true}
)

func onPaths(t *testing.T, test func(*rig), paths ...path) {
	for _, p := range paths {
		t.Run(p.name, func(t *testing.T) { test(newRig(t, p)) })
	}
}

// rig is a proxy before a private sandbox, whose port 80 the test answers.
type rig struct {
	*testing.T
	path     path
	server   *Server
	node     *standin.Node
	sandbox  *standin.Sandbox
	port     *net.TCPListener
	upstream *oneNode // the server that has the sandbox, if that is another
	dial     func() (net.Conn, error)
}

func closeLater(t *testing.T, c interface{ Close() error }) {
	t.Cleanup(func() {
		if err := c.Close(); err != nil && !errors.Is(err, net.ErrClosed) {
			t.Error(err)
		}
	})
}

func newRig(t *testing.T, p path) *rig {
	network, err := ebpf.Open(ebpf.Config{Resolvers: []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:1")}})
	must(t, err)
	closeLater(t, network)
	r := &rig{T: t, path: p, node: standin.NewNode(network)}
	r.create()
	cfg := Config{Sandboxes: r.node, API: digestAPI}
	if p.fastPath {
		cfg.FastPath, err = steer.Open("")
		must(t, err)
		closeLater(t, cfg.FastPath)
	}
	l, err := Listen(":0")
	must(t, err)
	port := l.Addr().(*net.TCPAddr).AddrPort().Port()
	r.dial = func() (net.Conn, error) { return net.Dial("tcp4", fmt.Sprint("127.0.0.1:", port)) }
	if p.remote {
		host := remoteHost(t, p.mtu)
		r.dial = func() (net.Conn, error) {
			return host.Dial("tcp4", netip.AddrPortFrom(host.NodeAddr(), port), patience)
		}
	}
	var config *tls.Config
	if p.tls {
		config, _ = configs(t)
	}
	if p.relayed {
		node := New(cfg)
		t.Cleanup(node.Close)
		r.upstream = clusterPort(t, node)
		cfg = Config{Nodes: r.upstream, API: digestAPI}
	}
	r.server = New(cfg)
	go r.server.Serve(l, config)
	t.Cleanup(func() { l.Close(); r.server.Close() })
	r.checkServing()
	return r
}

// checkServing returns once Serve has set the listener up.
func (r *rig) checkServing() {
	client := r.connect()
	client.say("GET / HTTP/1.1\r\nHost: api\r\n\r\n")
	client.expect(200, "not streamed", false)
	must(r, client.Close())
}

func (r *rig) create() {
	s, err := r.node.Create(sandbox.Options{Private: true, HideLoopback: true})
	must(r, err)
	r.Cleanup(func() { must(r, s.Kill()) })
	r.sandbox = s
	r.port, err = s.Listen(80)
	must(r, err)
	closeLater(r.T, r.port)
	must(r, r.port.SetDeadline(time.Now().Add(patience)))
}

func remoteHost(t *testing.T, mtu int) *nettest.Host {
	host, err := nettest.NewHost(netip.MustParsePrefix("203.0.113.2/24"))
	must(t, err)
	closeLater(t, host)
	if mtu != 0 {
		must(t, host.SetMTU(mtu))
	}
	must(t, roughen(host.Addr()))
	must(t, host.Do(func() error { return roughen(host.NodeAddr()) }))
	return host
}

// roughen makes the link to peer drop bursts, and complete checksums, which a veth leaves undone and unchecked.
func roughen(peer netip.Addr) error {
	routes, err := netlink.RouteGet(peer.AsSlice())
	if err != nil {
		return err
	}
	link, err := net.InterfaceByIndex(routes[0].LinkIndex)
	if err != nil {
		return err
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request := struct {
		name    [unix.IFNAMSIZ]byte
		command *[2]uint32
		_       [16]byte
	}{command: &[2]uint32{unix.ETHTOOL_STXCSUM, 0}}
	copy(request.name[:], link.Name)
	// request has the layout of struct ifreq, and the kernel keeps no pointer to it.
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return errno
	}
	const rate = 100 << 20
	return netlink.QdiscAdd(&netlink.Tbf{
		QdiscAttrs: netlink.QdiscAttrs{LinkIndex: link.Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT},
		Rate:       rate, Limit: 96 << 10, Buffer: netlink.Xmittime(rate, 32<<10),
	})
}

func (r *rig) wrap(conn socket) caller {
	r.Cleanup(func() { conn.Close() })
	must(r, conn.SetDeadline(time.Now().Add(patience)))
	return caller{conn, r.T, bufio.NewReader(conn)}
}

func (r *rig) connect() caller {
	conn, err := r.dial()
	must(r, err)
	if r.path.tls {
		return r.wrap(secure(conn.(*net.TCPConn), tls.Client, &tls.Config{InsecureSkipVerify: true}))
	}
	return r.wrap(conn.(*net.TCPConn))
}

// head is a request's for port 80, up to the headers given.
func (r *rig) head(method, headers string) string {
	return fmt.Sprintf("%s / HTTP/1.1\r\nHost: %s\r\n%s: %s\r\n%s\r\n", method, r.sandbox.Host(80), headerTrafficToken, r.sandbox.TrafficToken, headers)
}

// accept returns the guest's end of a new connection, with a request's head read.
func (r *rig) accept() (guest caller, request *http.Request) {
	r.Helper()
	conn, err := r.port.AcceptTCP()
	must(r, err)
	guest = r.wrap(conn)
	request, err = http.ReadRequest(guest.replies)
	must(r, err)
	return guest, request
}

// get returns both ends of a request whose reply has that head.
func (r *rig) get(replyHeaders string) (client, guest caller, reply *http.Response) {
	r.Helper()
	client = r.connect()
	client.say("%s", r.head("GET", ""))
	guest, _ = r.accept()
	guest.say("HTTP/1.1 200 OK\r\n%s\r\n", replyHeaders)
	reply, err := http.ReadResponse(client.replies, nil)
	must(r, err)
	return client, guest, reply
}

const upgrade = "Connection: Upgrade\r\nUpgrade: test\r\n"

// tunnel returns both ends of an upgraded connection. Each sends its first bytes with its head.
func (r *rig) tunnel() (client, guest caller) {
	r.Helper()
	client = r.connect()
	client.say("%searly", r.head("GET", upgrade))
	guest, _ = r.accept()
	guest.say("HTTP/1.1 101 Switching Protocols\r\n%s\r\nfirst", upgrade)
	client.expect(101, "", false)
	guest.hear("early")
	client.hear("first")
	return client, guest
}

func (c caller) hear(want string) {
	c.t.Helper()
	hear(c.t, c.replies, want)
}

func hear(t testing.TB, r io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(r, got); err != nil || string(got) != want {
		t.Fatalf("got %q, %v; want %q", got, err, want)
	}
}

func (c caller) hearEnd() {
	c.t.Helper()
	if rest, err := io.ReadAll(c.replies); len(rest) > 0 || err != nil {
		c.t.Fatalf("got %.40q, %v; want an orderly end", rest, err)
	}
}

// settle waits until that many streams are open, each on the path that it should take.
func (r *rig) settle(streams int64) {
	r.Helper()
	var steered int64
	if r.path.steered {
		steered = streams
	}
	testenv.Eventually(r, func() error {
		c := &r.server.counts
		if open := c.streams.Load(); c.steered.Load() != steered || open != streams && (r.path.steered || open > streams) {
			return fmt.Errorf("%d streams are open and %d steered; want %d and %d", open, c.steered.Load(), streams, steered)
		}
		return nil
	})
}

// steered is how much the fast path has delivered.
func (r *rig) steered() (toGuests, toClients uint64) {
	if r.path.fastPath {
		var err error
		toGuests, toClients, err = r.server.fastPath.Bytes()
		must(r, err)
	}
	return toGuests, toClients
}

func content(seed byte) *rand.ChaCha8 { return rand.NewChaCha8([32]byte{seed}) }

// send writes seeded content, in pieces of many sizes.
func send(w io.Writer, seed byte, size int) error {
	source, sizes, piece := content(seed), rand.New(content(^seed)), make([]byte, 1<<18)
	for size > 0 {
		n := min(size, 1+sizes.IntN(1<<(6+sizes.IntN(13))))
		_, _ = source.Read(piece[:n]) // it never fails
		if _, err := w.Write(piece[:n]); err != nil {
			return err
		}
		size -= n
	}
	return nil
}

var errWrongBytes = errors.New("the bytes are not those sent")

// receive checks seeded content until r ends.
func receive(r io.Reader, seed byte) (size int, err error) {
	source, got, want := content(seed), make([]byte, 1<<16), make([]byte, 1<<16)
	for err == nil {
		var n int
		n, err = r.Read(got)
		if _, _ = source.Read(want[:n]); !bytes.Equal(got[:n], want[:n]) {
			return size, fmt.Errorf("%w, after %d", errWrongBytes, size)
		}
		size += n
	}
	if errors.Is(err, io.EOF) {
		return size, nil
	}
	return size, err
}

func receiveAll(r io.Reader, seed byte, want int) error {
	size, err := receive(r, seed)
	if err != nil || size != want {
		return errors.Join(fmt.Errorf("%d bytes of %d came", size, want), err)
	}
	return nil
}
