package fsutil

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Peek fills p, which is not empty, if the page cache has all of it. The caller keeps fd open.
func Peek(fd uintptr, p []byte, off int64) bool {
	// It cannot wait, so the scheduler need not be told. The kernel keeps neither pointer.
	iov := unix.Iovec{Base: &p[0], Len: uint64(len(p))}
	n, _, errno := unix.RawSyscall6(unix.SYS_PREADV2, fd, uintptr(unsafe.Pointer(&iov)), 1, uintptr(off), 0, unix.RWF_NOWAIT)
	return errno == 0 && int(n) == len(p)
}
