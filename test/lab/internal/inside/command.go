package inside

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/test/lab/internal/wire"
)

// statusCannotRun is what a shell gives for a command that it cannot start.
const statusCannotRun = 126

// command is a running job and init's ends of its streams.
type command struct {
	pid     int
	stdin   *os.File
	outputs map[wire.Kind]*os.File
}

// runCommand returns once the job has ended and all of its output is sent.
func runCommand(job *wire.Job, control, input *wire.Conn) (int, error) {
	c, err := start(job)
	if err != nil {
		return statusCannotRun, control.Send(wire.Message{Kind: wire.Stderr, Data: fmt.Appendln(nil, "lab:", err)})
	}
	go c.obey(control)
	go c.feed(input)
	var ended atomic.Bool
	var streams errgroup.Group
	for kind, file := range c.outputs {
		streams.Go(func() error { return control.Stream(kind, output{file, &ended}) })
	}
	status, err := reapUntil(c.pid)
	if err != nil {
		return 0, err
	}
	ended.Store(true)
	for _, file := range c.outputs {
		expire(file)
	}
	return status, streams.Wait()
}

func start(job *wire.Job) (*command, error) {
	cmd := &exec.Cmd{
		Path:        job.Path,
		Args:        job.Args,
		Dir:         job.Dir,
		Env:         append(job.Env, "TMPDIR="+tempDir),
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if job.Terminal != nil {
		return startOnTerminal(cmd, job.Terminal)
	}
	var r, w [3]*os.File
	for i := range 3 {
		var err error
		if r[i], w[i], err = os.Pipe(); err != nil {
			return nil, err
		}
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = r[0], w[1], w[2]
	if err := errors.Join(cmd.Start(), r[0].Close(), w[1].Close(), w[2].Close()); err != nil {
		return nil, err
	}
	return &command{cmd.Process.Pid, w[0], map[wire.Kind]*os.File{wire.Stdout: r[1], wire.Stderr: r[2]}}, nil
}

func startOnTerminal(cmd *exec.Cmd, size *pty.Winsize) (*command, error) {
	terminal, err := pty.StartWithSize(cmd, size)
	if err != nil {
		return nil, err
	}
	// When the shell ends, the kernel leaves the terminal open to the jobs it started.
	// A copy that does not block can be given a deadline.
	defer terminal.Close()
	fd, err := unix.FcntlInt(terminal.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, err
	}
	master := os.NewFile(uintptr(fd), "terminal")
	return &command{cmd.Process.Pid, master, map[wire.Kind]*os.File{wire.Stdout: master}}, nil
}

// obey passes on signals and sizes. Either fails only once the command has ended.
func (c *command) obey(control *wire.Conn) {
	for m, err := control.Receive(); err == nil; m, err = control.Receive() {
		switch m.Kind {
		case wire.Signal:
			_ = unix.Kill(-c.pid, m.Signal)
		case wire.Resize:
			c.resize(m.Size)
		}
	}
}

// resize avoids File.Fd, which would make the terminal block again.
func (c *command) resize(size *pty.Winsize) {
	if raw, err := c.stdin.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Cols})
		})
	}
}

func (c *command) feed(input *wire.Conn) {
	for m, err := input.Receive(); err == nil; m, err = input.Receive() {
		if m.Kind == wire.StdinEnd {
			c.stdin.Close()
		} else if _, err := c.stdin.Write(m.Data); err != nil {
			return
		}
	}
}

// reapUntil does init's duty to orphans until pid ends, and returns its status as
// a shell would. It then kills whatever else runs in the machine, which might
// hold the output open.
func reapUntil(pid int) (int, error) {
	for {
		var status unix.WaitStatus
		got, err := unix.Wait4(-1, &status, 0, nil)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return 0, fmt.Errorf("wait for the command: %w", err)
		}
		if got != pid {
			continue
		}
		_ = unix.Kill(-1, unix.SIGKILL) // fails if nothing is left
		if status.Signaled() {
			return 128 + int(status.Signal()), nil
		}
		return status.ExitStatus(), nil
	}
}

// output is a stream that, once the command has ended, ends with a second of
// silence: a process that is stuck in the kernel never closes it.
type output struct {
	file  *os.File
	ended *atomic.Bool
}

func (o output) Read(p []byte) (int, error) {
	if o.ended.Load() {
		expire(o.file)
	}
	return o.file.Read(p)
}

func expire(file *os.File) {
	_ = file.SetReadDeadline(time.Now().Add(time.Second)) // fails only if it is closed
}
