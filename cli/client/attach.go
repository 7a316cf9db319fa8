package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"agentenv/cli/internal/session"
	"agentenv/internal/e2b"
)

// run runs p to its end, joined to this process's input, output and signals.
func (c caller) run(id string, p process) error {
	if err := checkText(append(p.argv, p.workdir)...); err != nil {
		return err
	}
	guest, leave, err := c.enter(id)
	if err != nil {
		return err
	}
	defer leave()
	a := attachment{caller: c, tty: p.tty, signals: make(chan os.Signal, 4), resized: make(chan os.Signal, 1)}
	defer a.listen()()

	// Once the process has started, a signal is for it, and no longer ends the stream.
	ctx, cancel := context.WithCancel(context.WithoutCancel(c.ctx))
	defer cancel()
	started := context.AfterFunc(c.ctx, cancel)
	if a.process, err = guest.As(p.user).Launch(ctx, p.program(a.size())); err != nil {
		return err
	}
	if !started() {
		a.signal("KILL")
		return c.ctx.Err()
	}
	return a.attend(ctx, p.stdin)
}

// attachment is a guest's process, joined to this one.
type attachment struct {
	caller
	process          *e2b.Attached
	tty              bool
	signals, resized chan os.Signal
}

func (a attachment) listen() (stop func()) {
	for _, s := range []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT} {
		if !signal.Ignored(s) { // as under nohup
			signal.Notify(a.signals, s)
		}
	}
	if a.tty {
		signal.Notify(a.resized, syscall.SIGWINCH)
	}
	return func() {
		signal.Stop(a.signals)
		signal.Stop(a.resized)
	}
}

// errLeft is the user's wish to be rid of a terminal.
var errLeft = errors.New("left the sandbox")

// attend returns when the process has ended, or this one must. It waits for no
// goroutine, since nothing interrupts a read of standard input or a write to a full pipe.
func (a attachment) attend(ctx context.Context, withInput bool) error {
	input := a.cmd.InOrStdin()
	ended, failed := make(chan error, 1), make(chan error, 4)
	restore := func() {}
	if keyboard := terminalOf(input); keyboard != nil && a.tty && withInput {
		var err error
		if restore, err = makeRaw(keyboard); err != nil {
			a.signal("HUP")
			return err
		}
		defer restore()
		input = readKeys(keyboard, func() { failed <- errLeft })
	}
	if withInput {
		go func() { failed <- feed(ctx, a.process, input) }()
	}
	go a.followSize(ctx)
	go func() {
		status, err := a.process.Wait(a.cmd.OutOrStdout(), a.cmd.ErrOrStderr())
		if err != nil {
			failed <- err
		} else {
			ended <- exitWith(status)
		}
	}()
	orphaned, err := a.supervise(ctx, ended, failed)
	restore()
	if orphaned != "" {
		a.signal(orphaned)
	}
	return err
}

// supervise passes signals on. If it gives up on the process, it names the signal to leave it with.
func (a attachment) supervise(ctx context.Context, ended, failed <-chan error) (parting string, err error) {
	for warned := false; ; {
		select {
		case err := <-ended:
			return "", err
		case err := <-failed:
			if err != nil {
				return "HUP", err
			}
		case received := <-a.signals:
			s := received.(syscall.Signal)
			if a.tty { // Ctrl-C arrives as a key, so this is the terminal's end
				return "HUP", exitWith(128 + int(s))
			}
			if warned {
				return "KILL", exitWith(128 + int(syscall.SIGKILL))
			}
			warned = true
			go func() { _ = a.process.Signal(ctx, strings.TrimPrefix(unix.SignalName(s), "SIG")) }() // the user can send another
		}
	}
}

func exitWith(status int) error {
	if status == 0 {
		return nil
	}
	return session.Exit{Status: status}
}

// signal is a last word to a process, which may be out of reach by now. The user need not wait for it.
func (a attachment) signal(name string) {
	ctx, cancel := a.afterwards()
	defer cancel()
	go func() {
		defer cancel()
		_ = a.process.Signal(ctx, name)
	}()
	select {
	case <-ctx.Done():
	case <-a.signals:
	}
}

func (a attachment) followSize(ctx context.Context) {
	for {
		select {
		case <-a.resized:
			_ = a.process.Resize(ctx, a.size()) // the stream reports a sandbox that has gone
		case <-ctx.Done():
			return
		}
	}
}

func (a attachment) size() e2b.Size {
	return terminalSize(a.cmd.OutOrStdout(), a.cmd.InOrStdin(), a.cmd.ErrOrStderr())
}

// feed gives a process all of input, or as much as it wants. After a failure it
// does not close the process's input, or a part would pass for the whole.
func feed(ctx context.Context, to *e2b.Attached, input io.Reader) (err error) {
	buf := make([]byte, 1<<20)
	for ended := false; err == nil && !ended; {
		n, readErr := input.Read(buf)
		// nohup leaves an input that cannot be read.
		if ended = errors.Is(readErr, io.EOF) || errors.Is(readErr, syscall.EBADF); readErr != nil && !ended {
			return readErr
		}
		if n > 0 {
			err = to.Send(ctx, buf[:n])
		}
	}
	if err == nil {
		err = to.EndInput(ctx)
	}
	if err != nil && !errors.Is(err, io.ErrClosedPipe) {
		return fmt.Errorf("send input: %w", plain(err))
	}
	return nil
}
