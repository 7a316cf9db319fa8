package process

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"agentenv/envd/identity"
	"agentenv/envd/proto/processpb"
	"agentenv/envd/wire"
)

// stdio is a process's pipes, or its terminal.
type stdio struct {
	// theirs become descriptors 0, 1 and 2 of the process.
	theirs  [3]*os.File
	outputs []output
	// At most one of stdin and terminal is set.
	stdin, terminal *os.File
	// turn is held for the whole of a write, so that two inputs do not interleave.
	turn chan struct{}
}

// openStdio returns what req asks for. It belongs to user, who could not
// otherwise open /dev/stdout.
func openStdio(req *processpb.StartRequest, user *identity.User) (*stdio, error) {
	s := &stdio{turn: make(chan struct{}, 1)}
	var err error
	if req.Pty != nil {
		err = s.openTerminal(req.Pty.Size, user)
	} else {
		err = s.openPipes(req.Stdin == nil || *req.Stdin, user)
	}
	if err != nil {
		s.abandon()
		return nil, err
	}
	return s, nil
}

func (s *stdio) openPipes(withStdin bool, user *identity.User) (err error) {
	const readEnd, writeEnd = 0, 1
	if withStdin {
		s.stdin, s.theirs[0], err = pipe(writeEnd, user)
	} else {
		s.theirs[0], err = os.Open(os.DevNull)
	}
	if err != nil {
		return err
	}
	s.outputs = []output{{stream: stdout}, {stream: stderr}}
	for i := range s.outputs {
		if s.outputs[i].file, s.theirs[i+1], err = pipe(readEnd, user); err != nil {
			return err
		}
	}
	return nil
}

// pipe makes only our end non-blocking, which os.Pipe cannot.
func pipe(ourEnd int, user *identity.User) (ours, theirs *os.File, err error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		return nil, nil, os.NewSyscallError("pipe", err)
	}
	err = errors.Join(unix.SetNonblock(fds[ourEnd], true), unix.Fchown(fds[0], int(user.UID), int(user.GID)))
	return os.NewFile(uintptr(fds[ourEnd]), "pipe"), os.NewFile(uintptr(fds[1-ourEnd]), "pipe"), err
}

// openTerminal keeps the master non-blocking, so that deadlines work on it.
func (s *stdio) openTerminal(size *processpb.PTY_Size, user *identity.User) error {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master, err := unix.Open("/dev/ptmx", flags|unix.O_NONBLOCK, 0)
	if err != nil {
		return fmt.Errorf("open /dev/ptmx: %w", err)
	}
	s.terminal = os.NewFile(uintptr(master), "terminal")
	s.outputs = []output{{s.terminal, pty}}
	if err := unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0); err != nil {
		return os.NewSyscallError("TIOCSPTLCK", err)
	}
	peer, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, flags)
	if errno != 0 {
		return os.NewSyscallError("TIOCGPTPEER", errno)
	}
	slave := os.NewFile(peer, "terminal")
	s.theirs = [3]*os.File{slave, slave, slave}
	modes, err := unix.IoctlGetTermios(master, unix.TCGETS)
	if err != nil {
		return os.NewSyscallError("TCGETS", err)
	}
	modes.Iflag |= unix.IUTF8
	if err := errors.Join(unix.IoctlSetTermios(master, unix.TCSETS, modes), slave.Chown(int(user.UID), -1)); err != nil {
		return err
	}
	if size == nil {
		size = &processpb.PTY_Size{Cols: 80, Rows: 24}
	}
	return s.resize(size)
}

func (s *stdio) resize(size *processpb.PTY_Size) error {
	if s.terminal == nil {
		return wire.Errorf(connect.CodeInternal, "the process has no terminal")
	}
	if max(size.Cols, size.Rows) > math.MaxUint16 {
		return wire.Errorf(connect.CodeInvalidArgument, "a terminal of %d by %d is too large", size.Cols, size.Rows)
	}
	raw, err := s.terminal.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) {
		err = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Col: uint16(size.Cols), Row: uint16(size.Rows)})
	})
	return errors.Join(closed, err)
}

// started lets go of the process's ends of its pipes. A terminal's stays open
// for now, or a process that closed it and opened /dev/tty would look finished.
func (s *stdio) started() {
	if s.terminal == nil {
		s.closeTheirs()
	}
}

// The methods that close rely on os.File's Close being safe on nil, and twice.

func (s *stdio) closeTheirs() {
	for _, f := range s.theirs {
		f.Close()
	}
}

func (s *stdio) closeStdin() { s.stdin.Close() }

// abandon closes the stdio of a process that did not start.
func (s *stdio) abandon() {
	s.closeTheirs()
	s.closeStdin()
	for _, out := range s.outputs {
		out.file.Close()
	}
}

// discardRest closes the outputs of a process that is over, once its children have.
func (s *stdio) discardRest() {
	s.closeTheirs()
	var readers sync.WaitGroup
	for _, out := range s.outputs {
		readers.Go(out.discard)
	}
	readers.Wait()
}

// write waits until the process has taken all of input, or ctx ends.
func (s *stdio) write(ctx context.Context, input *processpb.ProcessInput) error {
	var to *os.File
	var data []byte
	switch in := input.GetInput().(type) {
	case *processpb.ProcessInput_Stdin:
		if to, data = s.stdin, in.Stdin; to == nil {
			return wire.Errorf(connect.CodeInternal, "the process has no stdin: it has a terminal, or was started without")
		}
	case *processpb.ProcessInput_Pty:
		if to, data = s.terminal, in.Pty; to == nil {
			return wire.Errorf(connect.CodeInternal, "the process has no terminal")
		}
	default:
		return wire.Errorf(connect.CodeInvalidArgument, "input must be stdin or pty")
	}
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	return writeUntil(ctx, to, data)
}

func writeUntil(ctx context.Context, to *os.File, data []byte) error {
	// Setting a deadline fails only on a closed file, and then so does the write.
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = to.SetWriteDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	_, err := to.Write(data)
	if !stop() {
		<-interrupted
		_ = to.SetWriteDeadline(time.Time{})
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return ctx.Err()
	case err != nil:
		return wire.Errorf(connect.CodeInternal, "the process's input is closed: %w", err)
	}
	return nil
}
