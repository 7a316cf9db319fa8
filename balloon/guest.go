package balloon

import (
	"time"

	"agentenv/internal/hostmem"
)

const (
	// A guest is at work if its VMM uses more than a busyShare-th of a CPU, or it grows by busyGrowth in a tick.
	busyShare  = 10
	busyGrowth = 1 << 20

	// worthReclaiming is a few times what the guest dirties by being asked.
	worthReclaiming = 8 << 20

	// drainTime is how long a guest goes on reporting after it was asked. Its dirty pages are clean by then too.
	drainTime = 40 * time.Second
)

// guest is what the controller knows of a Guest. After it has worked, it goes through:
//
//	idle ──▶ its disk is trimmed ──▶ reclaimed, if it has grown ──▶ at rest: paged out, and its memory file trimmed
type guest struct {
	Guest
	job *pending

	seen, worked    time.Time
	cpu             time.Duration
	private, least  int64 // bytes; least is since the start or the last reclaim
	asked, trimmed  time.Time
	dirty           bool // it had pages that it could not yet drop
	diskUsed        bool // since it was trimmed
	resting         bool
	fileUsed, grown bool // since its memory file was trimmed
}

func newGuest(vm Guest) *guest {
	now := time.Now()
	p, _ := vm.Footprint() // a VMM that has gone is soon off the list
	return &guest{Guest: vm, seen: now, worked: now, trimmed: now, cpu: p.CPU, private: p.Written, least: p.Written, diskUsed: true, fileUsed: true}
}

func (g *guest) observe(now time.Time) {
	p, err := g.Footprint()
	if err != nil {
		return
	}
	if g.atWork(p, max(now.Sub(g.seen), tick)) {
		g.worked, g.diskUsed, g.fileUsed, g.resting = now, true, true, false
	}
	g.seen, g.cpu, g.private, g.least = now, p.CPU, p.Written, min(g.least, p.Written)
	g.grown = g.grown || g.growth(g.private)
}

// atWork allows for what a guest does because it was asked to.
func (g *guest) atWork(p hostmem.Process, passed time.Duration) bool {
	cpu, grew := p.CPU-g.cpu, p.Written-g.private >= busyGrowth
	switch sinceAsked := g.seen.Sub(g.asked); {
	case g.job != nil && g.job.woke || sinceAsked < 0:
		return false
	case sinceAsked < drainTime:
		return cpu > passed/2 || grew && g.growth(p.Written)
	}
	return cpu > passed/busyShare || grew
}

// stirred returns a check of whether the guest has gone back to work, for a job that may wait long for its turn.
func (g *guest) stirred() func() bool {
	since, cpu, private := g.seen, g.cpu, g.private
	return func() bool {
		p, err := g.Footprint()
		return err != nil || p.Written-private >= busyGrowth || p.CPU-cpu > max(time.Since(since), tick)/busyShare
	}
}

func (g *guest) growth(private int64) bool { return private-g.least >= worthReclaiming }

// hasSpare reports whether asking is likely to bring more than it costs.
func (g *guest) hasSpare() bool { return g.dirty || g.growth(g.private) }

// draining lasts until the guest has been looked at with no allowance.
func (g *guest) draining(now time.Time) bool { return now.Sub(g.asked) < drainTime+2*tick }
