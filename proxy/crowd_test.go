package proxy

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/internal/testenv"
)

// crowdedPort returns a way to connect to a server with room for so many clients.
func crowdedPort(t *testing.T, room int, api fasthttp.RequestHandler) func() caller {
	l, err := Listen("127.0.0.1:0")
	must(t, err)
	s := New(Config{API: api, MaxConnections: room})
	go s.Serve(l, nil)
	t.Cleanup(func() { l.Close(); s.Close() })
	return func() caller {
		conn, err := net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
		must(t, err)
		must(t, conn.SetDeadline(time.Now().Add(patience)))
		t.Cleanup(func() { conn.Close() })
		return caller{conn, t, bufio.NewReader(conn)}
	}
}

// expectDropped returns what the server said before it hung up.
func (c caller) expectDropped() string {
	c.t.Helper()
	said, err := io.ReadAll(c.replies)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		c.t.Fatal("the server kept the connection")
	}
	return string(said)
}

func TestAFullPortDropsIdleClientsAndRefusesNewOnes(t *testing.T) {
	connect := crowdedPort(t, 2, digestAPI)
	busy := func() caller {
		c := connect()
		c.say(put + "Expect: 100-continue\r\nContent-Length: 2\r\n\r\n")
		c.expect(100, "", false)
		return c
	}
	silent, halfway := connect(), connect()
	halfway.say(put)
	first, second := busy(), busy()
	silent.hearEnd() // a reset would discard a reply that it had yet to read
	halfway.expectDropped()
	connect().expect(503, "2 connections in use, which is its limit", true)
	for _, c := range []caller{first, second} {
		c.say("hi")
		c.expect(200, digest("hi"), false)
	}
	testenv.Eventually(t, func() error { // one of those is at rest
		c := connect()
		_, _ = io.WriteString(c, "GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n") // it may have been refused already
		if said := c.expectDropped(); !strings.HasPrefix(said, "HTTP/1.1 200") {
			return errors.New(said)
		}
		return nil
	})
}

func TestAnUploadIsNotBlamedForTheServersDelay(t *testing.T) {
	request := requestTimeout
	t.Cleanup(func() { requestTimeout = request })
	requestTimeout = 300 * time.Millisecond
	c := crowdedPort(t, 0, func(ctx *fasthttp.RequestCtx) {
		_, err := io.CopyN(io.Discard, ctx.RequestBodyStream(), 1)
		time.Sleep(2 * requestTimeout)
		n, restErr := io.Copy(io.Discard, ctx.RequestBodyStream())
		fmt.Fprint(ctx, n, " more, ", errors.Join(err, restErr))
	})()
	c.say(put+"Content-Length: 50001\r\n\r\n%s", strings.Repeat("x", 50001))
	c.expect(200, "50000 more, <nil>", false)
}

func TestSlowClientsAreDropped(t *testing.T) {
	idle, request := idleTimeout, requestTimeout
	t.Cleanup(func() { idleTimeout, requestTimeout = idle, request })
	idleTimeout, requestTimeout = time.Second, time.Second
	connect := crowdedPort(t, 0, digestAPI)
	silent, trickling := connect(), map[string]caller{}
	for start, want := range map[string]string{
		"GET / HTTP/1.1\r\nHost: a\r\nPadding: ":                        "headers took over 1s",
		"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1000000\r\n\r\n": "body took over 1s",
		put + "Content-Length: 1000000\r\n\r\n":                         "limit of 64 KiB in 1s",
	} {
		c := connect()
		c.say("%s", start)
		trickling[want] = c
		go func() { // until the test closes the connection
			for err := error(nil); err == nil; time.Sleep(20 * time.Millisecond) {
				_, err = c.Write([]byte("x"))
			}
		}()
	}
	silent.expectDropped()
	for want, c := range trickling {
		if said := c.expectDropped(); !strings.Contains(said, want) {
			t.Errorf("got %q, want %q", said, want)
		}
	}
}
