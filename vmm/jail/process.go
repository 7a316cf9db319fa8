package jail

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/vmm"
)

// outputLimit is how much of the end of a VMM's output, the guest's console
// included, is kept.
const outputLimit = 2048

// crashLine matches the lines that say why and where a kernel died.
var crashLine = regexp.MustCompile(`(Kernel panic - |BUG: |Oops: |RIP: 0010:)[^\n]{0,200}\n`)

const maxCrashLines = 6

// Process is a running VMM.
type Process struct {
	cmd      *exec.Cmd
	name     string
	timeline vmm.Timeline
	done     chan struct{}

	control struct {
		sync.Mutex
		io.Closer
		ended bool
	}

	output struct {
		sync.Mutex
		tail  []byte
		crash []string // kept apart, since the trace after them pushes them out of tail
	}
}

// watch owns cmd until it exits. Waiting for the end of its output first costs
// no thread, where waiting for the process would cost one for each VM.
func watch(cmd *exec.Cmd, name string, output *os.File, born time.Time) *Process {
	p := &Process{cmd: cmd, name: name, timeline: vmm.Timeline{Born: born}, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		defer output.Close()
		defer p.closeControl()
		buf := make([]byte, outputLimit)
		for {
			n, err := output.Read(buf)
			p.keep(buf[:n])
			if err != nil {
				_ = cmd.Wait() // Explain reports the status
				return
			}
		}
	}()
	return p
}

func (p *Process) keep(b []byte) {
	p.output.Lock()
	defer p.output.Unlock()
	all := append(p.output.tail, b...)
	for _, match := range crashLine.FindAll(all, -1) {
		if line := string(bytes.TrimSpace(match)); len(p.output.crash) < maxCrashLines && !slices.Contains(p.output.crash, line) {
			p.output.crash = append(p.output.crash, line)
		}
	}
	p.output.tail = all[:copy(all, all[max(0, len(all)-outputLimit):])]
}

// PID is the VMM's process id on the host.
func (p *Process) PID() int { return p.cmd.Process.Pid }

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
	_ = p.cmd.Process.Kill() // fails only if it has exited
}

// Done is closed once the VMM has exited.
func (p *Process) Done() <-chan struct{} { return p.done }

// Explain adds the VMM's fate and last output to err.
func (p *Process) Explain(err error) error {
	fate := "is running"
	select {
	case <-p.done:
		fate = fmt.Sprintf("ended (%s)", p.cmd.ProcessState)
	case <-time.After(100 * time.Millisecond): // a dying VMM drops its socket before it is reaped
	}
	p.output.Lock()
	defer p.output.Unlock()
	if len(p.output.crash) > 0 {
		return fmt.Errorf("%w; %s %s after the guest said %q", err, p.name, fate, strings.Join(p.output.crash, "; "))
	}
	return fmt.Errorf("%w; %s %s, last output %q", err, p.name, fate, bytes.TrimSpace(p.output.tail))
}

// Abandon explains why a VMM could not be started, and returns once it has gone.
func (p *Process) Abandon(err error) error {
	err = p.Explain(err)
	p.Kill()
	<-p.done
	return err
}

// ReadStaged reads a file of at most limit bytes that the VMM wrote, and does
// not trust the VMM about what kind of file it is.
func ReadStaged(path string, limit int64) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if st, err := f.Stat(); err != nil || !st.Mode().IsRegular() || st.Size() == 0 || st.Size() > limit {
		return nil, fmt.Errorf("%s is not a regular file of 1 to %d bytes", path, limit)
	}
	return io.ReadAll(io.LimitReader(f, limit))
}
