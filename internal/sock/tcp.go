package sock

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// Unpace is for a TCP socket whose peer is on this host. There is no network to
// share, and if the host's default is BBR, its model and its timers are pure cost.
func Unpace(socket syscall.RawConn) {
	// Every kernel has Reno, and a socket that keeps the default works all the same.
	_ = socket.Control(func(fd uintptr) { _ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") })
}

// Control calls do with conn's descriptor, unless conn has been closed.
func Control(conn syscall.Conn, do func(fd int) error) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var failure error
	err = raw.Control(func(fd uintptr) { failure = do(int(fd)) })
	return errors.Join(err, failure)
}
