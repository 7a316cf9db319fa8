package sandbox

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"agentenv/sandbox/machine"
)

// countingGuest reports how often it has been asked as its memory use.
type countingGuest struct {
	asked atomic.Int64
	fault atomic.Pointer[error]
}

func (g *countingGuest) usage() (machine.Usage, error) {
	usage := machine.Usage{MemUsed: g.asked.Add(1)}
	if fault := g.fault.Load(); fault != nil {
		return usage, *fault
	}
	return usage, nil
}

func TestMeterWatchesForABoundedTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			m meter
			g countingGuest
		)
		m.read(g.usage)
		// The first answer only starts the window for CPU use, and the second read is too soon for another.
		if samples := m.read(g.usage); len(samples) != 1 || samples[0].MemUsed != 2 {
			t.Fatalf("got %v", samples)
		}
		time.Sleep(24 * time.Hour)
		if got, want := g.asked.Load(), int64(1+watchTime/sampleInterval); got != want {
			t.Fatalf("the guest was asked %d times, want %d", got, want)
		}
	})
}

func TestMeterKeepsTheLatest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			m       meter
			g       countingGuest
			samples []Sample
		)
		for range 2 * maxSamples {
			time.Sleep(freshness)
			samples = m.read(g.usage)
		}
		if len(samples) != maxSamples || samples[maxSamples-1].MemUsed != g.asked.Load() {
			t.Fatalf("got %d samples, which end with %v", len(samples), samples[len(samples)-1])
		}
	})
}

func TestMeterOutlastsSilenceButNotAStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			m meter
			g countingGuest
		)
		askedOverTwoTicks := func(fault error) int64 {
			g.fault.Store(&fault)
			before := g.asked.Load()
			time.Sleep(2 * sampleInterval)
			synctest.Wait()
			return g.asked.Load() - before
		}
		m.read(g.usage)
		if silent, stopped := askedOverTwoTicks(errors.New("no answer")), askedOverTwoTicks(machine.ErrStopped); silent != 2 || stopped != 1 {
			t.Fatalf("a silent guest was asked %d times and a stopped one %d, want 2 and 1", silent, stopped)
		}
		if samples := m.read(g.usage); len(samples) != 1 {
			t.Fatalf("got %v, want the one sample from before", samples)
		}
	})
}
