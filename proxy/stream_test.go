package proxy

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/testenv"
)

// The handover comes while both sides are sending as fast as they can, and each ends with its last bytes.
func TestTunnelKeepsEveryByte(t *testing.T) {
	onPaths(t, func(r *rig) {
		rounds := 2
		if r.path == fastPath {
			rounds = 8
		}
		for round := 0; round < rounds || r.path.steered && r.server.counts.taken.Load() == 0; round++ {
			client, guest := r.tunnel()
			var all errgroup.Group
			for i, ends := range [][2]caller{{client, guest}, {guest, client}} {
				seed, size := byte(2*round+i), (8+4*((round+i)%3))<<20+round
				all.Go(func() error { return errors.Join(send(ends[0], seed, size), ends[0].CloseWrite()) })
				all.Go(func() error { return receiveAll(ends[1].replies, seed, size) })
			}
			must(r, all.Wait())
			r.settle(0)
		}
		if toGuests, toClients := r.steered(); toGuests+toClients > 0 != r.path.steered {
			r.Fatalf("the fast path carried %d and %d bytes", toGuests, toClients)
		}
	}, ordinaryPath, fastPath, remotePath, narrowPath, tlsPath, relayedPath)
}

func TestTunnelHalfCloses(t *testing.T) {
	const size = 3<<20 + 1
	onPaths(t, func(r *rig) {
		clientA, guestA := r.tunnel()
		clientB, guestB := r.tunnel()
		r.settle(2)
		for _, ends := range [][2]caller{{clientA, guestA}, {guestB, clientB}} {
			first, second := ends[0], ends[1]
			first.say("last")
			must(r, first.CloseWrite())
			second.hear("last")
			second.hearEnd()
			var sending errgroup.Group
			sending.Go(func() error { return errors.Join(send(second, 1, size), second.CloseWrite()) })
			must(r, errors.Join(receiveAll(first.replies, 1, size), sending.Wait()))
		}
		r.settle(0)
		const each = size + uint64(len("last"))
		if toGuests, toClients := r.steered(); r.path.steered && (toGuests != each || toClients != each) {
			r.Fatalf("the fast path counted %d and %d bytes, not %d", toGuests, toClients, each)
		}
	}, ordinaryPath, fastPath, remotePath, tlsPath, relayedPath)
}

func TestEndSentWithTheUpgradeFollowsItsBytes(t *testing.T) {
	onPaths(t, func(r *rig) {
		client := r.connect()
		client.say("%searly", r.head("GET", upgrade))
		must(r, client.CloseWrite())
		guest, _ := r.accept()
		must(r, guest.SetReadDeadline(time.Now().Add(3*watchDelay)))
		if _, err := guest.replies.Peek(1); !errors.Is(err, os.ErrDeadlineExceeded) {
			r.Fatalf("before it agreed to the upgrade the guest read on, with %v", err)
		}
		must(r, guest.SetReadDeadline(time.Now().Add(patience)))
		guest.say("HTTP/1.1 101 Switching Protocols\r\n%s\r\n", upgrade)
		guest.hear("early")
		guest.hearEnd()
		guest.say("bye")
		must(r, guest.CloseWrite())
		client.expect(101, "", false)
		client.hear("bye")
		client.hearEnd()
	}, fastPath, tlsPath, relayedPath)
}

// fill writes seeded content until the writer is held back, and returns how much that took.
func fill(t testing.TB, c caller, seed byte) (size int) {
	const most = 48 << 20 // four sockets' buffers at their largest, and a pipe
	source, piece := content(seed), make([]byte, 1<<16)
	for size < most {
		_, _ = source.Read(piece) // it never fails
		must(t, c.SetWriteDeadline(time.Now().Add(300*time.Millisecond)))
		n, err := c.Write(piece)
		if size += n; errors.Is(err, os.ErrDeadlineExceeded) {
			must(t, c.SetWriteDeadline(time.Now().Add(patience)))
			return size
		}
		must(t, err)
	}
	t.Fatalf("%d bytes were taken for a reader that takes none", size)
	return size
}

func TestStalledReaderHoldsBackTheWriter(t *testing.T) {
	onPaths(t, func(r *rig) {
		for _, handedOver := range []bool{true, false} { // the second stalls in the middle of its offer
			client, guest := r.tunnel()
			if handedOver {
				r.settle(1)
			}
			down, up := fill(r, guest, 1), fill(r, client, 2)
			must(r, errors.Join(guest.CloseWrite(), client.CloseWrite()))
			must(r, errors.Join(receiveAll(client.replies, 1, down), receiveAll(guest.replies, 2, up)))
			r.settle(0)
		}
	}, ordinaryPath, fastPath)
}

func TestLargeReplies(t *testing.T) {
	const size = largeReply + 3
	onPaths(t, func(r *rig) {
		for _, framing := range []string{fmt.Sprintf("Content-Length: %d\r\nConnection: keep-alive\r\n", size), ""} {
			client, guest, reply := r.get(framing)
			r.settle(1)
			var sending errgroup.Group
			sending.Go(func() error { return errors.Join(send(guest, 1, size), guest.Close()) })
			must(r, errors.Join(receiveAll(reply.Body, 1, size), sending.Wait()))
			if want := framing == "" || r.path.fastPath && !r.path.tls; reply.Close != want {
				r.Fatalf("with %q the reply's Close is %v", framing, reply.Close)
			}
			must(r, client.Close())
			r.settle(0)
		}
		if _, toClients := r.steered(); r.path.steered && toClients != 2*size {
			r.Fatalf("the fast path carried %d bytes of %d", toClients, 2*size)
		}
	}, ordinaryPath, fastPath, remotePath, narrowPath, tlsPath, relayedPath)
}

func TestReplyCutShortIsNotWhole(t *testing.T) {
	onPaths(t, func(r *rig) {
		for _, framing := range []string{fmt.Sprintf("Content-Length: %d\r\n", largeReply), ""} {
			_, guest, reply := r.get(framing)
			r.settle(1)
			guest.say("some")
			hear(r, reply.Body, "some")
			must(r, errors.Join(guest.SetLinger(0), guest.Close()))
			if _, err := io.ReadAll(reply.Body); !errors.Is(err, syscall.ECONNRESET) {
				r.Fatalf("with %q the reply ended in %v", framing, err)
			}
			r.settle(0)
		}
	}, ordinaryPath, fastPath, relayedPath)
}

const eventStream = "Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n"

func TestEventsArriveOneByOne(t *testing.T) {
	onPaths(t, func(r *rig) {
		client, guest, reply := r.get(eventStream)
		for i := range 20 {
			if i == 10 {
				r.settle(1)
			}
			event := fmt.Sprintf("data: %d\n\n", i)
			guest.say("%x\r\n%s\r\n", len(event), event)
			hear(r, reply.Body, event)
		}
		must(r, client.Close())
		guest.hearEnd()
		must(r, guest.Close())
		r.settle(0)
	}, ordinaryPath, fastPath, tlsPath, relayedPath)
}

// Such a request would have passed no token check, and might be meant for another sandbox or bear the API key.
func TestNoRequestFollowsASteeredReply(t *testing.T) {
	r := newRig(t, fastPath)
	client, guest, reply := r.get(eventStream)
	r.settle(1)
	client.say("GET /sandboxes HTTP/1.1\r\nHost: api\r\nX-API-Key: key\r\n\r\n")
	for range 3 { // each carries an acknowledgement back the same way
		guest.say("2\r\nhi\r\n")
		hear(r, reply.Body, "hi")
	}
	must(r, errors.Join(client.SetLinger(0), client.Close()))
	r.server.Close()
	if heard, _ := io.ReadAll(guest.replies); len(heard) > 0 {
		t.Fatalf("the guest heard %q", heard)
	}
}

func TestPipelinedRequestKeepsItsConnection(t *testing.T) {
	r := newRig(t, fastPath)
	client := r.connect()
	client.say("%sGET / HTTP/1.1\r\nHost: api\r\n\r\n", r.head("GET", ""))
	guest, _ := r.accept()
	guest.say("HTTP/1.1 200 OK\r\n%s\r\n2\r\nhi\r\n0\r\n\r\n", eventStream)
	client.expect(200, "hi", false)
	client.expect(200, "not streamed", false)
}

func TestKilledSandboxResetsItsStreams(t *testing.T) {
	onPaths(t, func(r *rig) {
		idle, _ := r.tunnel()
		busy, busyGuest := r.tunnel()
		stalled, stalledGuest := r.tunnel()
		_, _, events := r.get(eventStream)
		_, _, unframed := r.get("")
		r.settle(5)
		fill(r, stalledGuest, 1)
		var sending errgroup.Group
		sending.Go(func() error { return send(busyGuest, 1, 1<<40) })
		_, err := busy.replies.Peek(1)
		must(r, err)

		var reading errgroup.Group
		wantReset := func(name string, rest io.Reader) {
			reading.Go(func() error {
				if _, err := receive(rest, 1); !errors.Is(err, syscall.ECONNRESET) {
					return errors.Join(fmt.Errorf("the %s stream was not reset", name), err)
				}
				return nil
			})
		}
		wantReset("busy", busy.replies)
		must(r, r.sandbox.Kill())
		r.settle(0)
		for name, rest := range map[string]io.Reader{"idle": idle.replies, "stalled": stalled.replies, "event": events.Body, "unframed": unframed.Body} {
			wantReset(name, rest)
		}
		must(r, reading.Wait())
		busyGuest.Close()
		if sending.Wait() == nil {
			r.Fatal("an endless stream was sent")
		}
		client := r.connect()
		client.say("%s", r.head("GET", ""))
		client.expect(502, notFound, false)
	}, ordinaryPath, fastPath, remotePath)
}

func TestClientsResetReachesTheGuest(t *testing.T) {
	onPaths(t, func(r *rig) {
		client, guest := r.tunnel()
		r.settle(1)
		client.say("last")
		guest.hear("last")
		must(r, errors.Join(client.SetLinger(0), client.Close()))
		if _, err := io.ReadAll(guest.replies); !errors.Is(err, syscall.ECONNRESET) {
			r.Fatalf("the guest's stream ended in %v", err)
		}
		r.settle(0)
	}, ordinaryPath, fastPath, relayedPath)
}

// The kernel closes a dead server's sockets, with nothing done first.
func TestServersDeathIsNoOrderlyEnd(t *testing.T) {
	r := newRig(t, ordinaryPath)
	die := func() {
		r.server.mu.Lock()
		defer r.server.mu.Unlock()
		for c := range r.server.clients {
			_ = c.tcp.Close() // an earlier one may be closing
		}
	}
	wantReset := func(what string, rest io.Reader) {
		if _, err := io.ReadAll(rest); !errors.Is(err, syscall.ECONNRESET) {
			t.Fatalf("%s ended in %v", what, err)
		}
	}
	_, _, reply := r.get("")
	die()
	wantReset("a reply of no stated length", reply.Body)
	client, _ := r.tunnel()
	die()
	wantReset("a tunnel", client.replies)
}

// A socket reports a reset once, to a write or to a read, and the proxy does both at once.
func TestResetMetByAWriteIsPassedOn(t *testing.T) {
	r := newRig(t, ordinaryPath)
	for round := range 40 {
		client, guest := r.tunnel()
		writer, leaver := client, guest
		if round%2 == 1 {
			writer, leaver = guest, client
		}
		var writing errgroup.Group
		writing.Go(func() error { return send(writer, 1, 1<<40) })
		_, err := io.CopyN(io.Discard, leaver.replies, 1<<(10+round%10))
		must(r, errors.Join(err, leaver.SetLinger(0), leaver.Close()))
		_, readErr := io.ReadAll(writer.replies)
		if writeErr := writing.Wait(); !errors.Is(errors.Join(readErr, writeErr), syscall.ECONNRESET) {
			t.Fatalf("in round %d the read ended in %v and the write in %v", round, readErr, writeErr)
		}
	}
	r.settle(0)
}

func memoryInUse() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the second empties the pools
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc + stats.StackInuse)
}

func openFiles(t testing.TB) int {
	files, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(files)
}

func TestTwoThousandStreams(t *testing.T) {
	const count, mostEach = 2000, 64 << 10 // the test's own two ends included
	onPaths(t, func(r *rig) {
		files, memory := openFiles(r), memoryInUse()
		var ends [][2]caller
		for range count {
			client, guest := r.tunnel()
			ends = append(ends, [2]caller{client, guest})
		}
		r.settle(count)
		for turn := range 2 {
			for i, pair := range ends {
				pair[turn].say("for %d.", i)
			}
			for i, pair := range ends {
				pair[1-turn].hear(fmt.Sprintf("for %d.", i))
			}
		}
		each := (memoryInUse() - memory) / count
		r.Logf("%d bytes a stream", each)
		if each > mostEach {
			r.Errorf("a stream takes %d bytes", each)
		}
		const spare = 2*maxSpares + 8
		if n := openFiles(r) - files; n > 4*count+spare {
			r.Errorf("%d streams take %d descriptors", count, n)
		}
		for _, pair := range ends {
			must(r, pair[0].Close())
			pair[1].hearEnd()
			must(r, pair[1].Close())
		}
		r.settle(0)
		testenv.Eventually(r, func() error {
			if n := openFiles(r) - files; n > spare {
				return fmt.Errorf("%d descriptors are left", n)
			}
			return nil
		})
	}, ordinaryPath, fastPath)
}

// The reply begins before the request has ended, and each is larger than any buffer.
func TestBodiesStreamBothWaysAtOnce(t *testing.T) {
	const size = 24 << 20
	onPaths(t, func(r *rig) {
		client := r.connect()
		client.say("%s", r.head("POST", "Transfer-Encoding: chunked\r\n"))
		guest, request := r.accept()
		guest.say("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n", size)
		reply, err := http.ReadResponse(client.replies, nil)
		must(r, err)
		var all errgroup.Group
		all.Go(func() error {
			_, err := io.Copy(struct{ io.Writer }{guest}, request.Body)
			return err
		})
		all.Go(func() error {
			chunks := httputil.NewChunkedWriter(client)
			err := errors.Join(send(chunks, 1, size), chunks.Close())
			_, endErr := io.WriteString(client, "\r\n")
			return errors.Join(err, endErr)
		})
		must(r, errors.Join(receiveAll(reply.Body, 1, size), all.Wait()))
		client.say("GET / HTTP/1.1\r\nHost: api\r\n\r\n")
		client.expect(200, "not streamed", false)
	}, fastPath, tlsPath, relayedPath)
}

// A fast body is passed on in batches, but a sender may await an answer at any point of it.
func TestNoPartOfABodyIsHeldBack(t *testing.T) {
	const piece, pieces = gatherSize + bufferSize + 7, 12
	r := newRig(t, fastPath)
	client, length := r.connect(), fmt.Sprintf("Content-Length: %d\r\n", pieces*(piece+1))
	client.say("%s", r.head("PUT", length))
	guest, request := r.accept()
	guest.say("HTTP/1.1 200 OK\r\n%s\r\n", length)
	reply, err := http.ReadResponse(client.replies, nil)
	must(r, err)
	for seed := range byte(pieces) {
		for from, to := range map[caller]io.Reader{client: request.Body, guest: reply.Body} {
			var sending errgroup.Group
			sending.Go(func() error { return send(from, seed, piece) })
			must(r, errors.Join(receiveAll(io.LimitReader(to, piece), seed, piece), sending.Wait()))
			from.say(".")
			hear(r, to, ".")
		}
	}
}

func TestResetBehindAFastBodyEndsIt(t *testing.T) {
	const size = 2 * bufferSize
	l, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer l.Close()
	pair := func() (near, far *net.TCPConn) {
		near, err := net.DialTCP("tcp4", nil, l.Addr().(*net.TCPAddr))
		must(t, err)
		far, err = l.AcceptTCP()
		must(t, err)
		closeLater(t, near)
		closeLater(t, far)
		return near, far
	}
	sender, from := pair()
	to, _ := pair()
	must(t, errors.Join(send(sender, 1, size), awaitDelivery(t.Context(), sender), sender.SetLinger(0), sender.Close()))
	time.Sleep(10 * time.Millisecond) // for Go's poller to have heard it
	must(t, from.SetDeadline(time.Now().Add(10*time.Second)))
	if taken, readErr, writeErr := pour(to, from, 4<<20, nil); taken != size || !errors.Is(readErr, syscall.ECONNRESET) || writeErr != nil {
		t.Fatalf("%d bytes passed, and then: %v, %v", taken, readErr, writeErr)
	}
}

func TestClientMayFinishSendingFirst(t *testing.T) {
	onPaths(t, func(r *rig) {
		client := r.connect()
		client.say("%shi", r.head("POST", "Content-Length: 2\r\n"))
		must(r, client.CloseWrite())
		guest, _ := r.accept()
		guest.hear("hi")
		guest.hearEnd()
		guest.say("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndone")
		client.expect(200, "done", false)
		client.hearEnd()
	}, ordinaryPath, tlsPath, relayedPath)
}
