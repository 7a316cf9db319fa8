// Package admission keeps a node inside its memory, by measuring it. As less is
// left, the node reclaims, queues starts, pauses idle sandboxes, holds the
// guests that are growing, and at last kills the one that grew most.
//
// Invariants:
//   - The watcher waits for no guest, VMM or operation. Whatever may be slow
//     runs beside it.
//   - A guest that is held is let go within maxHold, or is killed.
//   - Starts are admitted in the order that they came.
//   - With no guest and nothing waiting, nothing runs.
//
// Controller.mu is the only lock, and is never held across I/O.
package admission

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"time"

	"agentenv/internal/hostmem"
)

var (
	// ErrKilled begins the cause that a guest is ended with.
	ErrKilled = errors.New("the node ran out of memory")
	// ErrNotIdle means that a sandbox was not paused, since it is in use after all.
	ErrNotIdle = errors.New("the sandbox is not idle")
)

// Guest is a running machine. No method waits.
type Guest interface {
	Footprint() (hostmem.Process, error)
	Traffic() int64
	InUse() (open bool, dialled time.Time)
	Hold() bool
	Held() bool
	LetGo()
	End(cause error)
	Done() <-chan struct{}
}

// A Pause pauses one sandbox unless it has been used after since, and returns once its memory is free.
type Pause func(ctx context.Context, since time.Time) error

// Config is the node that a Controller looks after.
type Config struct {
	Read func() (hostmem.Reading, error)
	// Notices has a value when the kernel is reclaiming, and Joined when Guests has grown.
	Notices, Joined <-chan struct{}
	Guests          func() []Guest
	// Pausable gives those of Guests that a request would resume.
	Pausable func() map[Guest]Pause
	// Reclaim takes back what costs no one anything.
	Reclaim func(context.Context)
	// Staged is the memory that captures hold until they are durable. It may be nil.
	Staged func() int64
	// Reserve is the unit of the levels, in bytes. Zero follows the node's size.
	Reserve int64
	// QueueTimeout is how long a start waits for memory.
	QueueTimeout time.Duration
}

// Level is how short of memory a node is.
type Level int

// The levels begin when less is left than 4, 3, 2 and 1 times the reserve.
const (
	None Level = iota
	Reclaiming
	Queueing
	Pausing
	Critical
)

func (l Level) String() string {
	return [...]string{"none", "reclaiming", "queueing", "pausing", "critical"}[l]
}

// state is a reading, and what is still to come out of it.
type state struct {
	hostmem.Reading
	at       time.Time
	reserve  int64
	promised int64 // to guests that have yet to grow
	staging  int64 // to captures under way
	unread   int64 // to those that have ended since, which it may or may not show
}

// line is what is left when a level begins.
func (s state) line(l Level) int64 { return int64(Critical+1-l) * s.reserve }

func (s state) level() Level {
	if s.Obtainable-s.staging < s.line(Critical) {
		return Critical
	}
	l := Pausing
	for l > None && s.Available >= s.line(l) {
		l--
	}
	return l
}

// Controller is a machine.Gate, and the watcher behind it. It is safe for concurrent use.
type Controller struct {
	cfg Config
	// growth is the fastest that guests can take memory, in bytes a second.
	growth float64
	wake   chan struct{} // has the watcher look now

	mu sync.Mutex
	state
	settling []promise // oldest first
	starts   []*waiter // likewise
	captures []*waiter
	captured time.Time // when a capture last ended
	serving  bool
}

// New returns a controller that makes no start wait until Serve. Watch must be run.
func New(cfg Config) (*Controller, error) {
	// A core faults in well under 2 GiB a second, and many cores get in each other's way.
	c := &Controller{cfg: cfg, growth: float64(min(runtime.NumCPU(), 16)) * (2 << 30), wake: make(chan struct{}, 1)}
	return c, c.measure()
}

// measure takes a reading, and admits what that has room for.
func (c *Controller) measure() error {
	at := time.Now()
	reading, err := c.cfg.Read()
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && !at.Before(c.at) {
		c.Reading, c.at, c.reserve = reading, at, c.cfg.Reserve
		if !at.Before(c.captured) {
			c.unread = 0
		}
		if c.reserve == 0 {
			c.reserve = min(max(reading.Total/64, 64<<20), 4<<30)
		}
	}
	c.settle(at)
	c.admitWaiters()
	return err
}

// Status is a node's memory. Sizes are bytes.
type Status struct {
	hostmem.Reading
	Reserve int64
	Level   Level
	// Queued is how many starts and captures wait for memory.
	Queued int
}

// Status takes a new reading.
func (c *Controller) Status() Status {
	if err := c.measure(); err != nil {
		slog.Warn("could not measure the node's memory", "error", err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return Status{c.Reading, c.reserve, c.level(), len(c.starts) + len(c.captures)}
}

func (c *Controller) poke() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func mebibytes(bytes int64) int64 { return max(0, bytes) >> 20 }
