package balloon

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"time"
)

const (
	// With roomy or more of the host's memory available a guest may be idle for Config.After. That
	// falls in step to leastIdle at tight, and stays there for pressedFor after a stall or a squeeze.
	roomy, tight = 0.5, 0.15
	leastIdle    = 2 * tick
	pressedFor   = 30 * time.Second

	// trimEvery is how often the disk of a guest that is never idle is trimmed.
	trimEvery = 30 * time.Second
)

// patience is how long a guest is left idle with its caches. An agent's sandbox is
// idle while its model thinks, and would then have to read them again.
func (c *Controller) patience(now time.Time) time.Duration {
	least := min(leastIdle, c.cfg.After)
	room := min(max((c.host.available()-tight)/(roomy-tight), 0), 1)
	// With plenty available, a stall only means that the host's own cache is turning over.
	if now.Sub(c.squeezed) < pressedFor || now.Sub(c.stalled) < pressedFor && room < 1 {
		return least
	}
	return least + time.Duration(room*float64(c.cfg.After-least))
}

// look starts the jobs that are due, and says when to look again.
func (c *Controller) look() time.Duration {
	c.muster()
	now, next := time.Now(), slowTick
	patience := c.patience(now)
	for _, g := range c.guests {
		g.observe(now)
		if !g.resting || g.job != nil {
			next = tick
		}
		idle := now.Sub(g.worked)
		// On a crowded host a guest can be at work and still get little of a CPU.
		ripe := c.cfg.After > 0 && idle >= patience && !g.draining(now) && (g.hasSpare() || !g.resting) && !c.host.waiting(g.PID())
		switch {
		case g.job != nil || g.Held():
		case ripe && g.hasSpare():
			c.reclaim(g, false)
		case ripe:
			c.rest(g)
		case g.diskUsed && (idle >= leastIdle || now.Sub(g.trimmed) >= trimEvery):
			c.trimDisk(g)
		}
	}
	c.trimFiles()
	return next
}

// squeeze starts all that can bring memory back, largest first, and returns every job under way.
func (c *Controller) squeeze() (jobs []*pending) {
	c.muster()
	now := time.Now()
	for _, g := range c.guests {
		g.observe(now)
	}
	for _, g := range slices.SortedFunc(maps.Values(c.guests), func(a, b *guest) int { return cmp.Compare(b.private-b.least, a.private-a.least) }) {
		switch {
		case g.job != nil || g.Held():
		case g.hasSpare() && !g.draining(now):
			c.reclaim(g, true)
		case !g.resting && now.Sub(g.worked) >= leastIdle && !g.draining(now):
			c.rest(g)
		case g.diskUsed:
			c.trimDisk(g)
		}
		if g.job != nil {
			jobs = append(jobs, g.job)
		}
	}
	return jobs
}

func (c *Controller) trimDisk(g *guest) {
	g.diskUsed, g.trimmed = false, time.Now()
	c.launch(g, func(context.Context) func() {
		count(stepDisk, g, g.TrimDisk())
		return func() {}
	})
}

// reclaim asks a guest once. One that fails or refuses is asked again only when it has grown again.
func (c *Controller) reclaim(g *guest, evenIfBusy bool) {
	size, stirred := g.private, g.stirred()
	launch := c.launch
	if evenIfBusy {
		launch = c.launchUrgent
	}
	launch(g, func(ctx context.Context) func() {
		if !evenIfBusy && stirred() {
			return func() { g.worked = time.Now() }
		}
		done, err := g.Reclaim(ctx)
		count(stepGuest, g, errors.Join(err, g.TrimDisk()))
		droppedBytes.Add(float64(min(max(done.Dropped, 0), size)))
		return func() {
			g.asked, g.least, g.resting = time.Now(), g.private, false
			g.dirty = !g.dirty && done.Dirty >= worthReclaiming
		}
	})
	g.job.woke = true
}

func (c *Controller) rest(g *guest) {
	g.resting, g.diskUsed = true, false
	stirred := g.stirred()
	c.launch(g, func(ctx context.Context) func() {
		if stirred() {
			return func() { g.worked, g.resting, g.diskUsed = time.Now(), false, true }
		}
		count(stepRest, g, errors.Join(g.TrimDisk(), c.host.pageOut(ctx, g.Guest, c.cfg.Swap)))
		return func() {}
	})
}

// trimFiles trims the memory files whose guests are all at rest. While one is at work, a
// cached page may yet save it a read, and the kernel takes such pages first if it must.
func (c *Controller) trimFiles() {
	type file struct {
		through           *guest
		busy, used, grown bool
	}
	files := map[string]file{}
	for _, g := range c.guests {
		f := files[g.MemoryFile()]
		files[g.MemoryFile()] = file{g, f.busy || !g.resting || g.job != nil, f.used || g.fileUsed, f.grown || g.grown}
	}
	for _, g := range c.guests {
		if !files[g.MemoryFile()].busy {
			g.fileUsed, g.grown = false, false
		}
	}
	for _, f := range files {
		if f.used && !f.busy {
			c.launch(f.through, func(context.Context) func() {
				count(stepFile, f.through, f.through.TrimMemory(f.grown))
				return func() {}
			})
		}
	}
}

func count(step string, g *guest, err error) {
	select {
	case <-g.Done():
		return
	default:
	}
	if err == nil {
		steps.WithLabelValues(step, "ok").Inc()
		return
	}
	steps.WithLabelValues(step, "failed").Inc()
	slog.Debug("could not take memory back", "step", step, "pid", g.PID(), "error", err)
}
