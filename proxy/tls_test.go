package proxy

import (
	"bufio"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"agentenv/internal/testenv"
)

// configs are a server's, and that of a client that trusts it and would rather speak HTTP/2.
func configs(t *testing.T) (server, client *tls.Config) {
	cert := testenv.NewCertificate(t, time.Hour, "a.test")
	pair, err := tls.X509KeyPair(cert.Cert, cert.Key)
	must(t, err)
	return &tls.Config{Certificates: []tls.Certificate{pair}, SessionTicketsDisabled: true},
		&tls.Config{RootCAs: cert.Roots(), ServerName: "a.test", NextProtos: []string{"h2", "http/1.1"}}
}

func callTLS(t *testing.T) caller {
	server, client := configs(t)
	conn := secure(callPort(t, server).socket, tls.Client, client)
	must(t, conn.tls.Handshake())
	if protocol := conn.tls.ConnectionState().NegotiatedProtocol; protocol != "http/1.1" {
		t.Fatalf("the server chose %q", protocol)
	}
	return caller{conn, t, bufio.NewReader(conn)}
}

func TestAPIKnowsOfTLS(t *testing.T) {
	for want, c := range map[string]caller{"TLS: true": callTLS(t), "TLS: false": call(t)} {
		c.say("GET / HTTP/1.1\r\nHost: a\r\n\r\n")
		c.expect(200, want, false)
	}
}

func TestWrongSchemeIsAnswered(t *testing.T) {
	server, client := configs(t)
	c := callPort(t, server)
	c.say(put+"Content-Length: %d\r\n\r\n%s", len(large), large)
	c.expect(400, "use https://", true)

	err := tls.Client(call(t), client).Handshake()
	if record, ok := errors.AsType[tls.RecordHeaderError](err); !ok || string(record.RecordHeader[:]) != "HTTP/" {
		t.Fatalf("TLS to a plain port gives %v", err)
	}
}

// pipe is a socket with no buffer, which counts the bytes that it has read.
type pipe struct {
	net.Conn
	read int
}

func (p *pipe) Read(b []byte) (int, error) {
	n, err := p.Conn.Read(b)
	p.read += n
	return n, err
}
func (p *pipe) CloseWrite() error   { return p.Close() }
func (p *pipe) SetLinger(int) error { return nil }

func TestOnlyAWholeStreamEndsInAnAlert(t *testing.T) {
	for whole, end := range map[bool]func(secured) error{true: secured.CloseWrite, false: secured.Close} {
		synctest.Test(t, func(t *testing.T) {
			server, client := configs(t)
			near, far := net.Pipe()
			wire := &pipe{Conn: far}
			sender, receiver := secure(&pipe{Conn: near}, tls.Server, server), tls.Client(wire, client)
			ended := make(chan error)
			go func() { ended <- errors.Join(sender.tls.Handshake(), end(sender)) }()
			must(t, receiver.Handshake())
			wire.read = 0
			time.Sleep(time.Minute) // a slow reader, on the test's own clock
			_, err := io.ReadAll(receiver)
			must(t, errors.Join(err, <-ended))
			if alerted := wire.read > 0; alerted != whole {
				t.Errorf("whole: %v, but alerted: %v", whole, alerted)
			}
		})
	}
}
