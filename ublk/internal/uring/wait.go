package uring

import "golang.org/x/sys/unix"

func enterAndWait(fd, submit uintptr) unix.Errno {
	_, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, fd, submit, 1, enterGetEvents, 0, 0)
	return errno
}
