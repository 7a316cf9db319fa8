package jail

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// KillOrphans ends every jailed VMM whose Site.Dir lies on the filesystem mounted at staging, and
// waits for them. It leaves those for whose directory spare, which may be nil, is true. It
// needs no record of them, so it also finds one whose parent died in the act of starting it.
func KillOrphans(staging string, spare func(dir string) bool) error {
	var ours unix.Stat_t
	if err := unix.Stat(staging, &ours); err != nil {
		return err
	}
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return err
	}
	var errs []error
	var killed []*handle
	for _, e := range entries {
		pid, err := strconv.Atoi(e.Name())
		if err != nil {
			continue
		}
		// The handle is taken before the look, so that a reused pid is never signalled.
		h, err := openHandle(pid)
		if err != nil {
			continue // it has exited
		}
		if dir, jailed := siteOf(pid, ours.Dev); !jailed || spare != nil && spare(filepath.Join(staging, dir)) {
			h.close()
			continue
		}
		if err := h.signal(unix.SIGKILL); err != nil && !errors.Is(err, unix.ESRCH) {
			errs = append(errs, fmt.Errorf("kill orphaned VMM %d: %w", pid, err))
		}
		killed = append(killed, h)
	}
	for _, h := range killed {
		if len(errs) == 0 && errors.Join(h.file.SetReadDeadline(time.Now().Add(time.Minute)), h.await()) != nil {
			errs = append(errs, fmt.Errorf("orphaned VMM %d is still there a minute after SIGKILL", h.pid))
		}
		h.close()
	}
	return errors.Join(errs...)
}

var mountEscapes = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// siteOf finds the directory on dev that a process has as its stage, from that filesystem's root.
func siteOf(pid int, dev uint64) (dir string, jailed bool) {
	var st unix.Stat_t
	if unix.Stat(stageOf(pid), &st) != nil || st.Dev != dev {
		return "", false
	}
	mounts, _ := procfs.GetProcMounts(pid) // fails if it has exited
	for _, m := range mounts {
		if strings.HasSuffix(m.MountPoint, Stage) && m.MajorMinorVer == fmt.Sprintf("%d:%d", unix.Major(dev), unix.Minor(dev)) {
			return mountEscapes.Replace(m.Root), true
		}
	}
	return "", false
}
