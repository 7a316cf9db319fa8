package server

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"

	"agentenv/internal/hostmem"
	"agentenv/internal/undo"
	"agentenv/sandbox/admission"
)

type admissionSettings struct {
	reserveMB    int
	queueTimeout time.Duration
}

func (s *admissionSettings) define(f *pflag.FlagSet) {
	f.IntVar(&s.reserveMB, "memory-reserve-mb", 0, "memory, in MiB, that guests are never let into; starts wait at three times it (default 1/64 of the node's, from 64 to 4096)")
	f.DurationVar(&s.queueTimeout, "queue-timeout", 30*time.Second, "longest `time` that a start waits for memory before it gets a 503")
}

func (s *admissionSettings) check() error {
	switch {
	case s.reserveMB != 0 && (s.reserveMB < 16 || s.reserveMB > 1<<20):
		return fmt.Errorf("memory-reserve-mb must be from 16 to %d, not %d", 1<<20, s.reserveMB)
	case s.queueTimeout < 0 || s.queueTimeout > time.Hour:
		return fmt.Errorf("queue-timeout must be from 0 to 1h, not %v", s.queueTimeout)
	}
	return nil
}

func checkReserve(total, reserve int64) error {
	if 4*reserve > total {
		return fmt.Errorf("the node has %d MiB, and needs at least four times its memory-reserve-mb of %d", total>>20, reserve>>20)
	}
	return nil
}

func (n *node) startAdmission(context.Context) error {
	meter, err := hostmem.Open()
	if err != nil {
		return err
	}
	notices := make(chan struct{})
	n.gate, err = admission.New(admission.Config{
		Read: meter.Read, Notices: notices, Joined: n.runtime.Joined(), Guests: n.guests, Pausable: n.pausable,
		Reclaim: func(ctx context.Context) {
			n.runtime.DrainPools()
			n.squeeze(ctx)
		},
		Staged:  n.storage.StagedBytes,
		Reserve: int64(n.admission.reserveMB) << 20, QueueTimeout: n.admission.queueTimeout,
	})
	if err != nil {
		return err
	}
	status := n.gate.Status()
	if err := checkReserve(status.Total, status.Reserve); err != nil {
		return err
	}
	slog.Info("memory is watched", "totalMiB", status.Total>>20, "availableMiB", status.Available>>20, "reserveMiB", status.Reserve>>20, "cgroup", status.Cgroup)
	if err := prometheus.Register(n.gate); err != nil {
		return err
	}
	n.runtime.UseGate(n.gate)

	ctx, cancel := context.WithCancel(context.Background())
	var watchers sync.WaitGroup
	watchers.Go(func() { n.gate.Watch(ctx) })
	watchers.Go(func() {
		if err := meter.Notify(ctx, notices); err != nil {
			slog.Warn("the kernel gives no notice of memory pressure", "error", err)
		}
	})
	// The watcher stops last of all: pausing every sandbox is when it is needed most.
	earlier := n.teardown
	n.teardown = undo.Stack{}
	n.teardown.Do(func() {
		cancel()
		watchers.Wait()
		prometheus.Unregister(n.gate)
	})
	n.teardown.Push(earlier.Run)
	return nil
}

func (n *node) guests() (guests []admission.Guest) {
	for _, vm := range n.runtime.Machines() {
		guests = append(guests, vm)
	}
	return guests
}

func (n *node) pausable() map[admission.Guest]admission.Pause {
	pauses := map[admission.Guest]admission.Pause{}
	for vm, record := range n.sandboxes.InService() {
		if id := record.ID; record.AutoResume {
			pauses[vm] = func(ctx context.Context, since time.Time) error { return n.sandboxes.PauseIdle(ctx, id, since) }
		}
	}
	return pauses
}
