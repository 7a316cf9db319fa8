package balloon

import (
	"context"
	"log/slog"

	"github.com/prometheus/procfs"

	"agentenv/internal/hostmem"
)

type linux struct{ meter *hostmem.Meter }

func (linux) waiting(pid int) bool {
	threads, _ := procfs.AllThreads(pid) // a process that has gone has none
	for _, thread := range threads {
		if stat, err := thread.Stat(); err == nil && (stat.State == "R" || stat.State == "D") {
			return true
		}
	}
	return false
}

func (l linux) available() float64 {
	reading, err := l.meter.Read()
	if err != nil {
		return 1
	}
	return float64(reading.Available) / float64(reading.Total)
}

func (l linux) watchStalls(ctx context.Context, stalls chan<- struct{}) {
	if err := l.meter.Notify(ctx, stalls); err != nil {
		slog.Warn("memory stalls are not watched, so reclaim goes by available memory alone", "error", err)
	}
}
