package proxy

import (
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/sock"
)

const (
	// gatherSize is how much of a fast body is let pile up before it is passed on.
	gatherSize = 256 << 10
	// gatherTime is the longest that bytes are held for it.
	gatherTime = 2 * time.Millisecond
)

// gatherer keeps a socket from waking its reader for each packet of a fast body. A nil one does nothing.
type gatherer struct {
	conn  *net.TCPConn
	timer *time.Timer

	mu      sync.Mutex
	holding bool
}

// after is told of each read, and reports whether to wait before the next.
func (g *gatherer) after(size, left int64) (wait bool) {
	switch {
	case g == nil:
		return false
	case size < bufferSize || left < 2*gatherSize:
		g.release()
		return false
	}
	g.hold(true)
	if g.timer == nil {
		g.timer = time.AfterFunc(gatherTime, g.release)
	} else {
		g.timer.Reset(gatherTime)
	}
	return size < gatherSize && g.mayHearMore()
}

// mayHearMore is false after a reset that came with the last bytes, and so will wake nobody.
func (g *gatherer) mayHearMore() bool {
	info, err := tcpInfo(g.conn)
	return err == nil && info.State != unix.BPF_TCP_CLOSE
}

// release wakes the reader if anything has arrived.
func (g *gatherer) release() {
	if g != nil {
		g.hold(false)
	}
}

func (g *gatherer) hold(on bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.holding == on {
		return
	}
	least := 1
	if g.holding = on; on {
		least = gatherSize
	}
	_ = sock.Control(g.conn, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, least) }) // the read reports a closed connection
}
