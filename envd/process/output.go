package process

import (
	"bytes"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/envd/proto/processpb"
)

const (
	// chunkSize is the default capacity of a pipe.
	chunkSize = 64 << 10
	// maxBuffered is the most that a pipe or terminal holds, unless root has raised pipe-max-size.
	maxBuffered = 1 << 20
)

// buffers are borrowed for one read, so a silent process holds none.
var buffers = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// stream is one of a process's kinds of output.
type stream byte

const (
	stdout stream = iota
	stderr
	pty
)

func (s stream) event(b []byte) *processpb.ProcessEvent {
	data := &processpb.ProcessEvent_DataEvent{}
	switch s {
	case stdout:
		data.Output = &processpb.ProcessEvent_DataEvent_Stdout{Stdout: b}
	case stderr:
		data.Output = &processpb.ProcessEvent_DataEvent_Stderr{Stderr: b}
	case pty:
		data.Output = &processpb.ProcessEvent_DataEvent_Pty{Pty: b}
	}
	return &processpb.ProcessEvent{Event: &processpb.ProcessEvent_Data{Data: data}}
}

// output is envd's end of stdout, stderr or a terminal.
type output struct {
	file   *os.File
	stream stream
}

// pump adds the output to a backlog up to its end, or up to where it was cut.
func (o output) pump(to *backlog) {
	raw, err := o.file.SyscallConn()
	if err != nil {
		return
	}
	var chunk []byte
	var readErr error
	read := func(fd uintptr) { chunk, readErr = readChunk(int(fd)) }
	for raw.Read(func(fd uintptr) bool { read(fd); return !errors.Is(readErr, unix.EAGAIN) }) == nil {
		if readErr != nil {
			return
		}
		to.add(o.stream, chunk)
	}
	// It was cut. What the process wrote before it exited is still in the
	// kernel; the bound is for a child that goes on writing.
	for left := maxBuffered; left > 0 && raw.Control(read) == nil && readErr == nil; left -= len(chunk) {
		to.add(o.stream, chunk)
	}
}

// readChunk returns some bytes or an error. It does not wait.
func readChunk(fd int) ([]byte, error) {
	buf := buffers.Get().(*[chunkSize]byte)
	defer buffers.Put(buf)
	for {
		switch n, err := unix.Read(fd, buf[:]); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return nil, err
		case n == 0:
			return nil, io.EOF
		default:
			return bytes.Clone(buf[:n]), nil
		}
	}
}

// cut makes pump return once it has passed on what is already written.
func (o output) cut() {
	_ = o.file.SetReadDeadline(time.Unix(1, 0)) // the file is open and pollable
}

// discard reads until the last writer has gone, so that a child that outlives
// its command is neither blocked nor killed by SIGPIPE.
func (o output) discard() {
	_ = o.file.SetReadDeadline(time.Time{}) // as in cut
	_, _ = io.Copy(io.Discard, o.file)      // a terminal ends with EIO
	o.file.Close()
}
