package jail

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/cgroup"
	"agentenv/vmm"
)

// Process is a running VMM.
type Process struct {
	name     string
	handle   *handle
	group    *cgroup.Group
	leash    *os.File // the other end of its input
	console  console
	timeline vmm.Timeline

	done chan struct{}
	fate string // is set before done is closed

	control struct {
		sync.Mutex
		io.Closer
		ended bool
	}
}

// newLeash makes a VMM's input, on which nothing is ever sent.
func newLeash() (input, leash *os.File, err error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, nil, os.NewSyscallError("pipe2", err)
	}
	return os.NewFile(uintptr(ends[0]), "input"), os.NewFile(uintptr(ends[1]), "leash"), nil
}

// continueOnHangup has the kernel send pid SIGCONT whenever input loses its last writer, so that a server
// that dies leaves no guest held. A parent-death signal would not serve one that has been adopted.
func continueOnHangup(input *os.File, pid int) error {
	_, ownErr := unix.FcntlInt(input.Fd(), unix.F_SETOWN, pid)
	_, signalErr := unix.FcntlInt(input.Fd(), unix.F_SETSIG, int(unix.SIGCONT))
	_, flagsErr := unix.FcntlInt(input.Fd(), unix.F_SETFL, unix.O_ASYNC|unix.O_NONBLOCK)
	return os.NewSyscallError("fcntl", errors.Join(ownErr, signalErr, flagsErr))
}

// watch owns what p holds until it exits, or its handle is closed.
func (p *Process) watch(status func() (unix.WaitStatus, bool)) {
	p.done = make(chan struct{})
	go func() {
		defer close(p.done)
		p.console.follow()
		if p.handle.await() == nil {
			p.fate = describeExit(status())
			if p.group.Release() {
				p.fate += " at the hands of the host's OOM killer"
			}
		}
		p.closeControl()
		p.console.close()
		p.leash.Close()
		p.handle.close()
	}()
}

// PID is the VMM's process id on the host.
func (p *Process) PID() int { return p.handle.pid }

// Timeline says when the steps of its start began.
func (p *Process) Timeline() vmm.Timeline { return p.timeline }

// MarkLoading says that the VMM is now being given its guest.
func (p *Process) MarkLoading() { p.timeline.Loading = time.Now() }

// CloseAtExit has the VMM's control connection closed when it exits, in place of an earlier one.
func (p *Process) CloseAtExit(c io.Closer) {
	p.control.Lock()
	defer p.control.Unlock()
	if p.control.Closer = c; p.control.ended {
		c.Close()
	}
}

func (p *Process) closeControl() {
	p.control.Lock()
	defer p.control.Unlock()
	if p.control.ended = true; p.control.Closer != nil {
		p.control.Close()
	}
}

// Kill ends the VMM without waiting for it.
func (p *Process) Kill() {
	_ = p.handle.signal(unix.SIGKILL) // fails only if it has exited
}

// Done is closed once the VMM has exited.
func (p *Process) Done() <-chan struct{} { return p.done }

// isEnding waits a little, since a dying VMM drops its socket before it has gone.
func (p *Process) isEnding() bool {
	select {
	case <-p.done:
		return true
	case <-time.After(100 * time.Millisecond):
		return false
	}
}

// Explain adds the VMM's fate and last output to err.
func (p *Process) Explain(err error) error {
	if p.isEnding() {
		return p.console.explain(err, p.name+" "+p.fate)
	}
	return p.console.explain(err, p.name+" is running")
}

// Abandon explains why a VMM could not be started, and returns once it has gone.
func (p *Process) Abandon(err error) error {
	err = p.Explain(err)
	p.Kill()
	<-p.done
	return err
}
