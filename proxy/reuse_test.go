package proxy

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"syscall"
	"testing"

	"agentenv/internal/testenv"
)

// service answers each request with its sandbox's id and the number of requests that the connection has had.
type service struct {
	id        string
	open      atomic.Int64
	hangUp    atomic.Bool // on the next request that is not its connection's first
	unwelcome atomic.Int64
}

// serve takes connections at once, or one after another.
func (r *rig) serve(atOnce bool) *service {
	s, port := &service{id: r.sandbox.ID}, r.port
	go func() {
		for {
			conn, err := port.Accept()
			if err != nil {
				return
			}
			if s.open.Add(1); atOnce {
				go s.answer(conn)
			} else {
				s.answer(conn)
			}
		}
	}()
	return s
}

func (s *service) answer(conn net.Conn) {
	defer s.open.Add(-1)
	defer conn.Close()
	for r, count := bufio.NewReader(conn), 1; ; count++ {
		request, err := http.ReadRequest(r)
		if err != nil {
			return
		}
		if request.Header.Get("Once") != "" {
			s.unwelcome.Add(1)
		}
		if count > 1 && s.hangUp.Swap(false) {
			return
		}
		body := fmt.Sprint(s.id, " ", count)
		fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
	}
}

// ask returns how many requests the guest's connection has had.
func (r *rig) ask(client caller, method, headers string) (count int, err error) {
	client.say("%s", r.head(method, headers))
	reply, err := http.ReadResponse(client.replies, nil)
	if err != nil {
		return 0, err
	}
	body, err := io.ReadAll(reply.Body)
	must(r, err)
	if _, err := fmt.Sscanf(string(body), r.sandbox.ID+" %d", &count); err != nil {
		r.Fatalf("%s answered %q", r.sandbox.ID, body)
	}
	return count, nil
}

func (r *rig) askUntilReused(client caller) {
	testenv.Eventually(r, func() error {
		for range 50 {
			if count, err := r.ask(client, "POST", ""); count > 1 || err != nil {
				return err
			}
		}
		return errors.New("no connection was reused")
	})
}

func TestOnlySafeRequestsAreRepeated(t *testing.T) {
	r := newRig(t, ordinaryPath)
	s := r.serve(true)
	for method, times := range map[string]int64{"GET": 2, "POST": 1, "DELETE": 1} {
		var err error
		for s.hangUp.Store(true); s.hangUp.Load(); { // again if the connection had been idle too long
			client := r.connect()
			s.hangUp.Store(false)
			r.askUntilReused(client)
			s.unwelcome.Store(0)
			s.hangUp.Store(true)
			_, err = r.ask(client, method, "Once: 1\r\n")
		}
		if s.unwelcome.Load() != times || errors.Is(err, syscall.ECONNRESET) != (times == 1) || err != nil && times == 2 {
			t.Errorf("a %s was sent %d times, and ended in %v", method, s.unwelcome.Load(), err)
		}
	}
	testenv.Eventually(t, func() error {
		if n := s.open.Load(); n > 0 {
			return fmt.Errorf("%d idle connections are kept", n)
		}
		return nil
	})
}

func TestServerOfOneConnectionGetsNoneTwice(t *testing.T) {
	r := newRig(t, ordinaryPath)
	r.serve(false)
	client := r.connect()
	for range 50 {
		if count, err := r.ask(client, "GET", ""); count != 1 || err != nil {
			t.Fatalf("request %d of its connection, %v", count, err)
		}
	}
}

func TestEachRequestIsRoutedAndChecked(t *testing.T) {
	r := newRig(t, fastPath)
	other := *r
	other.create()
	r.serve(true)
	other.serve(true)
	client := r.connect()
	r.askUntilReused(client)
	other.askUntilReused(client)
	for i := range 20 {
		_, err := []*rig{r, &other}[i%2].ask(client, "GET", "")
		must(t, err)
	}
	client.say("GET / HTTP/1.1\r\nHost: %s\r\n%s: %s\r\n%s\r\n", r.sandbox.Host(80), headerTrafficToken, other.sandbox.TrafficToken, upgrade)
	client.expect(403, "private", false)
	client.say("GET / HTTP/1.1\r\nHost: %s\r\n%s: %s\r\n\r\n", r.sandbox.Host(81), headerTrafficToken, r.sandbox.TrafficToken)
	client.expect(502, portNotOpen, false)
}

func TestHostNames(t *testing.T) {
	for host, want := range map[string]string{
		"80-aB1.localhost:8000": "aB1 80", "0080-a.b": "a 0080",
		"80-a": "", "80-.b": "", "-a.b": "", "8x-a.b": "", "80-a-b.c": "", "80-a_.c": "", "80-é.c": "", "api.80-a.b": "",
	} {
		if id, port, ok := splitHost([]byte(host)); ok != (want != "") || ok && string(id)+" "+string(port) != want {
			t.Errorf("%s gives %q, %q, %v", host, id, port, ok)
		}
	}
}
