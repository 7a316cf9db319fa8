package admission

import (
	"fmt"
	"log/slog"
	"slices"
	"time"
)

const (
	// growthStep is the growth for which a guest is held.
	growthStep = 1 << 20
	// patience is how long a rung of the ladder is given before the next: longer than it takes to find a guest idle.
	patience = idleTime + 2*tightScan
	// maxHold bounds a hold while pauses and captures are still promising memory.
	maxHold = 20 * time.Second
	// deathTime is how long a killed guest is waited for before another is chosen.
	deathTime = 2 * time.Second
)

// crisis lasts from when the node is critical until its guests are let go.
type crisis struct {
	began     time.Time
	held      []*tracked
	heldSince time.Time
	dying     Guest
	killed    time.Time
	ended     map[Guest]bool
}

// noteDeaths forgets the guests that have gone, and so wait for nothing.
func (c *crisis) noteDeaths() {
	if c.dying != nil && exited(c.dying) {
		c.dying = nil
	}
	c.held = slices.DeleteFunc(c.held, func(g *tracked) bool { return c.ended[g.Guest] || exited(g) })
}

func exited(g Guest) bool {
	select {
	case <-g.Done():
		return true
	default:
		return false
	}
}

func (w *watcher) hold(g *tracked) {
	c := &w.crisis
	if g.pausing || c.ended[g.Guest] || g.Held() || !g.Hold() {
		return
	}
	if len(c.held) == 0 {
		c.heldSince = w.now
		w.log(slog.LevelWarn, "holding the guests that are growing, since the node is nearly out of memory", "obtainableMiB", mebibytes(w.seen.Obtainable))
	}
	c.held = append(c.held, g)
	actions.WithLabelValues("hold").Inc()
}

// resolveCrisis lets go once memory has been found, and kills if none will be.
// While no guest wants more and the end is not near, nothing is gained by a kill.
func (w *watcher) resolveCrisis(d demand) {
	c, s := &w.crisis, w.seen
	if c.began.IsZero() {
		return
	}
	var heldFor time.Duration
	if len(c.held) > 0 {
		heldFor = w.now.Sub(c.heldSince)
	}
	// What is staged is given back once it is durable.
	hopeful := len(w.pauses.running) > 0 || s.staging > 0 || w.now.Sub(d.captured) < patience
	overdue := heldFor >= maxHold || heldFor >= patience && !hopeful
	switch {
	case s.Obtainable-s.staging >= s.reserve*3/2, w.level != Critical && (overdue || len(c.held) == 0), overdue && s.Obtainable >= s.reserve:
		w.letGo()
	case c.dying != nil && w.now.Sub(c.killed) < deathTime:
	case overdue && s.Obtainable >= s.reserve/4 && w.cfg.Staged != nil && s.Obtainable+w.cfg.Staged() >= s.reserve*3/2:
		w.letGo() // the shortage will pass by itself
	case overdue || s.Obtainable < s.reserve/4:
		w.kill()
	}
}

func (w *watcher) letGo() {
	for _, g := range w.crisis.held {
		g.LetGo()
		g.calm = g.size()
	}
	w.crisis.began, w.crisis.held = time.Time{}, nil
}

// kill ends the guest that grew most or, if none grew enough to matter, the largest.
func (w *watcher) kill() {
	c := &w.crisis
	w.scan()
	ended := map[Guest]bool{}
	var grower, largest *tracked
	for guest, g := range w.guests {
		if c.ended[guest] {
			ended[guest] = true
			continue
		}
		// One that is being paused is about to give its memory back, and comes last.
		outranks := func(other *tracked, more bool) bool {
			return other == nil || other.pausing && !g.pausing || other.pausing == g.pausing && more
		}
		if outranks(grower, grower != nil && g.grown() > grower.grown()) {
			grower = g
		}
		if outranks(largest, largest != nil && g.size() > largest.size()) {
			largest = g
		}
	}
	if c.ended = ended; grower == nil {
		w.letGo()
		return
	}
	victim, why := grower, "it had grown the most"
	if grower.grown() < w.seen.reserve/8 {
		victim, why = largest, "it was the largest"
	}
	cause := fmt.Errorf("%w, with %d of its %d MiB left, and killed this guest since %s: it held %d MiB, of which it took %d in the last %v. "+
		"No command in it was at fault, and it was within its own memory; run it again when the node has room",
		ErrKilled, mebibytes(w.seen.Obtainable), mebibytes(w.seen.Total), why,
		mebibytes(victim.size()), mebibytes(victim.grown()), max(w.now.Sub(victim.lowFrom[0]), time.Second).Round(time.Second))
	victim.End(cause)
	c.dying, c.killed, c.ended[victim.Guest] = victim.Guest, w.now, true
	actions.WithLabelValues("kill").Inc()
	w.log(slog.LevelError, "killed a guest for its memory", "cause", cause)
}
