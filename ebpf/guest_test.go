package ebpf

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"agentenv/ebpf/internal/namespace"
	"agentenv/ebpf/nettest"
	"agentenv/internal/isolate"
)

func TestMain(m *testing.M) { isolate.Main(m) }

const (
	vmmUID = 40001
	// patience bounds what should happen; silence is the wait for what should not.
	patience = 20 * time.Second
	silence  = 150 * time.Millisecond
)

// noResolver is a closed port on the test's own loopback.
var noResolver = []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:1")}

func ok(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// keep closes a result when the test ends: keep(net.Listen(...))(t).
func keep[T io.Closer](c T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		ok(t, err)
		t.Cleanup(func() {
			if err := c.Close(); err != nil && !errors.Is(err, net.ErrClosed) && !errors.Is(err, os.ErrClosed) {
				t.Error(err)
			}
		})
		return c
	}
}

func must[T any](v T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		ok(t, err)
		return v
	}
}

func open(t testing.TB, cfg Config) *Network {
	t.Helper()
	if cfg.Resolvers == nil {
		cfg.Resolvers = noResolver
	}
	return keep(Open(cfg))(t)
}

func newHost(t testing.TB, addr string) *nettest.Host {
	t.Helper()
	return keep(nettest.NewHost(netip.MustParsePrefix(addr)))(t)
}

// guest stands in for a VM: a namespace whose own tap is wired to the slot's.
type guest struct {
	*Slot
	inside *os.File
}

// offloads says in which directions frames may be GSO and have partial checksums.
type offloads struct{ sent, received bool }

func newGuest(t testing.TB, n *Network) *guest { return newGuestWith(t, n, offloads{true, true}) }

func newGuestWith(t testing.TB, n *Network, o offloads) *guest {
	t.Helper()
	g := &guest{Slot: keep(n.Attach(vmmUID))(t), inside: keep(namespace.New())(t)}
	var relays sync.WaitGroup
	t.Cleanup(relays.Wait)
	own := keep(openTap(g.inside, 0, o.sent))(t)
	ok(t, namespace.Do(g.inside, configureGuest))
	vmm := keep(openTap(g.Namespace(), vmmUID, o.received))(t)
	relays.Go(func() { relay(own, vmm) })
	relays.Go(func() { relay(vmm, own) })
	ok(t, g.Ready())
	ok(t, g.SetPolicy(Policy{}))
	return g
}

// openTap opens TapName as a VMM does, with no privilege unless uid is 0.
func openTap(ns *os.File, uid int, offload bool) (*os.File, error) {
	return namespace.Get(ns, func() (*os.File, error) {
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
		if err != nil {
			return nil, err
		}
		// The raw call changes only this thread, which is thrown away.
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, uintptr(uid), uintptr(uid), uintptr(uid)); errno != 0 {
			return nil, errors.Join(errno, unix.Close(fd))
		}
		request, _ := unix.NewIfreq(TapName)
		request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
		if err == nil && offload {
			err = unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4)
		}
		if err != nil {
			return nil, errors.Join(err, unix.Close(fd))
		}
		return os.NewFile(uintptr(fd), TapName), nil
	})
}

func relay(from, to *os.File) {
	frame := make([]byte, 1<<17)
	for {
		n, err := from.Read(frame)
		if err != nil {
			return
		}
		_, _ = to.Write(frame[:n]) // a wire may lose frames
	}
}

func (g *guest) dial(network string, to netip.AddrPort) (net.Conn, error) {
	return namespace.Get(g.inside, func() (net.Conn, error) { return net.DialTimeout(network, to.String(), patience) })
}

func (g *guest) listen() (net.Listener, error) {
	return namespace.Get(g.inside, func() (net.Listener, error) { return net.Listen("tcp4", ":0") })
}

func (g *guest) listenPacket() (net.PacketConn, error) {
	return namespace.Get(g.inside, func() (net.PacketConn, error) { return net.ListenPacket("udp4", ":0") })
}

// at is addr with the port of a local socket.
func at(addr netip.Addr, socket net.Addr) netip.AddrPort {
	return netip.AddrPortFrom(addr, addrPortOf(socket).Port())
}

func dialFromNode(network string, to netip.AddrPort) (net.Conn, error) {
	return net.DialTimeout(network, to.String(), patience)
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // never fails
	return data
}

// echoTCP sends size bytes to the listener and back, and returns the client's
// address as the server saw it.
func echoTCP(t testing.TB, client net.Conn, l net.Listener, size int) netip.Addr {
	t.Helper()
	server := keep(l.Accept())(t)
	ok(t, client.SetDeadline(time.Now().Add(patience)))
	ok(t, server.SetDeadline(time.Now().Add(patience)))
	sent, got := noise(size), make([]byte, size)
	var copying sync.WaitGroup
	defer copying.Wait()
	copying.Go(func() { _, _ = io.CopyN(server, server, int64(size)) }) // failures show in the read
	copying.Go(func() { _, _ = client.Write(sent) })
	must(io.ReadFull(client, got))(t)
	if !bytes.Equal(got, sent) {
		t.Fatal("the stream came back changed")
	}
	return addrPortOf(server.RemoteAddr()).Addr().Unmap()
}

// echoUDP is echoTCP for one datagram.
func echoUDP(t testing.TB, client net.Conn, server net.PacketConn, size int) netip.Addr {
	t.Helper()
	ok(t, client.SetDeadline(time.Now().Add(patience)))
	ok(t, server.SetDeadline(time.Now().Add(patience)))
	sent, got := noise(size), make([]byte, size+1)
	must(client.Write(sent))(t)
	n, from, err := server.ReadFrom(got)
	ok(t, err)
	must(server.WriteTo(got[:n], from))(t)
	if n = must(client.Read(got))(t); !bytes.Equal(got[:n], sent) {
		t.Fatal("the datagram came back changed")
	}
	return addrPortOf(from).Addr().Unmap()
}

// readError sends a datagram and returns the error that comes back for it.
func readError(t testing.TB, conn net.Conn, size int, wait time.Duration) error {
	t.Helper()
	must(conn.Write(noise(size)))(t)
	ok(t, conn.SetDeadline(time.Now().Add(wait)))
	_, err := conn.Read(make([]byte, 1))
	return err
}

func wantError(t testing.TB, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got error %v, want %v", got, want)
	}
}

func wantEqual[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func wantSilence(t testing.TB, conn net.PacketConn) {
	t.Helper()
	ok(t, conn.SetDeadline(time.Now().Add(silence)))
	_, _, err := conn.ReadFrom(make([]byte, 1))
	wantError(t, err, os.ErrDeadlineExceeded)
}

// finishChecksums makes a host's uplink complete partial checksums as a real
// device would. A veth passes them on unchecked.
func finishChecksums(t testing.TB, h *nettest.Host) {
	t.Helper()
	route := must(netlink.RouteGet(h.Addr().AsSlice()))(t)[0]
	fd := must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0))(t)
	defer unix.Close(fd)
	request := struct {
		name    [unix.IFNAMSIZ]byte
		command *[2]uint32
		_       [16]byte
	}{command: &[2]uint32{unix.ETHTOOL_STXCSUM, 0}}
	copy(request.name[:], must(net.InterfaceByIndex(route.LinkIndex))(t).Name)
	// request has the layout of struct ifreq, and the kernel keeps no pointer to it.
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		t.Fatal(errno)
	}
}
