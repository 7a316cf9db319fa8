package uring

import (
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

func enterAndReturn(fd, submit uintptr) unix.Errno {
	_, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, fd, submit, 0, enterGetEvents, 0, 0)
	return errno
}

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

// linger is how long a thread that has just had work waits for more without
// telling the runtime. Telling it wakes two or three other threads, which costs
// more than a request does. A wait that outlasts the kernel's tick is cheaper to set.
var linger = unix.Timespec{Nsec: 5e6}

const (
	maxLingers = 2 // in a row, since a signal may cut one short
	lingerers  = 2 // of each loop: its own thread and its standby
)

// enterAndLinger submits requests and waits, at most for linger, for a completion.
// The runtime's signal ends the wait if it wants the thread's share of GOMAXPROCS.
func enterAndLinger(fd, submit uintptr) unix.Errno {
	arg := waitArg{timeout: &linger}
	_, _, errno := unix.RawSyscall6(unix.SYS_IO_URING_ENTER, fd, submit, 1, enterGetEvents|enterExtArg,
		uintptr(unsafe.Pointer(&arg)), unsafe.Sizeof(arg))
	return errno
}

var procs sync.Mutex

// addProcs changes GOMAXPROCS, so that lingering threads take no share from other goroutines.
func addProcs(n int) {
	procs.Lock()
	defer procs.Unlock()
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + n)
}
