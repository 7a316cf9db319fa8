package process

import (
	"errors"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// maxSweeps bounds the chase after processes that fork as fast as they are killed.
const maxSweeps = 100

// killSession kills c and all that it started, in whatever process group and
// whoever their parent is by now, but for those that have called setsid.
func (c *child) killSession() {
	if !c.killGroup() {
		return
	}
	killed := map[int]bool{}
	for range maxSweeps {
		if !sweep(c.pid, killed) {
			return
		}
	}
}

// killGroup takes most of a session at one stroke. It reports false if c's pid
// is another's by now, which it can be only once the session is empty.
func (c *child) killGroup() bool {
	c.reaper.mu.Lock()
	defer c.reaper.mu.Unlock()
	if !c.alive() && syscall.Kill(c.pid, 0) == nil {
		return false
	}
	_ = syscall.Kill(-c.pid, syscall.SIGKILL) // the group may be empty
	return true
}

// sweep kills the members of a session that are not yet in killed. It reports
// whether any may have forked since the processes were listed.
func sweep(session int, killed map[int]bool) (again bool) {
	entries, _ := os.ReadDir("/proc") // if root has unmounted it, only the group can be found
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || killed[pid] {
			continue
		}
		switch sid, err := unix.Getsid(pid); {
		case errors.Is(err, unix.ESRCH):
			again = true
		case err == nil && sid == session:
			killMember(pid, session)
			killed[pid], again = true, true
		}
	}
	return again
}

// killMember looks again once it has a handle, which cannot come to mean another process.
func killMember(pid, session int) {
	p, _ := os.FindProcess(pid) // it does not fail on Linux
	defer p.Release()           //nolint:errcheck // nor does this
	if sid, err := unix.Getsid(pid); err == nil && sid == session {
		_ = p.Kill() // it may have exited
	}
}
