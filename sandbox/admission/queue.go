package admission

import (
	"context"
	"fmt"
	"slices"
	"time"

	"agentenv/sandbox/machine"
	"agentenv/vmm"
)

// settleTime is how long after its start a guest is still expected to grow by its allowance.
const settleTime = 2 * time.Second

// Allowance is what a guest is taken to need for its first command.
func Allowance(shape vmm.Shape) int64 { return 32<<20 + shape.MemoryBytes()/64 }

type promise struct {
	until time.Time
	bytes int64
}

// waiter is a start or a capture. Whoever takes it out of its queue sends its outcome.
type waiter struct {
	bytes   int64
	since   time.Time
	outcome chan error
}

func newWaiter(bytes int64) *waiter { return &waiter{bytes, time.Now(), make(chan error, 1)} }

// Serve lets starts wait for memory. Until then one that does not fit fails at
// once, so that a node which cannot resume all that it had still comes up.
func (c *Controller) Serve() { c.setServing(true) }

// StopServing undoes Serve, also for the starts that are waiting.
func (c *Controller) StopServing() { c.setServing(false) }

func (c *Controller) setServing(serving bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.serving = serving
	c.admitWaiters()
}

// drift is the most that can have been taken since the last reading.
func (c *Controller) drift() int64 { return int64(min(time.Since(c.at).Seconds()*c.growth, 1<<60)) }

// surplus is what would be left above a level if all that was promised were taken.
func (s state) surplus(l Level) int64 {
	return s.Available - s.promised - s.staging - s.unread - s.line(l)
}

// captureRoom reaches into the reserve, since a pause is how memory is won back.
func (s state) captureRoom() int64 { return s.Obtainable - s.staging - s.unread - s.reserve/2 }

// CaptureFits reports whether the last reading left room for a capture of this size.
func (c *Controller) CaptureFits(bytes int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return bytes <= c.captureRoom()
}

// Roomy reports whether the node is a reserve away from reclaiming.
func (c *Controller) Roomy() bool {
	roomy := func(trustReading bool) bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return len(c.starts) == 0 && (trustReading && c.surplus(None) >= 0 || c.surplus(None) >= c.drift())
	}
	return roomy(false) || roomy(c.measure() == nil)
}

// Free is what starts may take before one has to wait. While the last reading leaves no doubt that it is over enough, it takes no other.
func (c *Controller) Free(enough int64) int64 {
	free := func() (bytes, doubt int64) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(c.starts) > 0 {
			return 0, 0
		}
		return max(0, c.surplus(Queueing)), c.drift()
	}
	bytes, doubt := free()
	if bytes-doubt < enough && c.measure() == nil { // the watcher reports a failure to read
		bytes, _ = free()
	}
	return bytes
}

// Admit waits until a guest of this shape fits. While the last reading leaves no doubt, it takes no other.
func (c *Controller) Admit(ctx context.Context, shape vmm.Shape) (started func(), err error) {
	bytes := Allowance(shape)
	c.mu.Lock()
	if len(c.starts) == 0 && c.surplus(Queueing)-bytes >= c.drift() {
		c.promised += bytes
		c.mu.Unlock()
	} else if err := c.wait(ctx, &c.starts, bytes, "start"); err != nil {
		return nil, err
	}
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.settling = append(c.settling, promise{time.Now().Add(settleTime), bytes})
	}, nil
}

// AdmitCapture waits, for as long as ctx lasts, until a capture of this size fits.
func (c *Controller) AdmitCapture(ctx context.Context, bytes int64) (copied func(), err error) {
	c.mu.Lock()
	if c.captureRoom()-bytes >= c.drift()+c.reserve {
		c.staging += bytes
		c.mu.Unlock()
	} else if err := c.wait(ctx, &c.captures, bytes, "capture"); err != nil {
		return nil, err
	} else {
		c.poke() // guests may have to be held for it
	}
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.staging, c.captured = c.staging-bytes, time.Now()
		c.unread += bytes
	}, nil
}

// wait joins a queue. It needs mu, and releases it.
func (c *Controller) wait(ctx context.Context, queue *[]*waiter, bytes int64, kind string) (err error) {
	w := newWaiter(bytes)
	*queue = append(*queue, w)
	c.mu.Unlock()
	if _ = c.measure(); len(w.outcome) > 0 { // the watcher reports a failure to read
		return counted(kind, <-w.outcome)
	}
	c.poke()
	queued.WithLabelValues(kind).Inc()
	defer func() {
		queued.WithLabelValues(kind).Dec()
		waits.WithLabelValues(kind).Observe(time.Since(w.since).Seconds())
	}()
	select {
	case err := <-w.outcome:
		return counted(kind, err)
	case <-ctx.Done():
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.Index(*queue, w)
	if i < 0 {
		return counted(kind, <-w.outcome)
	}
	*queue = slices.Delete(*queue, i, i+1)
	c.poke()
	if queue == &c.captures && ctx.Err() == context.DeadlineExceeded {
		return counted(kind, c.refuseCapture(w))
	}
	return context.Cause(ctx)
}

func counted(kind string, refusal error) error {
	if refusal != nil {
		refusals.WithLabelValues(kind).Inc()
	}
	return refusal
}

// settle forgets the promises that a reading taken at a time has shown the truth of. It needs mu.
func (c *Controller) settle(at time.Time) {
	for len(c.settling) > 0 && !c.settling[0].until.After(at) {
		c.promised -= c.settling[0].bytes
		c.settling = c.settling[1:]
	}
}

// admitWaiters gives an outcome to each waiter that can have one. It needs mu.
func (c *Controller) admitWaiters() {
	c.captures = slices.DeleteFunc(c.captures, func(w *waiter) bool {
		switch {
		case w.bytes <= c.captureRoom():
			c.staging += w.bytes
			w.outcome <- nil
		case 2*w.bytes > c.Total+c.Obtainable-c.Available: // the guest and its copy could not both fit in an empty node
			w.outcome <- c.refuseCapture(w)
		default:
			return false
		}
		return true
	})
	for len(c.starts) > 0 && c.starts[0].bytes <= c.surplus(Queueing) && !c.starts[0].since.After(c.at) {
		c.promised += c.starts[0].bytes
		c.starts[0].outcome <- nil
		c.starts = c.starts[1:]
	}
	// One that waits only for its turn in a burst is not refused: the node has room.
	if len(c.starts) > 0 && c.lacks(c.starts[0]) {
		c.starts = slices.DeleteFunc(c.starts, func(w *waiter) bool {
			late := !c.serving || time.Since(w.since) >= c.cfg.QueueTimeout
			if late {
				w.outcome <- fmt.Errorf("%w: %d MiB are available after a wait of %v, and a start needs %d; try again later, or end some sandboxes",
					machine.ErrNoMemory, mebibytes(c.Available), time.Since(w.since).Round(time.Second), mebibytes(c.line(Queueing)+w.bytes))
			}
			return late
		})
	}
}

// lacks reports whether a start would not fit even if no promise were taken up.
func (s state) lacks(w *waiter) bool { return s.Available-s.line(Queueing) < w.bytes }

func (c *Controller) refuseCapture(w *waiter) error {
	return fmt.Errorf("%w: capturing the sandbox takes up to %d MiB until that is durable, and %d can be had",
		machine.ErrNoMemory, mebibytes(w.bytes), mebibytes(c.captureRoom()))
}
