package steer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"agentenv/ebpf/nettest"
	"agentenv/internal/isolate"
	"agentenv/internal/testenv"
)

// The proxy's tests cover streams under load. These cover what it cannot arrange.

func TestMain(m *testing.M) { isolate.Main(m) }

var must = testenv.Must

// pair is a stream between two other machines, with no relay.
type pair struct {
	Stream
	client, guest net.Conn
	clientHost    *nettest.Host
}

func newPair(t *testing.T) pair {
	connect := func(addr string) (*nettest.Host, *net.TCPConn, net.Conn) {
		host, err := nettest.NewHost(netip.MustParsePrefix(addr))
		must(t, err)
		l, err := host.Listen(80)
		must(t, err)
		near, err := net.DialTCP("tcp4", nil, l.Addr().(*net.TCPAddr))
		must(t, err)
		far, err := l.Accept()
		must(t, errors.Join(err, l.Close(), near.SetLinger(0), far.SetDeadline(time.Now().Add(3*time.Minute))))
		t.Cleanup(func() { near.Close(); far.Close(); must(t, host.Close()) })
		return host, near, far
	}
	p := pair{Stream: Stream{Relay: new(sync.Mutex)}}
	p.clientHost, p.Client, p.client = connect("203.0.113.2/24")
	_, p.Guest, p.guest = connect("198.51.100.2/24")
	return p
}

func open(t *testing.T, pins string) *Steerer {
	s, err := Open(pins)
	must(t, err)
	t.Cleanup(func() { must(t, s.Close()) })
	return s
}

// steer returns the flow, and a channel that gives the result of its Wait.
func (p pair) steer(t *testing.T, s *Steerer) (flow *Flow, ended chan error) {
	testenv.Eventually(t, func() (err error) {
		flow, err = s.Steer(t.Context(), p.Stream)
		return err
	})
	ended = make(chan error, 1)
	var waiting sync.WaitGroup
	waiting.Go(func() { ended <- flow.Wait(t.Context()) })
	t.Cleanup(waiting.Wait)
	return flow, ended
}

func pass(t *testing.T, from, to net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(from, text)
	got := make([]byte, len(text))
	if _, readErr := io.ReadFull(to, got); err != nil || readErr != nil || string(got) != text {
		t.Fatalf("%q came as %q: %v", text, got, errors.Join(err, readErr))
	}
}

func wantReset(t *testing.T, conn net.Conn) {
	t.Helper()
	if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("the stream ended in %v", err)
	}
}

func TestAcknowledgedBytesKeepAStreamWithItsRelay(t *testing.T) {
	s, p := open(t, ""), newPair(t)
	pass(t, p.client, p.Client, "read")
	_, err := io.WriteString(p.guest, "unread")
	must(t, err)
	testenv.Eventually(t, func() error {
		if n, err := (socket{p.Guest}).backlog(); n == 0 {
			return errors.Join(errors.New("nothing has come"), err)
		}
		return nil
	})
	if _, err := s.Steer(context.Background(), p.Stream); !errors.Is(err, ErrBusy) {
		t.Fatalf("got %v", err)
	}
	_, err = io.CopyN(p.Client, p.Guest, int64(len("unread")))
	must(t, err)
	_, err = io.ReadFull(p.client, make([]byte, len("unread")))
	must(t, err)
	pass(t, p.guest, p.Guest, "the windows are open again")
	p.steer(t, s)
	pass(t, p.guest, p.client, "down")
	pass(t, p.client, p.guest, "up")
}

func TestVanishedClientIsGivenUp(t *testing.T) {
	defer func(was time.Duration) { probeInterval = was }(probeInterval)
	probeInterval = 300 * time.Millisecond // a peer answers one probe in 500 ms
	s, p := open(t, ""), newPair(t)
	flow, ended := p.steer(t, s)
	pass(t, p.guest, p.client, "down")
	pass(t, p.client, p.guest, "up")
	heard := &flow.shared.Ends[bpfSideCLIENT].Heard
	for _, want := range []uint32{0, 1, 0, 1} { // twice silent, and twice it answers
		testenv.Eventually(t, func() error {
			if atomic.LoadUint32(heard) != want {
				return fmt.Errorf("heard is not %d", want)
			}
			return nil
		})
	}
	pass(t, p.guest, p.client, "still there")
	must(t, p.clientHost.Do(func() error {
		return netlink.RouteAdd(&netlink.Route{Type: unix.RTN_BLACKHOLE, Dst: netlink.NewIPNet(p.clientHost.NodeAddr().AsSlice())})
	}))
	must(t, <-ended)
	wantReset(t, p.guest)
}

func TestTheNextServerReplacesThePrograms(t *testing.T) {
	p := newPair(t)
	guest := p.Guest.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
	for range 3 {
		s := open(t, "")
		for range 2 {
			index, err := s.linkTo(guest, bpfSideGUEST)
			must(t, errors.Join(err, s.detachIfIdle()))
			attached, err := link.QueryPrograms(link.QueryOptions{Target: int(index), Attach: cilium.AttachTCXEgress})
			must(t, err)
			info, err := s.objects.AenvSteerOut.Info()
			must(t, err)
			if own, _ := info.ID(); len(attached.Programs) != 1 || attached.Programs[0].ID != own {
				t.Fatalf("the link has %v, not %d alone", attached.Programs, own)
			}
		}
	}
}

// Closing the sockets is all that a server's death does.
func TestPeersHearOfTheSocketsEnd(t *testing.T) {
	root := t.TempDir()
	must(t, unix.Mount("bpf", root, "bpf", 0, ""))
	t.Cleanup(func() { must(t, unix.Unmount(root, 0)) })
	pins := filepath.Join(root, "steer")
	s, p := open(t, pins), newPair(t)
	var flow *Flow
	testenv.Eventually(t, func() (err error) {
		flow, err = s.Steer(t.Context(), p.Stream)
		return err
	})
	pass(t, p.guest, p.client, "down")
	pass(t, p.client, p.guest, "up")
	must(t, errors.Join(p.Client.Close(), p.Guest.Close()))
	wantReset(t, p.client)
	wantReset(t, p.guest)
	must(t, flow.Wait(t.Context()))

	if pinned, err := os.ReadDir(pins); len(pinned) != 8 {
		t.Fatalf("want two programs, four maps and two links, not %v, %v", pinned, err)
	}
	must(t, s.Close())
	if _, err := os.Stat(pins); !errors.Is(err, os.ErrNotExist) {
		t.Fatalf("after Close the pins give %v", err)
	}
}
