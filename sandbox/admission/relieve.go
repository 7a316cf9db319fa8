package admission

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"agentenv/sandbox/machine"
)

const (
	reclaimTimeout = 30 * time.Second
	// Reclaiming wakes every guest, so a node that stays short rests in between: less if anything waits.
	reclaimRest       = 2 * time.Minute
	urgentReclaimRest = 15 * time.Second
	// reclaimLead is the start that reclaiming is given over pausing.
	reclaimLead = 2 * time.Second
)

const (
	// A guest is idle after idleTime with no connection, and with less than this of a core and of traffic.
	idleTime    = 5 * time.Second
	idleCPU     = 0.1
	idleTraffic = 4 << 10 // bytes a second

	maxPauses = 4
	// pauseRest follows a pause that failed.
	pauseRest = time.Minute
)

type reclaims struct {
	began   time.Time
	running atomic.Bool
	eased   bool // the node has been roomy since, so its pools may have filled
}

func (w *watcher) reclaim(ctx context.Context, d demand) {
	r, rest := &w.reclaims, reclaimRest
	r.eased = r.eased || w.seen.surplus(None) >= 0
	if w.level < Reclaiming && d.shortSince.IsZero() {
		return
	}
	if r.eased || !d.shortSince.IsZero() || w.level == Critical {
		rest = urgentReclaimRest
	}
	if w.now.Sub(r.began) < rest || r.running.Swap(true) {
		return
	}
	r.began, r.eased = w.now, false
	actions.WithLabelValues("reclaim").Inc()
	w.log(slog.LevelInfo, "reclaiming, since the node is short of memory", "availableMiB", mebibytes(w.seen.Available))
	w.helpers.Go(func() {
		defer r.running.Store(false)
		ctx, cancel := context.WithTimeout(ctx, reclaimTimeout)
		defer cancel()
		w.cfg.Reclaim(ctx)
	})
}

// activity tells an idle guest from one at work.
type activity struct {
	sampled time.Time
	cpu     time.Duration
	traffic int64
	active  time.Time // when it was last seen in use
	pausing bool
	failed  time.Time // when its pause last did
}

// sample follows a scan.
func (g *tracked) sample(now time.Time) {
	traffic, elapsed := g.Traffic(), now.Sub(g.sampled).Seconds()
	open, dialled := g.InUse()
	// An average over a long time could hide work that has just begun.
	if open || g.Held() || elapsed > idleTime.Seconds() ||
		(g.CPU-g.cpu).Seconds() > idleCPU*elapsed || float64(traffic-g.traffic) > idleTraffic*elapsed {
		g.active = now
	} else if dialled.After(g.active) {
		g.active = dialled
	}
	g.sampled, g.cpu, g.traffic = now, g.CPU, traffic
}

type pauses struct {
	sampled  time.Time
	pausable map[Guest]Pause
	running  []*pause
	ended    time.Time // when one last did
}

type pause struct {
	*tracked
	needs, frees int64
	outcome      chan error
}

// pauseIdle pauses idle sandboxes, the longest idle first, while the node is at
// that level or while reclaiming has not been enough for what waits.
func (w *watcher) pauseIdle(ctx context.Context, d demand) {
	p := &w.pauses
	finished := w.collectPauses()
	if w.scanned.at.Sub(p.sampled) >= tightScan && (w.level >= Queueing || d.waiting) {
		p.sampled, p.pausable = w.scanned.at, w.cfg.Pausable()
		for guest := range p.pausable {
			if g := w.guests[guest]; g != nil {
				g.sample(p.sampled)
			}
		}
	} else if !finished || w.now.Sub(p.sampled) > 2*tightScan {
		return // no choice would differ from the last
	}
	if w.reclaims.running.Load() && w.now.Sub(w.reclaims.began) < reclaimLead {
		return
	}
	short, room := w.seen.line(Pausing)-w.seen.Available, w.seen.captureRoom()
	if !d.shortSince.IsZero() && w.now.Sub(d.shortSince) >= patience {
		short = max(w.seen.line(Queueing)-w.seen.Available, 1)
	}
	for _, running := range p.running {
		short, room = short-running.frees, room-running.needs
	}
	for _, g := range w.idle() {
		if needs := machine.CaptureBytes(g.Process); short > 0 && needs <= room && len(p.running) < maxPauses {
			short, room = short-g.Private, room-needs
			w.startPause(ctx, &pause{g, needs, g.Private, make(chan error, 1)})
		}
	}
}

func (w *watcher) idle() (idle []*tracked) {
	for guest := range w.pauses.pausable {
		g := w.guests[guest]
		if g != nil && !g.pausing && !g.Held() && g.sampled.Sub(g.active) >= idleTime && w.now.Sub(g.failed) >= pauseRest {
			idle = append(idle, g)
		}
	}
	slices.SortFunc(idle, func(a, b *tracked) int {
		if order := a.active.Compare(b.active); order != 0 {
			return order
		}
		_, aDialled := a.InUse()
		_, bDialled := b.InUse()
		return aDialled.Compare(bDialled)
	})
	return idle
}

func (w *watcher) startPause(ctx context.Context, p *pause) {
	p.pausing = true
	w.pauses.running = append(w.pauses.running, p)
	do, since := w.pauses.pausable[p.Guest], p.active
	w.helpers.Go(func() {
		err := do(ctx, since)
		if err == nil {
			actions.WithLabelValues("pause").Inc()
		} else if !errors.Is(err, ErrNotIdle) {
			slog.Warn("could not pause an idle sandbox for its memory", "error", err)
		}
		_ = w.measure() // so that no more are paused for what this one has freed
		p.outcome <- err
		w.poke()
	})
}

// collectPauses reports whether any has ended since it was last called.
func (w *watcher) collectPauses() (ended bool) {
	w.pauses.running = slices.DeleteFunc(w.pauses.running, func(p *pause) bool {
		if len(p.outcome) == 0 {
			return false
		}
		err := <-p.outcome
		p.pausing, p.active, ended = false, w.now, true
		if err == nil {
			w.pauses.ended = w.now
		} else if !errors.Is(err, ErrNotIdle) {
			p.failed = w.now
		}
		return true
	})
	if ended {
		w.demand()
	}
	return ended
}
