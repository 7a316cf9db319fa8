package e2e

import (
	"bufio"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"agentenv/envd/api"
	"agentenv/internal/testenv"
)

// service listens on every address at 8080 and 8082, and on loopback alone at
// 8081. It speaks TLS if it is given a key and a certificate.
const service = `
import base64, hashlib, os, threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def reply(self, body):
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)
    def do_PUT(self):
        self.wfile.write(b"HTTP/1.0 413 Too Large\r\n\r\nno")
        self.connection.shutdown(1)
        self.rfile.read()
    def do_PATCH(self):
        self.rfile.read()
    def do_POST(self):
        self.reply(hashlib.sha256(self.rfile.read(int(self.headers["Content-Length"]))).hexdigest().encode())
    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            accept = hashlib.sha1(key.encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
            self.wfile.write(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
                b"Sec-WebSocket-Accept: " + base64.b64encode(accept) + b"\r\n\r\n")
            while head := self.rfile.read(6):
                data = bytes(c ^ head[2 + i % 4] for i, c in enumerate(self.rfile.read(head[1] & 127)))
                self.wfile.write(bytes([head[0], len(data)]) + data.upper())
            self.wfile.write(b"bye")
        elif self.path == "/unframed":
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nfirst\n")
            self.rfile.read()
        elif self.path == "/stream":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n")
            self.rfile.read()
            open("left", "w").close()
        elif self.path == "/events":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n")
            self.rfile.read()
        elif self.path == "/makeshift":
            self.wfile.write(b"HTTP/1.1 200 OK\nContent-Length: 2\n\nhi")
        elif self.path == "/garbage":
            self.wfile.write(b"SSH-2.0-not-http\r\n\r\n")
        else:
            self.reply(f"{self.path}\n{self.headers}".lower().encode())

servers = [ThreadingHTTPServer(address, Handler) for address in [("0.0.0.0", 8080), ("127.0.0.1", 8081), ("0.0.0.0", 8082)]]
if pem := os.environ["PEM"]:
    import pathlib, ssl
    pathlib.Path("pem").write_text(pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("pem")
    for server in servers:
        server.socket = context.wrap_socket(server.socket, server_side=True)
if os.fork() == 0:
    for server in servers:
        threading.Thread(target=server.serve_forever).start()
`

func (s *server) createService(network object, pem string) box {
	b := s.create(object{"envVars": object{"SERVICE": service, "PEM": pem}, "network": network})
	b.run(`python -c "$SERVICE" >/dev/null 2>&1`)
	return b
}

func (b box) host(port int) string { return fmt.Sprintf("%d-%s.localhost", port, b.ID) }

func (b box) byHeader(port string) []string {
	return []string{"E2b-Sandbox-Id", b.ID, "E2b-Sandbox-Port", port}
}

// openStream returns a reply that has given its first line and will not end.
func (b box) openStream(path string) (io.Reader, io.Closer) {
	t := b.s.t
	req, err := http.NewRequestWithContext(t.Context(), "GET", b.s.URL+path, nil)
	must(t, err)
	req.Host = b.host(8080)
	resp, err := b.s.HTTP.Do(req)
	must(t, err)
	body := bufio.NewReader(resp.Body)
	line, err := body.ReadString('\n')
	must(t, err)
	equal(t, line, "first\n")
	return body, resp.Body
}

// halfCloser is a TCP or a TLS connection.
type halfCloser interface {
	net.Conn
	CloseWrite() error
}

func (s *server) dial() halfCloser {
	scheme, address, _ := strings.Cut(s.URL, "://")
	dial := new(net.Dialer).DialContext
	if scheme == "https" {
		dial = s.HTTP.Transport.(*http.Transport).DialTLSContext
	}
	conn, err := dial(s.t.Context(), "tcp", address)
	must(s.t, err)
	return conn.(halfCloser)
}

// sendRaw writes the whole of a request for port 8080 before anything is read.
func (b box) sendRaw(request string) halfCloser {
	conn := b.s.dial()
	_, err := io.WriteString(conn, strings.Replace(request, "\r\n", "\r\nHost: "+b.host(8080)+"\r\n", 1))
	must(b.s.t, errors.Join(err, conn.SetDeadline(time.Now().Add(5*time.Minute))))
	return conn
}

func TestProxy(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.createService(nil, "")
	b.checkRequests()
	b.checkTunnels()
	b.checkFastPath()
	b.checkEndings()

	private := s.createService(object{
		"allowPublicTraffic": false, "exposeLocalhostPorts": false, "maskRequestHost": "mask.test:${PORT}", "httpsPorts": []int{8082},
	}, "")
	const tokenHeader = "E2B-Traffic-Access-Token"
	s.wantError(403, "private", "GET", "/", "", "Host", private.host(8080))
	s.wantError(403, "private", "GET", "/", "", "Host", private.host(8080), tokenHeader, b.TrafficToken)
	s.wantError(502, "port is not open", "GET", "/", "", "Host", private.host(8081), tokenHeader, private.TrafficToken)
	s.wantError(502, "did not answer in TLS", "GET", "/", "", "Host", private.host(8082), tokenHeader, private.TrafficToken)

	// Each request of a connection is masked.
	token := tokenHeader + ": " + private.TrafficToken + "\r\n"
	other := "Host: other\r\nE2b-Sandbox-Port: 8080\r\nE2b-Sandbox-Id: " + private.ID + "\r\nConnection: close\r\n"
	wantRest(t, private.sendRaw("GET /1 HTTP/1.1\r\n"+token+"\r\nGET /2 HTTP/1.1\r\n"+other+token+"\r\n"),
		"/1\nhost: mask.test:8080\nx-forwarded-host: "+private.host(8080)+"\n", "/2\nhost: mask.test:8080\nx-forwarded-host: other\n")
}

// wantRest reads conn to an orderly end, and closes it.
func wantRest(t testing.TB, conn net.Conn, texts ...string) {
	t.Helper()
	defer conn.Close()
	reply, err := io.ReadAll(conn)
	for _, want := range texts {
		if err != nil || !strings.Contains(string(reply), want) {
			t.Errorf("got %q, %v; want %q in it", reply, err, want)
		}
	}
}

func (b box) checkRequests() {
	s, t := b.s, b.s.t
	const path = "/a%2fb//c/../d?e=%20+f"
	for _, headers := range [][]string{b.byHeader("8080"), {"Host", b.host(8080)}, {"Host", b.host(8081)}} {
		_, seen := s.send("GET", path, "", append(headers, "X-API-Key", s.Key, api.ControlHeader, "1", "Kept", "yes")...)
		if !strings.HasPrefix(seen, path+"\n") || !strings.Contains(seen, "kept: yes") || strings.Contains(seen, s.Key) || strings.Contains(seen, "aenv-control") {
			t.Fatalf("by %v the guest saw %q", headers, seen)
		}
	}
	var red struct{ Key string }
	s.call("POST", "/keys", object{"team": "red"}, &red)
	for key, passes := range map[string]bool{red.Key: false, "the-guests-own": true} {
		_, seen := s.send("GET", path, "", "Host", b.host(8080), "X-API-Key", key)
		equal(t, strings.Contains(seen, key), passes)
	}
	upload := strings.Repeat(rand.Text(), 200_000)
	_, sum := s.send("POST", "/", upload, "Host", b.host(8080), "Expect", "100-continue")
	equal(t, sum, fmt.Sprintf("%x", sha256.Sum256([]byte(upload))))

	for request, want := range map[string]string{
		"GET /makeshift HTTP/1.1\r\nConnection: close\r\n\r\n":                                   "200 OK\r\nContent-Length: 2\r\n\r\nhi",
		"PATCH / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n":                           "400 Bad Request",
		fmt.Sprintf("PUT / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s", len(upload), upload):       "413 Too Large\r\n\r\nno",
		"GET / HTTP/1.1\r\nAenv-Control: 1\r\nA: 1\r\nA: 2\r\nA: 3\r\nConnection: close\r\n\r\n": "a: 1\na: 2\na: 3\n",
	} {
		wantRest(t, b.sendRaw(request), want)
	}

	s.wantError(502, "port is not open", "POST", "/", upload, "Host", b.host(9))
	s.wantError(502, "did not answer in HTTP", "GET", "/garbage", "", "Host", b.host(8080))
	s.wantError(502, "was not found", "GET", "/", "", "Host", "80-nosuch.localhost")
	s.wantError(400, "port", "GET", "/", "", b.byHeader("65536")...)
	s.wantError(404, "", "POST", api.RouteInit, "{}", "Host", b.host(api.Port), api.ControlHeader, "1", "X-Access-Token", b.AccessToken)
}

func (b box) checkTunnels() {
	s, t := b.s, b.s.t
	for _, options := range []websocket.DialOptions{
		{Host: b.host(8080)},
		{HTTPHeader: http.Header{"E2b-Sandbox-Id": {b.ID}, "E2b-Sandbox-Port": {"8081"}}},
	} {
		options.HTTPClient = s.HTTP
		socket, _, err := websocket.Dial(t.Context(), s.URL, &options)
		must(t, err)
		for _, word := range []string{"ping", "again"} {
			must(t, socket.Write(t.Context(), websocket.MessageText, []byte(word)))
			_, echo, err := socket.Read(t.Context())
			must(t, err)
			equal(t, string(echo), strings.ToUpper(word))
		}
		must(t, socket.CloseNow())
	}

	halfClosed := b.sendRaw("GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: k\r\n\r\n")
	must(t, halfClosed.CloseWrite())
	wantRest(t, halfClosed, "101 Switching", "\r\n\r\nbye")
}

// awaitSteered waits until the fast path has that many streams. With TLS there is no such path.
func (s *server) awaitSteered(streams int) {
	if strings.HasPrefix(s.URL, "https") {
		return
	}
	want := fmt.Sprintf(`aenv_proxy_streams{path="fast"} %d`+"\n", streams)
	testenv.Eventually(s.t, func() error {
		if _, metrics := s.send("GET", "/metrics", "", "X-API-Key", s.Key); !strings.Contains(metrics, want) {
			return fmt.Errorf("the metrics lack %s", want)
		}
		return nil
	})
}

// checkFastPath has a real guest's packets steered: a file for a reader that stalls, and a tunnel that is half-closed.
func (b box) checkFastPath() {
	s, t := b.s, b.s.t
	sum := b.run("head -c 1M /dev/urandom >/tmp/part; for i in $(seq 12); do echo $i; cat /tmp/part; done | tee /tmp/large | sha256sum")
	req, err := http.NewRequestWithContext(t.Context(), "GET", s.URL+"/files?path=/tmp/large", nil)
	must(t, err)
	req.Host, req.Header = b.host(api.Port), http.Header{"X-Access-Token": {b.AccessToken}, "Accept-Encoding": {"identity"}}
	resp, err := s.HTTP.Do(req)
	must(t, err)
	defer resp.Body.Close()
	got := sha256.New()
	_, err = io.CopyN(got, resp.Body, 2<<20)
	must(t, err)
	b.run("true") // the reader stalls meanwhile
	_, err = io.Copy(got, resp.Body)
	must(t, errors.Join(err, resp.Body.Close()))
	equal(t, fmt.Sprintf("%x", got.Sum(nil)), strings.Fields(sum)[0])

	s.awaitSteered(0)
	tunnel := b.sendRaw("GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: k\r\n\r\n\x81\x85\x00\x00\x00\x00early")
	s.awaitSteered(1)
	frames := strings.Repeat("\x81\xe4\x00\x00\x00\x00"+strings.Repeat("x", 100), 200)
	_, err = io.WriteString(tunnel, frames)
	must(t, errors.Join(err, tunnel.CloseWrite()))
	wantRest(t, tunnel, "EARLY"+strings.Repeat("\x81\x64"+strings.Repeat("X", 100), 200)+"bye")
	s.awaitSteered(0)
	_, metrics := s.send("GET", "/metrics", "", "X-API-Key", s.Key)
	if want := fmt.Sprintf(`aenv_proxy_fast_path_bytes_total{to="guest"} %d`+"\n", len(frames)); !strings.Contains(metrics, want) {
		t.Errorf("the metrics lack %s", want)
	}
}

// checkEndings has the guest hear of a client's departure, and a client of the guest's. It kills b.
func (b box) checkEndings() {
	t := b.s.t
	_, stream := b.openStream("/stream")
	must(t, stream.Close())
	const awaitDeparture = "timeout 100 sh -c 'until rm left 2>/dev/null; do sleep 0.1; done'"
	b.run(awaitDeparture)
	declined := b.sendRaw("GET /stream HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n")
	_, err := declined.Read(make([]byte, 1))
	must(t, errors.Join(err, declined.Close()))
	b.run(awaitDeparture)
	for _, end := range []func(){b.pause, b.kill} {
		b.resume()
		framed, _ := b.openStream("/stream")
		unframed, _ := b.openStream("/unframed")
		events, _ := b.openStream("/events")
		b.s.awaitSteered(2)
		end()
		for _, rest := range []io.Reader{framed, unframed, events} {
			if _, err := io.ReadAll(rest); err == nil {
				t.Fatal("a stream that was cut off ended as if it were whole")
			}
		}
		refused(t, b.health(), 502, "was not found")
	}
}
