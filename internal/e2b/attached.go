package e2b

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// Size is a terminal's.
type Size struct{ Cols, Rows int }

// Program is a process to start. It has no time limit.
type Program struct {
	Argv []string
	Env  map[string]string
	Dir  string
	// Stdin gives it a pipe for input, rather than the null device.
	Stdin bool
	// Terminal, if set, stands for all three of its pipes.
	Terminal *Size
}

// Attached is a process that has started, and its output. Its other methods may
// be called while Wait runs.
type Attached struct {
	user     User
	pid      uint32
	terminal bool
	events   io.ReadCloser
}

// ErrCutOff means that a process's stream ended before the process did.
var ErrCutOff = errors.New("the connection to the sandbox was cut: it may have been paused or deleted")

// Launch starts p. The caller must Wait, or end ctx, which leaves the process running.
func (u User) Launch(ctx context.Context, p Program) (*Attached, error) {
	request := startRequest(p)
	frame := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(request))), request...)
	events, err := u.stream(ctx, http.MethodPost, "/process.Process/Start", "application/connect+proto", bytes.NewReader(frame))
	if err != nil {
		return nil, err
	}
	a := &Attached{user: u, terminal: p.Terminal != nil, events: events}
	first, err := a.next()
	if err == nil && first.pid < 2 { // kill gives -0 and -1 other meanings
		err = errors.New("the sandbox did not say which process it started")
	}
	if err != nil {
		events.Close()
		return nil, err
	}
	a.pid = first.pid
	return a, nil
}

func (a *Attached) next() (attachedEvent, error) {
	payload, last, err := a.nextFrame()
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, syscall.ECONNRESET):
		return attachedEvent{}, ErrCutOff
	case err != nil:
		return attachedEvent{}, err
	case last: // it is JSON in any stream, and nobody reads this far unless it has an error
		var trailer struct{ Error struct{ Message string } }
		_ = json.Unmarshal(payload, &trailer)
		return attachedEvent{}, fmt.Errorf("%.1000s", cmp.Or(trailer.Error.Message, "the sandbox did not say how the process ended"))
	}
	return parseEvent(payload)
}

func (a *Attached) nextFrame() (payload []byte, last bool, err error) {
	var head [5]byte
	if _, err := io.ReadFull(a.events, head[:]); err != nil {
		return nil, false, err
	}
	size := binary.BigEndian.Uint32(head[1:])
	if size > maxReply {
		return nil, false, fmt.Errorf("the sandbox sent a message of %d bytes, which is too long", size)
	}
	payload = make([]byte, size)
	_, err = io.ReadFull(a.events, payload)
	return payload, head[0]&2 != 0, err
}

// Wait copies the output until the process ends, and returns its status as a
// shell would: 128 and the number, if a signal ended it.
func (a *Attached) Wait(stdout, stderr io.Writer) (int, error) {
	defer a.events.Close()
	for {
		event, err := a.next()
		if err != nil {
			return 0, err
		}
		if err := errors.Join(put(stdout, event.stdout), put(stdout, event.pty), put(stderr, event.stderr)); err != nil {
			return 0, err
		}
		if event.ended {
			return event.status, nil
		}
	}
}

func put(w io.Writer, data []byte) (err error) {
	if len(data) > 0 {
		_, err = w.Write(data)
	}
	return err
}

// linuxSignals is how envd words signals 1 and up. This machine's own numbers and words may differ.
var linuxSignals = []string{
	"hangup", "interrupt", "quit", "illegal instruction", "trace/breakpoint trap", "aborted", "bus error",
	"floating point exception", "killed", "user defined signal 1", "segmentation fault", "user defined signal 2",
	"broken pipe", "alarm clock", "terminated", "stack fault", "child exited", "continued", "stopped (signal)",
	"stopped", "stopped (tty input)", "stopped (tty output)", "urgent I/O condition", "CPU time limit exceeded",
	"file size limit exceeded", "virtual timer expired", "profiling timer expired", "window changed",
	"I/O possible", "power failure", "bad system call",
}

func shellStatus(code int, status string) int {
	if code >= 0 {
		return min(code, 255)
	}
	name := strings.TrimSuffix(strings.TrimPrefix(status, "signal: "), " (core dumped)")
	if i := slices.Index(linuxSignals, name); i >= 0 {
		return 128 + i + 1
	}
	if number, err := strconv.ParseUint(strings.TrimPrefix(name, "signal "), 10, 7); err == nil {
		return 128 + int(number)
	}
	return 255
}

func (a *Attached) call(ctx context.Context, method string, request message) error {
	_, err := a.user.post(ctx, "/process.Process/"+method, "application/proto", request)
	return err
}

// Send waits until the process has taken data as input. It returns
// io.ErrClosedPipe if the process has ended or has closed its input.
func (a *Attached) Send(ctx context.Context, data []byte) error {
	return closedInput(a.call(ctx, "SendInput", inputRequest(a.pid, a.terminal, data)))
}

// EndInput tells the process that there is no more, and fails as Send does.
func (a *Attached) EndInput(ctx context.Context) error {
	if a.terminal { // the first Ctrl-D may only finish a line
		return a.Send(ctx, []byte{4, 4})
	}
	return closedInput(a.call(ctx, "CloseStdin", about(a.pid)))
}

func closedInput(err error) error {
	if status := Status(err); status == http.StatusNotFound || status == http.StatusInternalServerError {
		return io.ErrClosedPipe
	}
	return err
}

// Resize changes the size of the process's terminal.
func (a *Attached) Resize(ctx context.Context, size Size) error {
	return a.call(ctx, "Update", resizeRequest(a.pid, size))
}

// Signal sends a signal, such as INT, to the process's group. The protocol's own
// call has only TERM and KILL, and spares the process's children.
func (a *Attached) Signal(ctx context.Context, name string) error {
	kill, err := a.user.envd.As("root").Launch(ctx, Program{Argv: []string{"/bin/sh", "-c", fmt.Sprintf("kill -%s -%d", name, a.pid)}, Dir: "/"})
	if err != nil {
		return err
	}
	_, err = kill.Wait(io.Discard, io.Discard) // it fails if the group has gone, which is as good
	return err
}
