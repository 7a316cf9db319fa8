package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/osthread"
	"agentenv/test/lab/internal/wire"
)

// grace is how long a command has to end after a signal.
const grace = 10 * time.Second

// session is one job in one machine. Its goroutines end with the program, as one
// may be stuck on the standard input or output.
type session struct {
	*machine
	job     *wire.Job
	started chan struct{} // closed once init has the job
	ended   chan outcome
}

type outcome struct {
	status int
	err    error
}

// emulate runs job in a new machine.
func emulate(opts options, job *wire.Job) (int, error) {
	assets, err := loadAssets()
	if err != nil {
		return statusFailed, err
	}
	job.Modules, job.Release = assets.Modules, assets.Release
	status := statusFailed
	err = osthread.Run(func() error {
		m, err := boot(opts, assets)
		if err != nil {
			return err
		}
		s := &session{m, job, make(chan struct{}), make(chan outcome, 1)}
		go func() { s.ended <- s.relay() }()
		go s.nudge()
		result := s.supervise(opts.timeout)
		if errors.Is(result.err, errFrozen) {
			result.err = fmt.Errorf("%w; %s", result.err, m.describeProcessor())
		}
		status, err = result.status, errors.Join(result.err, m.stop.Run())
		if err != nil {
			return fmt.Errorf("%w; the console ends:\n%s", err, &m.console)
		}
		return nil
	})
	return status, err
}

// relay hands over the job and copies its output, until its status comes.
func (s *session) relay() outcome {
	for {
		m, err := s.control.Receive()
		if err != nil {
			return outcome{statusFailed, fmt.Errorf("the machine stopped without the command's status: %w", err)}
		}
		switch m.Kind {
		case wire.Ready:
			s.job.Now = time.Now()
			err = s.control.Send(wire.Message{Kind: wire.Start, Job: s.job})
			close(s.started)
		case wire.Stdout:
			_, err = os.Stdout.Write(m.Data)
		case wire.Stderr:
			_, err = os.Stderr.Write(m.Data)
		case wire.Status:
			return outcome{status: m.Status}
		}
		if errors.Is(err, unix.EPIPE) && m.Kind != wire.Ready {
			return outcome{status: 128 + int(unix.SIGPIPE)}
		} else if err != nil {
			return outcome{statusFailed, err}
		}
	}
}

// feed sends the standard input. A command gets none from a terminal: reading it
// would take the caller's keys, and stop a lab that runs in the background. If a
// port fails, relay reports it.
func (s *session) feed() {
	if s.job.Terminal != nil || terminalSize() == nil {
		_ = s.input.Stream(wire.Stdin, os.Stdin)
	}
	_ = s.input.Send(wire.Message{Kind: wire.StdinEnd})
}

// supervise waits for the job's end, whatever brings it about.
func (s *session) supervise(timeout time.Duration) (result outcome) {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGWINCH)
	signal.Ignore(unix.SIGPIPE)
	var deadline <-chan time.Time
	if s.job.Terminal != nil {
		restore, err := makeRaw()
		if err != nil {
			return outcome{statusFailed, err}
		}
		defer func() { result.err = errors.Join(result.err, restore()) }()
	} else if timeout > 0 {
		deadline = time.After(timeout)
	}
	go s.feed()
	var giveUp <-chan time.Time
	for {
		select {
		case ended := <-s.ended:
			return ended
		case err := <-s.died:
			return outcome{statusFailed, fmt.Errorf("the machine stopped without the command's status: %w", err)}
		case <-deadline:
			return outcome{statusTimeout, fmt.Errorf("timed out after %v", timeout)}
		case <-giveUp:
			result.err = fmt.Errorf("the command did not end within %v of the signal", grace)
			return result
		case sig := <-signals:
			if sig == unix.SIGWINCH {
				s.resize()
				continue
			}
			result.status = 128 + int(sig.(syscall.Signal))
			if giveUp != nil || !s.tell(wire.Message{Kind: wire.Signal, Signal: sig.(syscall.Signal)}) {
				return result // it is the second signal, or the command has not begun
			}
			giveUp = time.After(grace)
		}
	}
}

func (s *session) resize() {
	if size := terminalSize(); size != nil && s.job.Terminal != nil {
		s.tell(wire.Message{Kind: wire.Resize, Size: size})
	}
}

// tell reports whether init was there to be told.
func (s *session) tell(m wire.Message) bool {
	select {
	case <-s.started:
		return s.control.Send(m) == nil
	default:
		return false
	}
}
