package machine

import (
	"net"
	"testing"
	"time"
)

func TestNoConnectionIsLeftIdleDuringACapture(t *testing.T) {
	const port = 80
	l, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	conns := &connections{services: map[uint16]*service{port: {keepsAlive: true}}}
	conns.sweeper = time.NewTimer(time.Hour) // so that the port is not forgotten
	defer conns.closeAll()
	finishExchange := func() {
		tcp, err := net.DialTCP("tcp4", nil, l.Addr().(*net.TCPAddr))
		if err != nil {
			t.Fatal(err)
		}
		(&Conn{TCPConn: tcp, owner: conns, port: port, reusable: true}).Recycle()
	}
	wantIdle := func(when string, want int) {
		if len(conns.idle) != want {
			t.Fatalf("%s %d connections are idle, want %d", when, len(conns.idle), want)
		}
	}

	finishExchange()
	wantIdle("before", 1)
	done := conns.keepNoneIdle()
	finishExchange()
	wantIdle("meanwhile", 0)
	done()
	finishExchange()
	wantIdle("afterwards", 1)
}
