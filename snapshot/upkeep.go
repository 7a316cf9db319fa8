package snapshot

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"math/rand/v2"
	"time"

	"agentenv/internal/sleep"
	"agentenv/repo"
)

const (
	// After a collection, a node starts no other by itself for restFactor times as long as it took.
	restFactor = 10
	// lastCollection is the claim whose age is the time since any node's.
	lastCollection = "collected"
)

func (s *Store) startUpkeep() {
	signal(s.pins.loose)
	if s.repo.Local() { // in a shared one, a fleet that starts must not all read it through
		signal(s.garbage)
	}
	s.upkeep.Go(s.trimWhenLoose)
	s.upkeep.Go(s.collectWhenDue)
	s.upkeep.Go(func() {
		for sleep.For(s.ctx, announceEvery) {
			if err := s.announce(s.ctx, false); errors.Is(err, errForgotten) { // after any other, the next may succeed
				slog.Error("nothing more can be made durable", "error", err)
			}
		}
	})
}

func (s *Store) trim(ctx context.Context) error {
	doubted, err := s.pins.trim(ctx)
	if doubted {
		signal(s.garbage)
	}
	return err
}

func (s *Store) trimWhenLoose() {
	var retry <-chan time.Time
	for wait := firstRetry; ; {
		select {
		case <-s.pins.loose:
		case <-retry:
		case <-s.ctx.Done():
			return
		}
		if err := s.trim(s.ctx); err != nil {
			retry, wait = time.After(wait), min(2*wait, lastRetry)
		} else {
			retry, wait = nil, firstRetry
		}
		sleep.For(s.ctx, firstRetry) // gathers what is released meanwhile
	}
}

func (s *Store) collectWhenDue() {
	for backOff := time.Second; ; {
		wait := time.Duration(math.MaxInt64)
		if s.collectEvery > 0 {
			wait = s.collectEvery/4 + rand.N(s.collectEvery/4+1)
		}
		select {
		case <-s.garbage:
			// However many nodes delete names, about one at a time reads the repository through.
			if running, _ := liveCollectors(s.ctx, s.repo); len(running) > 0 {
				signal(s.garbage)
				sleep.For(s.ctx, time.Second+rand.N(time.Second))
				continue
			}
		case <-time.After(wait):
			if !s.overdue() {
				continue
			}
		case <-s.ctx.Done():
			return
		}
		start := time.Now()
		c, err := s.collect(s.ctx)
		rest := restFactor * time.Since(start)
		switch {
		case s.ctx.Err() != nil:
			return
		case err != nil:
			slog.Warn("could not collect garbage", "error", err)
			signal(s.garbage)
			rest, backOff = backOff, min(2*backOff, time.Hour)
		default:
			slog.Debug("garbage collected", "objects", c.Freed.Objects, "bytes", c.Freed.Bytes, "took", time.Since(start))
			backOff = time.Second
		}
		sleep.For(s.ctx, rest)
	}
}

// overdue reports whether no node is collecting, or has done so lately.
func (s *Store) overdue() bool {
	last, statErr := s.repo.Stat(s.ctx, repo.Claims, lastCollection)
	running, err := liveCollectors(s.ctx, s.repo)
	return errors.Join(unlessMissing(statErr), err) == nil && len(running) == 0 && time.Since(last.Modified) > s.collectEvery/2
}
