package admission

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"agentenv/internal/hostmem"
)

// The watcher looks again before guests could have used up half of the reserve, within these bounds.
const (
	soonestLook = 5 * time.Millisecond
	latestLook  = 5 * time.Second
	// tightLook bounds it while anything waits or is being done.
	tightLook = 50 * time.Millisecond
)

const (
	// How often every guest is measured, with and without a use for the figures.
	tightScan = time.Second
	roomyScan = 30 * time.Second
	// A guest's growth is over the last one to two of these.
	growthWindow = 5 * time.Minute
)

// watcher is the state of Watch, whose goroutine alone touches it.
type watcher struct {
	*Controller
	helpers    sync.WaitGroup
	complaints rate.Sometimes

	now      time.Time
	seen     state // at this look
	level    Level
	guests   map[Guest]*tracked
	scanned  state // at the last scan
	reclaims reclaims
	pauses   pauses
	crisis   crisis
}

// tracked is what the watcher knows of one guest.
type tracked struct {
	Guest
	hostmem.Process
	// The least that it has had in this window and the one before, and when those began.
	low     [2]int64
	lowFrom [2]time.Time
	// calm is what it had when the node was last not critical.
	calm int64
	activity
}

// size counts swap, so that being paged out and in is not growth.
func (g *tracked) size() int64 { return g.Private + g.Swapped }

func (g *tracked) grown() int64 { return g.size() - min(g.low[0], g.low[1]) }

// Watch acts on the node's memory until ctx ends. It lets go of every guest before it returns.
func (c *Controller) Watch(ctx context.Context) {
	w := &watcher{Controller: c, guests: map[Guest]*tracked{}, complaints: rate.Sometimes{Interval: time.Minute}}
	defer w.helpers.Wait()
	defer w.letGo()
	timer := time.NewTimer(0)
	for notices := c.cfg.Notices; ; {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		case <-notices:
		case <-c.wake:
		case <-c.cfg.Joined:
			if notices != nil { // the next look is timed for any number of guests
				continue
			}
		}
		notices = nil
		timer.Stop()
		if wait, again := w.look(ctx); again {
			notices = c.cfg.Notices
			timer.Reset(wait)
		}
	}
}

// look climbs the ladder as far as it has to, and says when to look again.
func (w *watcher) look(ctx context.Context) (wait time.Duration, again bool) {
	w.crisis.noteDeaths() // before the reading, which must show them
	if err := w.measure(); err != nil {
		w.complaints.Do(func() { w.log(slog.LevelError, "could not measure the node's memory", "error", err) })
		w.letGo()
		return time.Second, true
	}
	w.now = time.Now()
	d := w.demand()
	w.announce(w.seen.level())
	if w.scanDue(d) {
		w.scan()
	}
	if w.level == Critical && w.crisis.began.IsZero() {
		w.crisis.began = w.now
	}
	if d.serving {
		w.reclaim(ctx, d)
		w.pauseIdle(ctx, d)
	}
	w.resolveCrisis(d)

	headroom := float64(w.seen.Obtainable - w.seen.staging - w.seen.reserve/2)
	wait = min(max(time.Duration(headroom/w.growth*float64(time.Second)), soonestLook), latestLook)
	if d.waiting || !w.crisis.began.IsZero() {
		wait = min(wait, tightLook)
	}
	return wait, d.waiting || len(w.guests) > 0
}

// demand is what the queues ask of the watcher.
type demand struct {
	serving bool
	waiting bool
	// shortSince is when the oldest that waits for memory, and not just for its turn, came.
	shortSince time.Time
	captured   time.Time
}

func (w *watcher) demand() demand {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.seen = w.state
	d := demand{serving: w.serving, waiting: len(w.starts)+len(w.captures) > 0, captured: w.captured}
	if len(w.captures) > 0 {
		d.shortSince = w.captures[0].since
	}
	if len(w.starts) > 0 && w.lacks(w.starts[0]) && (d.shortSince.IsZero() || w.starts[0].since.Before(d.shortSince)) {
		d.shortSince = w.starts[0].since
	}
	return d
}

func (w *watcher) announce(level Level) {
	if level != w.level {
		w.log(slog.LevelDebug, "memory pressure changed", "pressure", level, "availableMiB", mebibytes(w.seen.Available), "obtainableMiB", mebibytes(w.seen.Obtainable))
	}
	w.level = level
}

// log does not wait, since a pipe that nobody reads or a busy disk may.
func (w *watcher) log(level slog.Level, message string, args ...any) {
	if ctx := context.Background(); slog.Default().Enabled(ctx, level) {
		w.helpers.Go(func() { slog.Log(ctx, level, message, args...) })
	}
}

func (w *watcher) scanDue(d demand) bool {
	switch age := w.now.Sub(w.scanned.at); {
	case len(w.guests) == 0, age >= roomyScan:
		return true
	case w.level == Critical && (w.crisis.began.IsZero() || w.scanned.Obtainable-w.seen.Obtainable >= growthStep):
		return true
	default:
		return age >= tightScan && (w.level >= Queueing || d.waiting)
	}
}

// scan measures every guest, and holds those that have grown since the node was last not critical.
func (w *watcher) scan() {
	guests := make(map[Guest]*tracked, len(w.guests))
	joined := w.now // the earliest that a new guest can have
	if len(w.guests) > 0 {
		joined = w.scanned.at
	}
	for _, guest := range w.cfg.Guests() {
		g := w.guests[guest]
		if g == nil { // it started with nothing
			g = &tracked{Guest: guest, lowFrom: [2]time.Time{joined, joined}}
		}
		if p, err := guest.Footprint(); err == nil {
			g.Process = p
		}
		if w.now.Sub(g.lowFrom[1]) >= growthWindow {
			g.low, g.lowFrom = [2]int64{g.low[1], g.size()}, [2]time.Time{g.lowFrom[1], w.now}
		}
		g.low[1] = min(g.low[1], g.size())
		if w.level != Critical || g.size() < g.calm {
			g.calm = g.size()
		} else if g.size()-g.calm >= growthStep {
			w.hold(g) // at once, since a scan of thousands takes a while
		}
		guests[guest] = g
	}
	w.guests, w.scanned = guests, w.seen
}
