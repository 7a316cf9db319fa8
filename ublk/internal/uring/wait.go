package uring

import (
	"syscall"
	_ "unsafe" // for go:linkname

	"golang.org/x/sys/unix"
)

// An ordinary system call keeps its share of GOMAXPROCS until the runtime's
// monitor takes it back, up to 10 ms later. Sleeping loops would so starve the
// goroutines they have just started. entersyscallblock gives the share up at
// once. The runtime marks both functions as linked from outside and not to be
// changed (go.dev/issue/67401).

//go:linkname entersyscallblock runtime.entersyscallblock
func entersyscallblock()

//go:linkname exitsyscall runtime.exitsyscall
func exitsyscall()

// enterAndWait submits requests and sleeps until a completion or a signal. The
// stack must not grow between the two calls into the runtime, and RawSyscall6
// does not grow it.
//
//go:nosplit
//go:norace
func enterAndWait(fd, submit uintptr) unix.Errno {
	entersyscallblock()
	_, _, errno := syscall.RawSyscall6(unix.SYS_IO_URING_ENTER, fd, submit, 1, enterGetEvents, 0, 0)
	exitsyscall()
	return errno
}
