package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"slices"

	"github.com/valyala/fasthttp"
	"golang.org/x/sys/unix"
)

// maxBrief bounds the request and the reply of a brief exchange, heads included.
// Each must also come whole in one read, and leave both connections open.
const maxBrief = 4 << 10

// desk passes on brief exchanges, for all of a lane's clients in turn. It never
// waits. When it declines, it leaves a client so that serveOne reads the same
// bytes again and carries on from there.
type desk struct {
	sandboxes Sandboxes
	wire      wire
	room      [maxBrief]byte
	message   bytes.Reader
	reader    *bufio.Reader // over message
	request   fasthttp.RequestHeader
	reply     fasthttp.ResponseHeader
	out       []byte
}

// begun is a request that a desk has started to pass to client.line.
type begun struct {
	sent    bool
	written int // of what the guest is to be sent
	to      destination
	isHead  bool
}

func (d *desk) init(sandboxes Sandboxes) {
	d.sandboxes, d.reader = sandboxes, bufio.NewReaderSize(nil, 2*maxBrief)
}

// receive returns what has arrived, and makes it d.reader's.
func (d *desk) receive() (message []byte, err error) {
	n, err := d.wire.once(unix.SYS_RECVFROM, d.room[:])
	d.message.Reset(d.room[:n])
	d.reader.Reset(&d.message)
	return d.room[:n], err
}

// passRequest reports whether c may stay at the desk.
func (d *desk) passRequest(c *client) bool {
	d.wire.raw = c.wires.fromClient.raw
	message, err := d.receive()
	if errors.Is(err, unix.EAGAIN) {
		return true
	}
	c.wires.fromClient.unread(message)
	h := &d.request
	if !bytes.Contains(message, endOfHead) || h.Read(d.reader) != nil || h.ConnectionClose() || requestLength(h) != d.reader.Buffered() {
		return false
	}
	to, refused := routeByName(h, c.current.to.sandboxID)
	if refused != nil || to.sandboxID == "" || !d.connect(&c.line, to) {
		return false
	}
	d.out = append(guestHead(d.out[:0], h, c.line.mask), buffered(d.reader)...)
	d.wire.raw, _ = c.line.conn.SyscallConn() // it never fails
	written, err := d.wire.once(unix.SYS_SENDTO, d.out)
	c.begun, c.current.to = begun{sent: true, written: written, to: to, isHead: h.IsHead()}, to
	return err == nil
}

// connect is Server.connect for a request that is welcome and finds an idle connection.
func (d *desk) connect(g *guest, to destination) bool {
	info, err := d.sandboxes.Get(to.sandboxID)
	if err != nil || !mayEnter(&d.request, to, &info) || slices.Contains(info.HTTPSPorts, to.port) {
		return false
	}
	vm := d.sandboxes.ServingNow(to.sandboxID)
	if vm == nil {
		return false
	}
	conn := vm.ReuseNow(to.port, isRepeatable(&d.request), d)
	if conn == nil {
		return false
	}
	*g = guest{socket: conn, conn: conn, reused: true, vm: vm, tryLoopback: !info.HideLoopback, mask: maskFor(to, &info.Options)}
	return true
}

// passReply reports whether c may stay at the desk.
func (d *desk) passReply(c *client) bool {
	d.wire.raw, _ = c.line.conn.SyscallConn() // it never fails
	message, err := d.receive()
	if errors.Is(err, unix.EAGAIN) {
		return true
	}
	h := &d.reply
	d.out, err = readReplyHead(d.out, d.reader, h)
	length := replyLength(h, c.begun.isHead)
	if err != nil || h.StatusCode() < fasthttp.StatusOK || h.ConnectionClose() || length != d.reader.Buffered() || mayTrail(c.begun.to, h, length) {
		c.wires.fromGuest.unread(message)
		return false
	}
	c.line.recycle()
	c.line, c.begun = guest{}, begun{}
	c.wires.fromClient.unread(nil)
	d.out = append(d.out, buffered(d.reader)...)
	d.wire.raw = c.wires.fromClient.raw
	written, err := d.wire.once(unix.SYS_SENDTO, d.out)
	if err != nil {
		c.unsent = bytes.Clone(d.out[written:])
	}
	return err == nil
}
