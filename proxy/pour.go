package proxy

import (
	"errors"
	"io"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// pipeSize bounds what a transfer holds between its sockets.
	pipeSize  = 1 << 20
	maxSpares = 16
)

// conduit is a pipe, the kernel's buffer for splice: its read end and its write end.
type conduit [2]int

var sparePipes = make(chan conduit, maxSpares)

func takePipe() (p conduit, err error) {
	select {
	case p = <-sparePipes:
	default:
		if err = unix.Pipe2(p[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err == nil {
			_, _ = unix.FcntlInt(uintptr(p[0]), unix.F_SETPIPE_SZ, pipeSize) // a smaller one only takes more calls
		}
	}
	return p, err
}

// giveBack is for an empty pipe.
func (p conduit) giveBack() {
	select {
	case sparePipes <- p:
	default:
		p.close()
	}
}

func (p conduit) close() {
	_, _ = unix.Close(p[0]), unix.Close(p[1]) // nothing is left to report
}

// pour moves n bytes from one socket to another without copying them, and returns
// how many it took. While it waits for the sender it holds neither a pipe nor g, which may be nil.
func pour(to, from *net.TCPConn, n int64, g *gate) (taken int64, readErr, writeErr error) {
	source, readErr := from.SyscallConn()
	sink, writeErr := to.SyscallConn()
	var batches *gatherer
	if g == nil && n > 2*gatherSize { // a stream may be a conversation
		batches = &gatherer{conn: from}
		defer batches.release()
	}
	step := func(fd uintptr) (done bool) {
		if !g.enter() {
			readErr = errSteered
			return true
		}
		var size int64
		size, readErr, writeErr = pourOnce(sink, int(fd), min(n-taken, pipeSize))
		g.leave(size)
		if taken += size; readErr == nil && writeErr == nil {
			return !batches.after(size, n-taken)
		}
		return !errors.Is(readErr, unix.EAGAIN)
	}
	for taken < n && readErr == nil && writeErr == nil {
		if err := source.Read(step); err != nil {
			readErr = err
		}
	}
	return taken, readErr, writeErr
}

// pourOnce passes on up to n bytes that have arrived.
func pourOnce(sink syscall.RawConn, source int, n int64) (size int64, readErr, writeErr error) {
	p, err := takePipe()
	if err != nil {
		return 0, err, nil
	}
	if size, err = splice(source, p[1], n); err != nil {
		p.giveBack()
		return 0, err, nil
	}
	left := size
	err = sink.Write(func(fd uintptr) (done bool) {
		for writeErr = nil; left > 0 && writeErr == nil; {
			var sent int64
			sent, writeErr = splice(p[0], int(fd), left)
			left -= sent
		}
		return !errors.Is(writeErr, unix.EAGAIN)
	})
	if left > 0 {
		p.close()
		return size, nil, errors.Join(err, writeErr)
	}
	p.giveBack()
	return size, nil, nil
}

// splice does not tell Go's scheduler, for the reason that a wire does not.
func splice(from, to int, n int64) (int64, error) {
	for {
		moved, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(from), 0, uintptr(to), 0, uintptr(n), unix.SPLICE_F_MOVE|unix.SPLICE_F_NONBLOCK)
		switch {
		case errno == unix.EINTR:
		case errno != 0:
			return 0, errno
		case moved == 0:
			return 0, io.EOF
		default:
			return int64(moved), nil
		}
	}
}
