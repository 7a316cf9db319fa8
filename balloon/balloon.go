// Package balloon takes back the memory that idle guests hold and do not use.
//
// A guest's kernel reports large free blocks by itself. The controller finds the
// guests that are idle, from the host and without waking them, and goes after the
// rest: their caches and small free blocks, and the host's second copies.
//
// Invariants:
//   - No guest's memory is ever limited, so none waits for the controller.
//   - A guest is woken only if it has grown since it started or was last reclaimed.
//   - Nothing here takes a lock that a capture needs, or calls a VMM.
//   - With no guest there is no timer.
//
// One goroutine owns all state. Jobs run beside it, one for a guest at a time.
package balloon

import (
	"context"
	"runtime"
	"sync"
	"time"

	"agentenv/envd/api"
	"agentenv/internal/hostmem"
	"agentenv/internal/sleep"
)

const (
	// Guests are looked at each tick, or each slowTick while all of them are at rest.
	tick     = 2 * time.Second
	slowTick = 10 * time.Second

	// slotTime is how long a job counts against the bound, so that a slow guest cannot hold up others.
	slotTime   = 5 * time.Second
	jobTimeout = time.Minute

	// squeezeTime bounds Squeeze, and reportTime is how long a guest takes to begin reporting.
	squeezeTime = 10 * time.Second
	reportTime  = 2500 * time.Millisecond
)

// Guest is a running VM. It must be comparable, and its methods may be called at any time.
type Guest interface {
	PID() int
	Done() <-chan struct{}
	// Footprint is what its VMM uses, found without waking it.
	Footprint() (hostmem.Process, error)
	// Held reports whether its VMM has been stopped for a while.
	Held() bool
	// Reclaim has the guest free its caches and report its free pages.
	Reclaim(context.Context) (api.Reclaimed, error)
	// TrimDisk frees what the host has cached of the guest's own disk.
	TrimDisk() error
	// MemoryFile is the same for guests that share their clean pages.
	MemoryFile() string
	// TrimMemory frees what that file's guests do not need of it. worked says that they have done more than start.
	TrimMemory(worked bool) error
}

// Config says what to reclaim from, and when.
type Config struct {
	Guests func() []Guest
	// Joined has a value whenever Guests has grown.
	Joined <-chan struct{}
	// After is how long a guest must be idle on a host with memory to spare.
	// If it is zero, only Squeeze reclaims.
	After time.Duration
	// Swap is where idle guests may be paged out to.
	Swap Swap
}

// host is all that the controller learns from the kernel or does through it.
type host interface {
	// waiting reports whether a process wants a CPU or a disk just now.
	waiting(pid int) bool
	// available is the share of memory that can be had without swapping.
	available() float64
	pageOut(ctx context.Context, g Guest, to Swap) error
	// watchStalls sends whenever the kernel is having to reclaim, until ctx ends.
	watchStalls(ctx context.Context, stalls chan<- struct{})
}

// Controller is safe for concurrent use.
type Controller struct {
	cfg      Config
	host     host
	ctx      context.Context
	stop     context.CancelFunc
	running  sync.WaitGroup
	slots    chan struct{}
	urgent   chan struct{}          // the slots of a squeeze, which must not wait behind routine jobs
	finished chan func()            // what a job has learnt, for the owner to note
	squeezes chan chan<- []*pending // answered with the jobs to wait for
	stalls   chan struct{}

	guests            map[Guest]*guest
	stalled, squeezed time.Time // last
}

// pending is a job.
type pending struct {
	done chan struct{}
	woke bool // it asks the guest itself
}

// Start returns a running controller.
func Start(cfg Config) (*Controller, error) {
	meter, err := hostmem.Open()
	if err != nil {
		return nil, err
	}
	return start(cfg, linux{meter}, max(1, runtime.NumCPU()/4)), nil
}

func start(cfg Config, h host, jobs int) *Controller {
	c := &Controller{
		cfg: cfg, host: h, guests: map[Guest]*guest{}, slots: make(chan struct{}, jobs), urgent: make(chan struct{}, jobs),
		finished: make(chan func()), squeezes: make(chan chan<- []*pending), stalls: make(chan struct{}, 1),
	}
	c.ctx, c.stop = context.WithCancel(context.Background())
	c.running.Go(c.run)
	c.running.Go(func() { h.watchStalls(c.ctx, c.stalls) })
	return c
}

// Close waits for the jobs, which it cuts short.
func (c *Controller) Close() {
	c.stop()
	c.running.Wait()
}

func (c *Controller) run() {
	timer := time.NewTimer(0)
	defer timer.Stop()
	due := time.Now() // zero while the timer is stopped
	lookWithin := func(d time.Duration) {
		if at := time.Now().Add(d); len(c.guests) > 0 && (due.IsZero() || at.Before(due)) {
			due = at
			timer.Reset(d)
		}
	}
	for {
		select {
		case <-c.ctx.Done():
			return
		case note := <-c.finished:
			note()
		case <-c.cfg.Joined:
			c.muster()
			lookWithin(tick)
		case <-c.stalls:
			c.stalled = time.Now()
			lookWithin(tick)
		case jobs := <-c.squeezes:
			c.squeezed = time.Now()
			jobs <- c.squeeze()
			lookWithin(tick)
		case <-timer.C:
			due = time.Time{}
			lookWithin(c.look())
		}
	}
}

// muster brings the table of guests up to date.
func (c *Controller) muster() {
	present := make(map[Guest]*guest, len(c.guests))
	for _, vm := range c.cfg.Guests() {
		if present[vm] = c.guests[vm]; present[vm] == nil {
			present[vm] = newGuest(vm)
		}
	}
	c.guests = present
}

// launch runs a job for g once there is a slot. The job returns what to note of it.
func (c *Controller) launch(g *guest, job func(context.Context) (note func())) {
	c.launchIn(c.slots, g, job)
}

func (c *Controller) launchUrgent(g *guest, job func(context.Context) (note func())) {
	c.launchIn(c.urgent, g, job)
}

func (c *Controller) launchIn(slots chan struct{}, g *guest, job func(context.Context) (note func())) {
	p := &pending{done: make(chan struct{})}
	g.job = p
	c.running.Go(func() {
		defer close(p.done)
		select {
		case slots <- struct{}{}:
		case <-c.ctx.Done():
			return
		}
		free := sync.OnceFunc(func() { <-slots })
		overdue := time.AfterFunc(slotTime, free)
		ctx, cancel := context.WithTimeout(c.ctx, jobTimeout)
		note := job(ctx)
		cancel()
		overdue.Stop()
		free()
		select {
		case c.finished <- func() { g.job = nil; note() }:
		case <-c.ctx.Done():
		}
	})
}

// Squeeze reclaims from every guest that has grown, idle or not, and returns once the
// first and largest part of that memory is back. The rest follows within a minute.
func (c *Controller) Squeeze(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, squeezeTime)
	defer cancel()
	defer context.AfterFunc(c.ctx, cancel)()
	answer := make(chan []*pending, 1)
	select {
	case c.squeezes <- answer:
	case <-ctx.Done():
		return
	}
	squeezes.Inc()
	woken := false
	for _, p := range <-answer {
		select {
		case <-p.done:
			woken = woken || p.woke
		case <-ctx.Done():
			return
		}
	}
	if woken {
		sleep.For(ctx, reportTime)
	}
}
