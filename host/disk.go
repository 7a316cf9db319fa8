package host

import (
	"context"
	"fmt"
	"path/filepath"

	"golang.org/x/sys/unix"

	"agentenv/host/internal/files"
)

const (
	gib         = 1 << 30
	leastDisk   = 2 * gib
	advisedDisk = 20 * gib
)

// filesystemOf describes where a directory is, or would be made.
func filesystemOf(path string) (dir string, st unix.Statfs_t, err error) {
	dir = filepath.Clean(path)
	for !files.Exists(dir) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
	}
	err = unix.Statfs(dir, &st)
	return dir, st, err
}

func (m *machine) checkHome(_ context.Context, o Options) Finding {
	const fix = "remount it, or set AENV_HOME to a directory on another disk"
	switch dir, st, err := filesystemOf(o.Home); {
	case err != nil:
		return problem(Warn, "check that disk", "cannot examine %s: %v", dir, err)
	case st.Flags&unix.ST_RDONLY != 0:
		return problem(Fail, fix, "%s is read-only", dir)
	case st.Flags&unix.ST_NOEXEC != 0 && o.VMM != VMMQEMU && m.kvm() == nil:
		level := Warn // QEMU steps in
		if o.VMM == VMMFirecracker {
			level = Fail
		}
		return problem(level, fix, "%s is mounted noexec, and Firecracker is run from there", dir)
	case st.Type == unix.TMPFS_MAGIC:
		return problem(Warn, "set AENV_HOME to a directory on a disk", "%s is in memory, so paused sandboxes would not outlast a reboot", dir)
	}
	return fine("%s", o.Home)
}

func checkDisk(_ context.Context, o Options) Finding {
	const fix = "free some space, or set AENV_HOME to a directory on a larger disk"
	dir, st, err := filesystemOf(o.Home)
	if err != nil {
		return problem(Warn, "check that disk", "cannot measure %s: %v", dir, err)
	}
	free := st.Bavail * uint64(st.Frsize)
	detail := fmt.Sprintf("%.1f GiB in %s", float64(free)/gib, dir)
	switch {
	case free < leastDisk:
		return problem(Fail, fix, "only %s", detail)
	case free < advisedDisk:
		return problem(Warn, fix, "only %s, which snapshots fill quickly", detail)
	}
	return fine("%s", detail)
}
