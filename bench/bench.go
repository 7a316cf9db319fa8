// Package bench times a server's operations through its HTTP API.
//
// Each figure stands beside its floor: the bare VMM doing the same step on flat,
// cached files, with its jail and network made beforehand. It also stands beside
// the naive way, with full snapshots and copied disks. The three take turns
// round by round, so that a noisy host weighs on all alike.
package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"agentenv/ebpf"
	"agentenv/internal/e2b"
	"agentenv/repo"
	"agentenv/snapshot"
	"agentenv/vmm"
)

// Load is how much to do.
type Load struct {
	Rounds  int `json:"rounds"`
	Forks   int `json:"forks"`
	DirtyMB int `json:"dirtyMB"`
}

// Check refuses a load that is unbounded, or that a guest of this shape cannot carry.
func (l Load) Check(shape vmm.Shape) error {
	switch {
	case l.Rounds < 1 || l.Rounds > 1000:
		return fmt.Errorf("rounds must be from 1 to 1000, not %d", l.Rounds)
	case l.Forks < 1 || l.Forks > 100:
		return fmt.Errorf("forks must be from 1 to 100, not %d", l.Forks)
	case l.DirtyMB < 1 || l.DirtyMB > shape.MemoryMB/3:
		return fmt.Errorf("dirty-mb must be from 1 to %d, a third of the guest's memory, not %d", shape.MemoryMB/3, l.DirtyMB)
	}
	return nil
}

// Config is the server to measure, and the parts that the floor is made of.
type Config struct {
	Load
	Client   *e2b.Client
	Template string
	// Quiesce returns once the server has torn down every VM, so that none of that
	// work falls in another's time.
	Quiesce func()

	Snapshot *snapshot.Snapshot // the template's, durable
	Repo     *repo.Repo
	Driver   vmm.Driver
	Network  *ebpf.Network
	Frontend string
	Dir      string // made for the floor's files; the caller removes it
	Progress io.Writer
}

// The rows of the report.
const (
	rowCreate   = "create, to envd's first answer"
	rowCommand  = "first command"
	rowSnapshot = "snapshot, idle"
	rowPause    = "pause, idle"
	rowDurable  = "pause acknowledged, to durable"
	rowResume   = "resume, to envd's first answer"
)

func (l Load) rowDirty() string { return fmt.Sprintf("snapshot, %d MiB dirty", l.DirtyMB) }
func (l Load) rowFork() string  { return fmt.Sprintf("fork %d, until all answer", l.Forks) }

// dirty changes memory in the guest, to bytes that are not zeros.
func (l Load) dirty() string {
	return fmt.Sprintf(`python3 -c 'import os; b = os.urandom(1 << 20); f = open("/dev/shm/dirty", "wb"); [f.write(b) for _ in range(%d)]'`, l.DirtyMB)
}

// samples are durations by row.
type samples map[string][]time.Duration

func (s samples) add(row string, d time.Duration) { s[row] = append(s[row], d) }

// time records how long step takes, if it succeeds.
func (s samples) time(row string, step func() error) error {
	start := time.Now()
	if err := step(); err != nil {
		return fmt.Errorf("%s: %w", row, err)
	}
	s.add(row, time.Since(start))
	return nil
}

// Run measures everything.
func Run(ctx context.Context, cfg Config) (_ Report, err error) {
	ours := &served{Config: cfg, samples: samples{}}
	floor, err := newBare(cfg)
	if err != nil {
		return Report{}, err
	}
	defer func() { err = errors.Join(err, floor.close()) }()

	// One round that is not counted fills the caches of both.
	if err := errors.Join(ours.lifecycle(ctx), floor.lifecycle(ctx)); err != nil {
		return Report{}, err
	}
	clear(ours.samples)
	clear(floor.samples)

	type round func(context.Context) error
	for _, phase := range []struct {
		name   string
		rounds int
		turns  []round
	}{
		{"lifecycle", cfg.Rounds, []round{ours.lifecycle, floor.lifecycle}},
		{"the naive way", (cfg.Rounds + 3) / 4, []round{floor.naiveLifecycle}},
		{"dirty snapshots", (cfg.Rounds + 3) / 4, []round{ours.dirtySnapshot, floor.dirtySnapshot}},
		{"forks", (cfg.Rounds + 3) / 4, []round{ours.fork, floor.fork}},
	} {
		fmt.Fprintf(cfg.Progress, "timing %s, %d times\n", phase.name, phase.rounds)
		for range phase.rounds {
			for _, turn := range phase.turns {
				if err := turn(ctx); err != nil {
					return Report{}, err
				}
			}
		}
	}
	return newReport(cfg, ours.samples, floor.samples, floor.naive), nil
}
