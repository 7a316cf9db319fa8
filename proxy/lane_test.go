package proxy

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"agentenv/internal/testenv"
)

// echo answers a request with its Tag and its body, in the way that its Way header names.
type echo struct {
	heard   sync.Map // by tag
	serial  atomic.Int64
	holding chan net.Conn
}

func (r *rig) serveEcho() *echo {
	e, port := &echo{holding: make(chan net.Conn, 1)}, r.port
	go func() {
		for {
			conn, err := port.Accept()
			if err != nil {
				return
			}
			go e.answer(r, conn)
		}
	}()
	return e
}

func (e *echo) answer(t testing.TB, conn net.Conn) {
	for r := bufio.NewReader(conn); ; {
		request, err := http.ReadRequest(r)
		if err != nil {
			conn.Close()
			return
		}
		body, _ := io.ReadAll(request.Body) // the client checks it
		tag, way := request.Header.Get("Tag"), request.Header.Get("Way")
		_, again := e.heard.LoadOrStore(tag, true)
		if again && way != "hang up" || request.Header.Get(headerTrafficToken) != "" || way == "unwelcome" {
			t.Errorf("the guest heard %v; again: %v", request.Header, again)
		}
		text := tag + string(body)
		reply := fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(text), text)
		switch way {
		case "hang up":
			if !again {
				conn.Close()
				return
			}
		case "hold":
			e.holding <- conn
			return
		case "slow":
			time.Sleep(3 * lanePatience)
		case "interim":
			reply = "HTTP/1.1 103 Early Hints\r\n\r\n" + reply
		case "chunked":
			reply = fmt.Sprintf("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n", len(text), text)
		case "in pieces":
			reply = writeStart(conn, reply, int(e.serial.Load()))
		}
		_, _ = io.WriteString(conn, reply) // likewise
	}
}

// writeStart writes some of text, and returns the rest after a pause.
func writeStart(w io.Writer, text string, choice int) string {
	cut := 1 + choice%(len(text)-1)
	_, _ = io.WriteString(w, text[:cut]) // the reader finds it missing
	time.Sleep(time.Millisecond)
	return text[cut:]
}

// request returns one for the echo, and the body of its reply.
func (e *echo) request(r *rig, method, way string, size int) (request, want string) {
	tag := strconv.FormatInt(e.serial.Add(1), 10) + "."
	body := strings.Repeat(tag, size)[:size]
	return r.head(method, fmt.Sprintf("Tag: %s\r\nWay: %s\r\nContent-Length: %d\r\n", tag, way, size)) + body, tag + body
}

func (c caller) hearEcho(want string) {
	c.t.Helper()
	for {
		reply, err := http.ReadResponse(c.replies, nil)
		must(c.t, err)
		body, err := io.ReadAll(reply.Body)
		if reply.StatusCode == http.StatusEarlyHints {
			continue
		}
		if err != nil || string(body) != want {
			c.t.Fatalf("got %d, %.40q, %v; want %.40q", reply.StatusCode, body, err, want)
		}
		return
	}
}

func (e *echo) ask(r *rig, c caller, method, way string, size int) {
	request, want := e.request(r, method, way, size)
	c.say("%s", request)
	c.hearEcho(want)
}

// rider returns the server's end of a connection, if a lane has it.
func (r *rig) rider(c caller) *net.TCPConn {
	r.server.lanes.mu.Lock()
	defer r.server.lanes.mu.Unlock()
	var found *net.TCPConn
	for _, l := range r.server.lanes.open {
		l.mu.Lock()
		for rider := range l.riders {
			if rider.tcp.RemoteAddr().String() == c.LocalAddr().String() {
				found = rider.tcp
			}
		}
		l.mu.Unlock()
	}
	return found
}

// board keeps a connection busy until a lane has served it.
func (e *echo) board(r *rig, c caller) (servers *net.TCPConn) {
	for deadline := time.Now().Add(patience); servers == nil || r.rider(c) == nil; {
		if servers = r.rider(c); time.Now().After(deadline) {
			r.Fatal("a busy connection got no lane")
		}
		e.ask(r, c, "POST", "", 10)
	}
	return servers
}

func (r *rig) awaitNoLanes() {
	testenv.Eventually(r, func() error {
		r.server.lanes.mu.Lock()
		defer r.server.lanes.mu.Unlock()
		if n := len(r.server.lanes.open); n > 0 {
			return fmt.Errorf("%d lanes are open", n)
		}
		return nil
	})
}

func TestALaneGivesBackWhatIsNotBrief(t *testing.T) {
	shared := newRig(t, fastPath)
	e := shared.serveEcho()
	var clients sync.WaitGroup
	for seed := range uint64(2*roomyLane + 4) {
		clients.Go(func() {
			t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
				r, rng := *shared, rand.New(rand.NewPCG(seed, 0))
				r.T = t
				c := r.connect()
				for range 12 {
					e.board(&r, c)
					e.doSomethingElse(&r, c, rng)
				}
			})
		})
	}
	clients.Wait()
	shared.awaitNoLanes()
}

func (e *echo) doSomethingElse(r *rig, c caller, rng *rand.Rand) {
	switch kind := rng.IntN(10); kind {
	case 0, 1, 2, 3:
		e.ask(r, c, "POST", []string{"slow", "interim", "chunked", "in pieces"}[kind], rng.IntN(100))
	case 4:
		e.ask(r, c, "PUT", "", []int{maxBrief - rng.IntN(300), 3 * bufferSize}[rng.IntN(2)])
	case 5:
		request, want := e.request(r, "POST", "", 50)
		c.say("%s", writeStart(c, request, rng.Int()))
		c.hearEcho(want)
	case 6: // pipelined, in one write or in two
		first, wantFirst := e.request(r, "POST", "in pieces", 5)
		second, wantSecond := e.request(r, "GET", "", 0)
		c.say("%s", writeStart(c, first+second, []int{len(first) - 1, len(first) + 9}[rng.IntN(2)]))
		c.hearEcho(wantFirst)
		c.hearEcho(wantSecond)
	case 7:
		c.say("GET / HTTP/1.1\r\nHost: api\r\n\r\n")
		c.expect(200, "not streamed", false)
	case 8:
		c.say("GET / HTTP/1.1\r\nHost: %s\r\n%s: wrong\r\nWay: unwelcome\r\n\r\n", r.sandbox.Host(80), headerTrafficToken)
		c.expect(403, "private", false)
	default:
		e.ask(r, c, "GET", "hang up", 0)
	}
}

func TestALaneLosesNothingForAStalledReader(t *testing.T) {
	r := newRig(t, ordinaryPath)
	e, c := r.serveEcho(), r.connect()
	must(t, errors.Join(e.board(r, c).SetWriteBuffer(1), plain(c.socket).SetReadBuffer(32<<10)))
	var wanted []string
	for range 100 {
		request, want := e.request(r, "POST", "", 3000)
		c.say("%s", request)
		wanted = append(wanted, want)
		time.Sleep(2 * time.Millisecond) // so that it is not pipelined
	}
	for _, want := range wanted {
		c.hearEcho(want)
	}
}

func TestEndingsPassThroughALane(t *testing.T) {
	r := newRig(t, ordinaryPath)
	e := r.serveEcho()
	begin := func(way string) caller {
		c := r.connect()
		e.board(r, c)
		request, _ := e.request(r, "POST", way, 1)
		c.say("%s", request)
		return c
	}
	wantReset := func(what string, c caller) {
		if _, err := io.ReadAll(c.replies); !errors.Is(err, syscall.ECONNRESET) {
			t.Fatalf("after %s the client got %v", what, err)
		}
	}
	wantReset("the guest hung up", begin("hang up"))

	leaver := begin("hold")
	guest := r.wrap((<-e.holding).(*net.TCPConn))
	must(t, leaver.Close())
	guest.hearEnd()
	must(t, guest.Close())

	c := begin("hold")
	defer (<-e.holding).Close()
	must(t, r.sandbox.Kill())
	wantReset("a kill", c)
	r.awaitNoLanes()
}
