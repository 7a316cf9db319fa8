package jail

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// KillOrphans ends every jailed VMM whose Spec.Dir lies on the filesystem
// mounted at staging, and waits for them. It needs no record of them, so it
// also finds one whose parent died in the act of starting it.
func KillOrphans(staging string) error {
	var ours unix.Stat_t
	if err := unix.Stat(staging, &ours); err != nil {
		return err
	}
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return err
	}
	var errs []error
	for _, e := range entries {
		if pid, err := strconv.Atoi(e.Name()); err == nil {
			errs = append(errs, killIfOn(pid, ours.Dev))
		}
	}
	return errors.Join(errs...)
}

func killIfOn(pid int, dev uint64) error {
	// The descriptor is taken before the look, so that a reused pid is never signalled.
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil //nolint:nilerr // it has exited
	}
	defer func() { _ = unix.Close(fd) }()
	var st unix.Stat_t
	if ours := unix.Lstat(fmt.Sprintf("/proc/%d/root%s", pid, Stage), &st) == nil && st.Dev == dev; !ours {
		return nil
	}
	if err := unix.PidfdSendSignal(fd, unix.SIGKILL, nil, 0); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("kill orphaned VMM %d: %w", pid, err)
	}
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 60_000)
		if n == 0 {
			return fmt.Errorf("orphaned VMM %d is still there a minute after SIGKILL", pid)
		}
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
