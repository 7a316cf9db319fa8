// Package wire is what the lab and its init say to each other. Both are the same
// binary, so messages are plain gob, over virtio serial ports.
//
// The init opens each port with a Ready message. On ControlPort it is then given
// a Job, sends the command's output and Beats, and ends with its Status. Input has a port
// of its own, so that a command that reads none still gets its signals. So have Nudges,
// which pile up while a machine is frozen.
package wire

import (
	"encoding/gob"
	"io"
	"sync"
	"syscall"
	"time"

	"github.com/creack/pty"
)

// The names of the machine's devices.
const (
	ControlPort = "control"
	InputPort   = "input"
	NudgePort   = "nudge"
	HostTag     = "host"
)

// InitVar is set by the kernel's command line, to tell the binary that it is init.
const InitVar = "AENV_LAB_INIT"

// Job is a command and the world it runs in.
type Job struct {
	Path string
	Args []string
	Env  []string
	Dir  string
	// Terminal is the size of the command's terminal, or nil if it has none.
	Terminal *pty.Winsize
	// Modules is the host's directory of modules for the kernel named Release.
	Modules, Release string
	Now              time.Time
}

// Kind says what a Message is, and so which of its fields is set.
type Kind int

// The kinds of message.
const (
	Ready Kind = iota
	Start
	Signal
	Resize
	Stdin
	StdinEnd
	Stdout
	Stderr
	Status
	Beat
	Nudge
)

// BeatEvery is how often the init says that its machine still runs.
const BeatEvery = 2 * time.Second

// Message is one thing said.
type Message struct {
	Kind   Kind
	Job    *Job
	Signal syscall.Signal
	Size   *pty.Winsize
	Data   []byte
	Status int
}

// Conn is one end of a port. Many goroutines may send, and one may receive.
type Conn struct {
	decoder *gob.Decoder
	out     struct {
		sync.Mutex
		*gob.Encoder
	}
}

// NewConn speaks over port.
func NewConn(port io.ReadWriter) *Conn {
	c := &Conn{decoder: gob.NewDecoder(port)}
	c.out.Encoder = gob.NewEncoder(port)
	return c
}

// Send sends a message.
func (c *Conn) Send(m Message) error {
	c.out.Lock()
	defer c.out.Unlock()
	return c.out.Encode(m)
}

// Receive waits for the next message.
func (c *Conn) Receive() (m Message, err error) {
	err = c.decoder.Decode(&m)
	return m, err
}

// Stream sends what r yields as messages of one kind, until r fails or ends.
func (c *Conn) Stream(kind Kind, r io.Reader) error {
	buf := make([]byte, 32<<10)
	for {
		n, readErr := r.Read(buf)
		if n > 0 {
			if err := c.Send(Message{Kind: kind, Data: buf[:n]}); err != nil {
				return err
			}
		}
		if readErr != nil {
			return nil //nolint:nilerr // a terminal ends with EIO, and an abandoned pipe with a timeout
		}
	}
}
