package images

import (
	"context"
	"slices"
	"sync"
	"time"

	"agentenv/snapshot"
)

// State is how far an image has come.
type State string

// The states. An image can be used a little before it is Ready, which means durable.
const (
	Converting State = "converting"
	Ready      State = "ready"
	Failed     State = "error"
)

// Status is an image as it is now.
type Status struct {
	Stored
	State State
	Err   error
}

// Progress is how many of the image's stored bytes have been read, and of how many.
func (s Status) Progress() (done, size int64) {
	for _, layer := range s.Layers {
		done, size = done+layer.Done, size+layer.Size
	}
	return done, size
}

// Conversion is an image on its way to being a disk, shared by all who asked for it.
type Conversion struct {
	request Request
	ctx     context.Context
	cancel  context.CancelCauseFunc
	done    chan struct{} // closed once snap and err are set
	snap    *snapshot.Snapshot
	err     error
	unclaim func() // lets other nodes have their turn

	mu     sync.Mutex
	holds  int // snap is held until there are none
	status Status
	ended  time.Time
}

// newConversion returns one that has the hold of whoever runs it.
func newConversion(ctx context.Context, r Request, at time.Time) *Conversion {
	c := &Conversion{request: r, done: make(chan struct{}), holds: 1}
	c.status = Status{State: Converting, Stored: Stored{Name: r.Name, DiskMB: r.DiskMB, CreatedAt: at, Uploaded: r.Upload != ""}}
	c.ctx, c.cancel = context.WithCancelCause(ctx)
	return c
}

// finished stands for a stored image, and takes over the hold on snap.
func finished(snap *snapshot.Snapshot, stored Stored) *Conversion {
	c := &Conversion{done: make(chan struct{}), holds: 1, status: Status{Stored: stored, State: Ready}}
	c.deliver(snap, nil)
	return c
}

func (c *Conversion) hold() *Conversion {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.holds++
	return c
}

// Release says that the caller no longer waits. The conversion goes on.
func (c *Conversion) Release() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.holds--; c.holds == 0 {
		c.snap.Release()
	}
}

func (c *Conversion) deliver(snap *snapshot.Snapshot, err error) {
	c.snap, c.err = snap, err
	close(c.done)
}

func (c *Conversion) usable() bool {
	select {
	case <-c.done:
		return c.err == nil
	default:
		return false
	}
}

func (c *Conversion) update(change func(*Status)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.status)
}

// end needs Library.mu, which guards ended.
func (c *Conversion) end(err error) {
	c.cancel(nil)
	c.ended = time.Now()
	c.update(func(s *Status) {
		if s.State, s.Err = Ready, err; err != nil {
			s.State = Failed
		}
	})
}

func (c *Conversion) expired() bool { return time.Since(c.ended) > failureRetention }

// Status says how far it has come.
func (c *Conversion) Status() Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	status := c.status
	status.Layers = slices.Clone(status.Layers)
	return status
}

// Done is closed when Wait would return at once.
func (c *Conversion) Done() <-chan struct{} { return c.done }

// Wait holds the image's disk, whose defaults are those of its sandboxes.
func (c *Conversion) Wait(ctx context.Context) (*snapshot.Snapshot, error) {
	select {
	case <-c.done:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if c.err != nil {
		return nil, c.err
	}
	return c.snap.Hold(), nil
}
