package process

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// Enclosure is the cgroup that commands start in. It stays open, and so
// works whatever users mount. With a nil one they start in envd's own.
type Enclosure struct{ dir, events int }

// OpenEnclosure opens a cgroup that has the memory controller.
func OpenEnclosure(path string) (*Enclosure, error) {
	dir, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	events, err := unix.Openat(dir, "memory.events", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, errors.Join(&os.PathError{Op: "open", Path: filepath.Join(path, "memory.events"), Err: err}, unix.Close(dir))
	}
	return &Enclosure{dir, events}, nil
}

// start goes without the cgroup if root has removed it, or made it one that takes no process.
func (e *Enclosure) start(r *reaper, path string, argv []string, attr *syscall.ProcAttr) (*child, error) {
	if e != nil {
		attr.Sys.UseCgroupFD, attr.Sys.CgroupFD = true, e.dir
		c, err := r.start(path, argv, attr)
		if errno, _ := errors.AsType[syscall.Errno](err); errno != unix.ENOENT && errno != unix.ENODEV && errno != unix.EBUSY && errno != unix.EOPNOTSUPP {
			return c, err
		}
		attr.Sys.UseCgroupFD = false
	}
	return r.start(path, argv, attr)
}

// kills counts the processes in it that the OOM killer has taken.
func (e *Enclosure) kills() int {
	if e == nil {
		return 0
	}
	var buf [256]byte
	n, _ := unix.Pread(e.events, buf[:], 0) // a cgroup that was removed has none
	_, rest, _ := bytes.Cut(buf[:max(0, n)], []byte("\noom_kill "))
	number, _, _ := bytes.Cut(rest, []byte("\n"))
	kills, _ := strconv.Atoi(string(number))
	return kills
}
