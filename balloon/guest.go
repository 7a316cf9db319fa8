package balloon

import "time"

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
	cpu, private := p.CPU, p.Written
	// What it does because it was asked to is not work.
	ours := g.job != nil && g.job.woke || g.seen.Sub(g.asked) < drainTime
	if private-g.private >= busyGrowth && (!ours || g.growth(private)) || !ours && cpu-g.cpu > max(now.Sub(g.seen), tick)/busyShare {
		g.worked, g.diskUsed, g.fileUsed, g.resting = now, true, true, false
	}
	g.seen, g.cpu, g.private, g.least = now, cpu, private, min(g.least, private)
	g.grown = g.grown || g.growth(private)
}

func (g *guest) growth(private int64) bool { return private-g.least >= worthReclaiming }

// hasSpare reports whether asking is likely to bring more than it costs.
func (g *guest) hasSpare() bool { return g.dirty || g.growth(g.private) }

func (g *guest) draining(now time.Time) bool { return now.Sub(g.asked) < drainTime }
