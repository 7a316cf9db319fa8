package jail

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// handle names a process for good, whoever has its id later.
type handle struct {
	pid  int
	file *os.File
	conn syscall.RawConn
}

// newHandle takes over a pidfd.
func newHandle(pid, fd int) *handle {
	_ = unix.SetNonblock(fd, true) // so that Go polls it; this fails only for a bad descriptor
	h := &handle{pid: pid, file: os.NewFile(uintptr(fd), "pidfd")}
	h.conn, _ = h.file.SyscallConn() // fails only for nil
	return h
}

func openHandle(pid int) (*handle, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	return newHandle(pid, fd), nil
}

func (h *handle) close() { h.file.Close() }

func (h *handle) use(do func(fd int) error) (err error) {
	closed := h.conn.Control(func(fd uintptr) { err = do(int(fd)) })
	return errors.Join(closed, err)
}

func (h *handle) signal(sig unix.Signal) error {
	return h.use(func(fd int) error { return unix.PidfdSendSignal(fd, sig, nil, 0) })
}

// await returns once every thread of the process has exited. It takes no thread of this one.
func (h *handle) await() error {
	return h.conn.Read(func(fd uintptr) bool {
		for {
			if n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0); !errors.Is(err, unix.EINTR) {
				return n > 0
			}
		}
	})
}

// reap is for a child that has exited.
func (h *handle) reap() (status unix.WaitStatus, known bool) {
	for {
		if _, err := unix.Wait4(h.pid, &status, 0, nil); !errors.Is(err, unix.EINTR) {
			return status, err == nil
		}
	}
}

// overhear finds how another's child exited: from /proc until it is reaped, and afterwards from Linux 6.15.
func (h *handle) overhear() (status unix.WaitStatus, known bool) {
	const exitCode = 49 // counted from the field after the name
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", h.pid))
	if fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:]); len(fields) > exitCode && h.signal(0) == nil {
		code, err := strconv.Atoi(string(fields[exitCode]))
		return unix.WaitStatus(code), err == nil
	}
	info := unix.PidfdInfo{Mask: unix.PIDFD_INFO_EXIT}
	err := h.use(func(fd int) error { return unix.IoctlPidfdInfo(fd, &info) })
	return unix.WaitStatus(info.Exit_code), err == nil && info.Mask&unix.PIDFD_INFO_EXIT != 0
}

func describeExit(status unix.WaitStatus, known bool) string {
	switch {
	case !known:
		return "ended"
	case status.Signaled():
		return fmt.Sprintf("ended (signal: %v)", status.Signal())
	default:
		return fmt.Sprintf("ended (exit status %d)", status.ExitStatus())
	}
}
