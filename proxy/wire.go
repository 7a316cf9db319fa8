package proxy

import (
	"io"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// wire reads and writes a plain socket without telling Go's scheduler. The calls
// never block, but a write runs the receiver's TCP, which takes long enough for
// the scheduler to wake another thread. Its calls must not overlap.
type wire struct {
	raw   syscall.RawConn
	early []byte // what the next read gives
	fd    int32  // of the last call of once

	call  uintptr
	rest  []byte
	done  int
	errno syscall.Errno
	step  func(fd uintptr) bool // try, bound once
	try1  func(fd uintptr)      // likewise, for once
}

// to points w at s and returns it, or returns s if that carries TLS.
func (w *wire) to(s socket) io.ReadWriter {
	conn, isPlain := s.(syscall.Conn)
	if !isPlain {
		return s
	}
	w.raw, _ = conn.SyscallConn() // it fails only for a nil connection
	if w.step == nil {
		w.step = w.try
	}
	return w
}

func (w *wire) try(fd uintptr) (over bool) {
	for {
		// The kernel uses the buffer during the call alone.
		n, _, errno := unix.RawSyscall6(w.call, fd, uintptr(unsafe.Pointer(unsafe.SliceData(w.rest))), uintptr(len(w.rest)), unix.MSG_NOSIGNAL, 0, 0)
		if errno == unix.EINTR {
			continue
		}
		if errno != 0 {
			w.errno = errno
			return errno != unix.EAGAIN
		}
		w.rest, w.done, w.errno = w.rest[n:], w.done+int(n), 0
		if w.call == unix.SYS_RECVFROM || len(w.rest) == 0 {
			return true
		}
	}
}

// once makes the call with no waiting, and heeds no deadline. A write that is not whole ends in EAGAIN.
func (w *wire) once(call uintptr, p []byte) (int, error) {
	if w.try1 == nil {
		w.try1 = func(fd uintptr) { w.fd, _ = int32(fd), w.try(fd) }
	}
	w.call, w.rest, w.done = call, p, 0
	if err := w.raw.Control(w.try1); err != nil || w.errno == 0 {
		return w.done, err
	}
	return w.done, w.errno
}

// unread has the next read give a copy of p, which it must have room for.
func (w *wire) unread(p []byte) { w.early = append(w.early[:0], p...) }

func (w *wire) Read(p []byte) (int, error) {
	if n := copy(p, w.early); n > 0 {
		w.early = nil
		return n, nil
	}
	w.call, w.rest, w.done = unix.SYS_RECVFROM, p, 0
	err := w.result("read", w.raw.Read(w.step))
	if err == nil && w.done == 0 && len(p) > 0 {
		err = io.EOF
	}
	return w.done, err
}

func (w *wire) Write(p []byte) (int, error) {
	w.call, w.rest, w.done = unix.SYS_SENDTO, p, 0
	err := w.result("write", w.raw.Write(w.step))
	return w.done, err
}

func (w *wire) result(call string, err error) error {
	if w.rest = nil; err == nil && w.errno != 0 {
		return os.NewSyscallError(call, w.errno)
	}
	return err
}
