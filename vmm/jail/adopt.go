package jail

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"agentenv/internal/cgroup"
	"agentenv/vmm"
)

// pidFile says which process to look at. The VMM could change it, so it proves nothing.
const pidFile = "pid"

// ErrNoGuest is for Adopt's greet to return if the VMM was never given one.
var ErrNoGuest = errors.New("it had not been given its guest")

func recordPID(dir string, pid int) error {
	f, err := os.OpenFile(filepath.Join(dir, pidFile), os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	_, err = f.WriteString(strconv.Itoa(pid))
	return errors.Join(err, f.Close())
}

// Adopt takes over the VMM that an earlier server started for site, and has greet make the
// first call to it. After an error that is not vmm.ErrGone, the VMM is as it was.
func Adopt(site vmm.Site, name string, greet func(*Process) error) error {
	p, err := attach(site.Dir, name)
	if errors.Is(err, vmm.ErrGone) {
		return leftConsole(site.Dir).explain(err, name+" ended while no server ran")
	} else if err != nil {
		return fmt.Errorf("adopt %s: %w", name, err)
	}
	switch err := greet(p); {
	case err == nil:
		return nil
	case errors.Is(err, ErrNoGuest):
		return p.Abandon(fmt.Errorf("%w: %w", vmm.ErrGone, err))
	case p.isEnding():
		return p.Explain(vmm.ErrGone)
	default:
		err = p.Explain(fmt.Errorf("adopt %s: %w", name, err))
		p.handle.close()
		<-p.done
		return err
	}
}

func attach(dir, name string) (*Process, error) {
	h, err := find(dir)
	if err != nil {
		return nil, err
	}
	p := &Process{name: name, handle: h}
	if err = p.takeStreams(); err == nil {
		p.group, err = cgroup.Of(h.pid)
	}
	if err == nil {
		err = h.signal(unix.SIGCONT)
	}
	if err != nil {
		defer h.close()
		p.leash.Close()
		p.console.file.Close()
		if same, unknown := runsIn(h.pid, dir); !same && unknown == nil {
			err = vmm.ErrGone
		}
		return nil, err
	}
	p.watch(h.overhear)
	return p, nil
}

func find(dir string) (*handle, error) {
	text, err := ReadStaged(filepath.Join(dir, pidFile), 16)
	if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM) {
		return nil, err
	}
	pid, _ := strconv.Atoi(string(text)) // with no record it is 0, which no process has
	// The handle is taken before the look, so that it cannot be of a later process with the id.
	h, err := openHandle(pid)
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return nil, vmm.ErrGone
	} else if err != nil {
		return nil, err
	}
	same, err := runsIn(pid, dir)
	if same {
		return h, nil
	}
	if h.close(); err == nil {
		err = vmm.ErrGone
	}
	return nil, err
}

// runsIn reports whether the process is jailed with dir as its stage.
func runsIn(pid int, dir string) (bool, error) {
	want, err := os.Stat(dir)
	if err != nil {
		return false, err
	}
	got, err := os.Stat(stageOf(pid))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) || errors.Is(err, unix.ENOTDIR) {
		return false, nil
	}
	return err == nil && os.SameFile(got, want), err
}

func stageOf(pid int) string { return fmt.Sprintf("/proc/%d/root%s", pid, Stage) }

// takeStreams gets what Start kept of the VMM's input and output.
func (p *Process) takeStreams() (err error) {
	if p.leash, err = os.OpenFile(fmt.Sprintf("/proc/%d/fd/0", p.PID()), os.O_WRONLY|unix.O_NONBLOCK, 0); err != nil {
		return err
	}
	return p.handle.use(func(pidfd int) error {
		fd, err := unix.PidfdGetfd(pidfd, 1, 0)
		if err == nil {
			p.console.file = os.NewFile(uintptr(fd), consoleFile)
		}
		return os.NewSyscallError("pidfd_getfd", err)
	})
}
