package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"agentenv/sandbox/machine"
)

const (
	sampleInterval = 5 * time.Second
	// watchTime is how long a guest goes on being sampled after it was asked about.
	watchTime  = 5 * time.Minute
	maxSamples = 360
	// freshness is how soon after one attempt there can be another.
	freshness = time.Second
	// cpuWindow is what CPU use is measured over when there is no recent sample to measure from.
	cpuWindow = 250 * time.Millisecond
)

// Sample is what a guest used at a time, by the host's clock.
type Sample struct {
	Time time.Time
	machine.Usage
}

// A probe asks one guest what it uses. It returns machine.ErrStopped if none is running.
type probe func() (machine.Usage, error)

// meter is a sandbox's samples. A guest that nobody asks about is never woken for them.
type meter struct {
	mu      sync.Mutex // held while the guest is asked, and by no operation
	samples []Sample
	tried   time.Time // when the last attempt ended
	until   time.Time
	ticking bool
}

// Metrics returns a sandbox's samples, oldest first. If it is running they end
// with a fresh one, and more are taken for a while.
func (m *Manager) Metrics(id string) ([]Sample, error) {
	s, err := m.find(id)
	if err != nil {
		return nil, err
	}
	if _, err := s.info(); err != nil {
		return nil, err
	}
	return s.meter.read(s.usage), nil
}

func (s *sandbox) usage() (machine.Usage, error) {
	vm, record := s.inService()
	if vm == nil {
		return machine.Usage{}, machine.ErrStopped
	}
	ctx, cancel := context.WithTimeout(context.Background(), askTimeout)
	defer cancel()
	usage, err := vm.Usage(ctx, record.AccessToken)
	if err != nil {
		slog.Debug("a guest gave no metrics", "sandbox", record.ID, "error", err)
		return usage, err
	}
	t, err := s.trace()
	usage.Net = machine.Traffic{SentBytes: t.Sent.Bytes, ReceivedBytes: t.Received.Bytes, SentDrops: t.Sent.Dropped(), ReceivedDrops: t.Received.Dropped()}
	return usage, err
}

func (t *meter) read(ask probe) []Sample {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.until = time.Now().Add(watchTime)
	if t.sample(ask) && !t.ticking {
		t.ticking = true
		time.AfterFunc(sampleInterval, func() { t.tick(ask) })
	}
	return slices.Clone(t.samples)
}

func (t *meter) tick(ask probe) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ticking = time.Now().Before(t.until) && t.sample(ask); t.ticking {
		time.AfterFunc(sampleInterval, func() { t.tick(ask) })
	}
}

// sample adds a sample if one is due, and reports whether the guest may still be running.
func (t *meter) sample(ask probe) bool {
	if time.Since(t.tried) < freshness {
		return true
	}
	usage, err := ask()
	// That average may reach back to the template's boot.
	if err == nil && !t.recent() {
		time.Sleep(cpuWindow)
		usage, err = ask()
	}
	if errors.Is(err, machine.ErrStopped) {
		return false
	}
	if t.tried = time.Now(); err == nil {
		t.add(Sample{t.tried.UTC(), usage})
	}
	return true
}

func (t *meter) recent() bool {
	return len(t.samples) > 0 && time.Since(t.samples[len(t.samples)-1].Time) < 2*sampleInterval
}

func (t *meter) add(sample Sample) {
	if len(t.samples) == maxSamples {
		t.samples = slices.Delete(t.samples, 0, 1)
	}
	t.samples = append(t.samples, sample)
}
