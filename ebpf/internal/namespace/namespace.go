// Package namespace makes and enters network namespaces that are held by
// descriptor. One lasts until its file and everything made inside it are closed.
package namespace

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"agentenv/internal/osthread"
)

// Current opens the calling thread's namespace.
func Current() (*os.File, error) { return os.Open("/proc/thread-self/ns/net") }

// New makes an empty namespace.
func New() (ns *os.File, err error) {
	err = osthread.Run(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make a network namespace: %w", err)
		}
		ns, err = Current()
		return err
	})
	return ns, err
}

// Do calls fn inside ns. Sockets that fn opens stay there; goroutines that it
// starts do not run there.
func Do(ns *os.File, fn func() error) error {
	raw, err := ns.SyscallConn()
	if err != nil {
		return err
	}
	return osthread.Run(func() error {
		var err error
		if raw.Control(func(fd uintptr) { err = unix.Setns(int(fd), unix.CLONE_NEWNET) }) != nil {
			err = os.ErrClosed
		}
		if err != nil {
			return fmt.Errorf("enter a network namespace: %w", err)
		}
		return fn()
	})
}

// Get is Do for a function with a result.
func Get[T any](ns *os.File, fn func() (T, error)) (result T, err error) {
	err = Do(ns, func() error {
		result, err = fn()
		return err
	})
	return result, err
}
