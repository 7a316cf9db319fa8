// Package sock uses Unix sockets whose paths may be longer than the 107 bytes
// that a socket address holds, tunes TCP sockets that stay on the host, and lends
// a socket's descriptor for a call, during which it cannot be closed.
package sock

import (
	"context"
	"fmt"
	"net"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Listen binds path. Closing the listener leaves the name in place.
func Listen(path string) (*net.UnixListener, error) {
	return viaDir(path, func(short string) (*net.UnixListener, error) {
		l, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: short})
		if err == nil {
			l.SetUnlinkOnClose(false)
		}
		return l, err
	})
}

// Dial connects to path.
func Dial(ctx context.Context, path string) (net.Conn, error) {
	return viaDir(path, func(short string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", short)
	})
}

func viaDir[T any](path string, use func(short string) (T, error)) (v T, err error) {
	dir, err := unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err == nil {
		defer func() { _ = unix.Close(dir) }()
		v, err = use(fmt.Sprintf("/proc/self/fd/%d/%s", dir, filepath.Base(path)))
	}
	if err != nil {
		return v, fmt.Errorf("socket %s: %w", path, err)
	}
	return v, nil
}
