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
	"slices"
	"strings"
	"time"

	"agentenv/ebpf"
	"agentenv/internal/e2b"
	"agentenv/repo"
	"agentenv/snapshot"
	"agentenv/vmm"
)

// The parts of a run.
const (
	PartLifecycle = "lifecycle"
	PartImage     = "image"
	PartDirty     = "dirty"
	PartWrites    = "writes"
	PartForks     = "forks"
	PartSeries    = "series"
	PartBurst     = "burst"
	// The caller runs these, once the server has stopped.
	PartDensity = "density"
	PartPaused  = "paused"
	PartNetwork = "network"
)

// Parts lists them in the order of their running.
var Parts = []string{PartLifecycle, PartImage, PartDirty, PartWrites, PartForks, PartSeries, PartBurst, PartDensity, PartPaused, PartNetwork}

// Load is how much to do.
type Load struct {
	Parts   []string `json:"parts"`
	Rounds  int      `json:"rounds"`
	Forks   []int    `json:"forks"`
	DirtyMB int      `json:"dirtyMB"`
	WriteMB int      `json:"writeMB"`
	Series  int      `json:"series"`
	Burst   int      `json:"burst"`
}

// Check refuses a load that is unbounded, or that a guest of this shape cannot carry.
func (l Load) Check(shape vmm.Shape) error {
	for _, part := range l.Parts {
		if !slices.Contains(Parts, part) {
			return fmt.Errorf("parts must be among %s, not %q", strings.Join(Parts, ", "), part)
		}
	}
	within := func(name string, value, most int) error {
		if value < 1 || value > most {
			return fmt.Errorf("%s must be from 1 to %d, not %d", name, most, value)
		}
		return nil
	}
	err := errors.Join(within("rounds", l.Rounds, 1000), within("write-mb", l.WriteMB, 4096), within("series", l.Series, 10_000), within("burst", l.Burst, 2000))
	for _, count := range l.Forks {
		err = errors.Join(err, within("forks", count, 100))
	}
	if slices.Contains(l.Parts, PartDirty) && (l.DirtyMB < 1 || l.DirtyMB > shape.MemoryMB/3) {
		err = errors.Join(err, fmt.Errorf("dirty-mb must be from 1 to %d, a third of the guest's memory, not %d", shape.MemoryMB/3, l.DirtyMB))
	}
	return err
}

// Pools is the server's background, which no timed step may overlap by chance.
type Pools interface {
	// Settle returns once nothing is being torn down or made ahead of need.
	Settle()
	DrainWarm()
	DrainPools()
}

// Config is the server to measure, and the parts that the floor is made of.
type Config struct {
	Load
	Client   *e2b.Client
	Template string
	Pools    Pools

	Snapshot *snapshot.Snapshot // the template's, durable
	Repo     *repo.Repo
	Driver   vmm.Driver
	Kernel   vmm.Kernel
	Network  *ebpf.Network
	Frontend string
	Dir      string // made for the floor's files; the caller removes it
	Progress io.Writer
}

// dirty changes memory in the guest, to bytes that are not zeros.
func (l Load) dirty() string {
	return fmt.Sprintf(`python3 -c 'import os; b = os.urandom(1 << 20); f = open("/dev/shm/dirty", "wb"); [f.write(b) for _ in range(%d)]'`, l.DirtyMB)
}

// write returns once a file has been written, and leaves a process that writes it again and again. It syncs nothing.
func (l Load) write() string {
	return fmt.Sprintf(`python3 -c '
import os
b, f = os.urandom(1 << 20), open("written", "wb", 0)
def write():
    f.seek(0)
    for _ in range(%d): f.write(b)
write()
if os.fork() == 0:
    os.setsid()
    os.closerange(0, 3)
    while True: write()
'`, l.WriteMB)
}

// writeAndStop leaves as much memory changed as write does, and nothing to write to the disk.
func (l Load) writeAndStop() string { return l.write() + " && pkill -x python3 && sync" }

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

// round is one turn, of the server or of the floor.
type round func(context.Context) error

// phase is turns that are taken one after the other, for some rounds.
type phase struct {
	part, name string
	rounds     int
	turns      []round
}

func phases(ours *served, floor *bare) []phase {
	l := ours.Load
	few, fewer := (l.Rounds+3)/4, (l.Rounds+7)/8
	// One round that is not counted fills the caches of both.
	forget := func(context.Context) error {
		clear(ours.samples)
		clear(ours.stages)
		clear(floor.samples)
		return nil
	}
	all := []phase{
		{PartLifecycle, "a round that is not counted", 1, []round{ours.lifecycle, floor.lifecycle, forget}},
		{PartLifecycle, "the lifecycle", l.Rounds, []round{ours.lifecycle, floor.lifecycle}},
		{PartLifecycle, "the naive way", few, []round{floor.naiveLifecycle}},
		{PartImage, "converting an image", 1, []round{ours.convertImage}},
		{PartImage, "starts from an image", few, []round{func(ctx context.Context) error { return ours.startImage(ctx, rowImage) }, floor.boot}},
		{PartDirty, "dirty captures", few, []round{
			ours.snapshotAfter(l.rowDirty("snapshot"), l.dirty()), floor.capture(l.rowDirty("snapshot"), l.dirty(), (*bareVM).snapshot),
			ours.pauseAfter(l.rowDirty("pause"), l.dirty()), floor.capture(l.rowDirty("pause"), l.dirty(), (*bareVM).pause),
		}},
		{PartWrites, "snapshots of a writer", fewer, []round{
			ours.snapshotAfter(l.rowWrites(), l.write()), floor.capture(l.rowWrites(), l.writeAndStop(), (*bareVM).snapshot),
		}},
	}
	for _, count := range l.Forks {
		rounds := few
		if count > 32 {
			rounds = fewer
		}
		all = append(all, phase{PartForks, fmt.Sprintf("forks of %d", count), rounds, []round{ours.fork(count), floor.fork(count)}})
	}
	return append(all, phase{PartSeries, l.rowSeries(), 1, []round{ours.series}}, phase{PartBurst, l.rowBurst(), 1, []round{ours.burst}})
}

// Run measures the parts that cfg asks for, but those that the caller runs.
func Run(ctx context.Context, cfg Config) (_ Report, err error) {
	ours := &served{Config: cfg, samples: samples{}, stages: map[string]samples{}}
	floor, err := newBare(cfg)
	if err != nil {
		return Report{}, err
	}
	defer func() { err = errors.Join(err, floor.close()) }()
	for _, phase := range phases(ours, floor) {
		if !slices.Contains(cfg.Parts, phase.part) {
			continue
		}
		fmt.Fprintf(cfg.Progress, "%s, %d times\n", phase.name, phase.rounds)
		for range phase.rounds {
			for _, turn := range phase.turns {
				if err := turn(ctx); err != nil {
					return Report{}, fmt.Errorf("%s: %w", phase.name, err)
				}
			}
		}
	}
	return newReport(cfg, ours, floor), nil
}
