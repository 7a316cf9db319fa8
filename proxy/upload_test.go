package proxy

import (
	"bufio"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/valyala/fasthttp"
)

// digestAPI answers with the digest of a streamed body, and refuses /uploads/no unread.
func digestAPI(c *fasthttp.RequestCtx) {
	sum := sha256.New()
	if !c.Request.IsBodyStream() {
		fmt.Fprintf(c, "not streamed; TLS: %v", c.IsTLS())
	} else if string(c.Path()) == "/uploads/no" {
		c.Error("refused", fasthttp.StatusUnauthorized)
	} else if _, err := io.Copy(sum, c.RequestBodyStream()); err != nil {
		c.Error(err.Error(), fasthttp.StatusBadRequest)
	} else {
		fmt.Fprintf(c, "%x", sum.Sum(nil))
	}
}

func digest(body string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(body))) }

// caller is one connection to a server that has only digestAPI.
type caller struct {
	socket
	t       testing.TB
	replies *bufio.Reader
}

func call(t *testing.T) caller { return callPort(t, nil) }

func callPort(t testing.TB, config *tls.Config) caller {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	s := New(Config{API: digestAPI})
	go s.Serve(l, config)
	conn, err := net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
	must(t, err)
	must(t, conn.SetDeadline(time.Now().Add(5*time.Minute)))
	t.Cleanup(func() { conn.Close(); l.Close(); s.Close() })
	return caller{conn, t, bufio.NewReader(conn)}
}

func (c caller) say(format string, args ...any) {
	c.t.Helper()
	_, err := fmt.Fprintf(c, format, args...)
	must(c.t, err)
}

func (c caller) expect(status int, text string, closing bool) {
	c.t.Helper()
	resp, err := http.ReadResponse(c.replies, nil)
	must(c.t, err)
	body, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != status || !strings.Contains(string(body), text) || resp.Close != closing {
		c.t.Fatalf("got %d %q (closing: %v), %v; want %d %q", resp.StatusCode, body, resp.Close, err, status, text)
	}
}

const put = "PUT /uploads/x HTTP/1.1\r\nHost: a\r\n"

var large = strings.Repeat("0123456789abcdef", maxAPIBody)

func TestUploadsShareAConnection(t *testing.T) {
	checkUploads(call(t))
	checkUploads(callTLS(t))
}

func checkUploads(c caller) {
	c.say(put+"Content-Length: %d\r\n\r\n%s", len(large), large)
	c.expect(200, digest(large), false)
	c.say(put+"Transfer-Encoding: chunked\r\n\r\n2;x=y\r\nab\r\n%x\r\n%s\r\n0\r\nSum: 1\r\n\r\n", len(large), large)
	c.expect(200, digest("ab"+large), false)
	for _, empty := range []string{"\r\n", "Content-Length: 0\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n"} {
		c.say("%s", put+empty)
		c.expect(200, digest(""), false)
	}
	c.say(put + "Expect: 100-continue\r\nContent-Length: 2\r\n\r\n")
	c.expect(100, "", false)
	c.say("hiPUT /other HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx")
	c.expect(200, digest("hi"), false)
	c.expect(200, "not streamed", false)
	c.say("POST /uploads/x HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n", maxAPIBody+1)
	c.expect(413, "over 1 MiB", true)
}

func TestUploadCutAnywhereIsAnError(t *testing.T) {
	for head, body := range map[string]string{
		"Content-Length: 3":          "abc",
		"Transfer-Encoding: chunked": "2\r\nab\r\n1\r\nc\r\n0\r\nA: 1\r\n\r\n",
	} {
		for cut := range len(body) {
			c := call(t)
			c.say(put+"%s\r\n\r\n%s", head, body[:cut])
			must(t, c.CloseWrite())
			c.expect(400, "broke off: unexpected EOF", true)
		}
	}
	c := call(t)
	c.say(put + "Transfer-Encoding: chunked\r\n\r\n1\r\nab\r\n0\r\n\r\n")
	c.expect(400, "malformed chunk", true)
}

func TestUnreadUploadIsNotTakenForRequests(t *testing.T) {
	const refused, inner = "PUT /uploads/no HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n", "GET / HTTP/1.1\r\nHost: a\r\n\r\n"
	for _, rest := range []string{"\r\n" + inner + large, "Expect: 100-continue\r\n\r\n"} {
		c := call(t)
		c.say(refused+"%s", len(inner+large), rest)
		c.expect(401, "refused", true)
		if more, err := io.ReadAll(c.replies); len(more) > 0 || err != nil {
			t.Fatalf("then came %q, %v", more, err)
		}
	}
}

// Its allocations for each MiB show that memory does not grow with an upload.
func BenchmarkUpload(b *testing.B) {
	c := callPort(b, nil)
	chunk := fmt.Appendf(nil, "%x\r\n%s\r\n", 1<<20, large[:1<<20])
	b.SetBytes(1 << 20)
	b.ReportAllocs()
	c.say(put + "Transfer-Encoding: chunked\r\n\r\n")
	for b.Loop() {
		if _, err := c.Write(chunk); err != nil {
			b.Fatal(err)
		}
	}
	c.say("0\r\n\r\n")
	c.expect(200, "", false)
}
