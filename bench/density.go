package bench

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"agentenv/internal/e2b"
	"agentenv/internal/sleep"
	"agentenv/internal/undo"
	"agentenv/storage"
	"agentenv/template"
	"agentenv/vmm"
)

//go:embed density_work.py
var densityWork string

const (
	// What each guest uses and frees, and what it keeps, in MiB.
	usedMB, keptMB = 200, 10

	// densityLifetime is that of every sandbox, in seconds.
	densityLifetime = 6 * 3600

	// forksIdle is how long forks are left before they are counted.
	forksIdle = 40 * time.Second
	// reclaimTakes is how long a server needs once a guest has been idle for long enough.
	reclaimTakes = 90 * time.Second
	// After that a count stands once it has fallen by under a hundredth in steadyFor.
	steadyFor = 15 * time.Second

	// warmRuns is how many guests run their tests a second time at once, for comparison.
	warmRuns = 3
)

// DensityConfig is what RunDensity needs.
type DensityConfig struct {
	Guests int
	// Start starts a server. The host should be doing nothing else.
	Start func(context.Context, Node) (*Server, error)
	Guest vmm.Shape // of its base template
	// ReclaimAfter is that server's setting. The benchmark only waits, and asks for no reclaim.
	ReclaimAfter time.Duration
	KSM          bool
	Dir          string // on a disk; the caller removes it
	Progress     io.Writer
}

// Check refuses a load that is unbounded, or that the guests cannot carry.
func (c DensityConfig) Check() error {
	switch {
	case c.Guests < 1 || c.Guests > 100:
		return fmt.Errorf("guests must be from 1 to 100, not %d", c.Guests)
	case c.Guest.MemoryMB < 2*usedMB:
		return fmt.Errorf("the density benchmark needs guests of %d MiB or more, not %d", 2*usedMB, c.Guest.MemoryMB)
	}
	return nil
}

// density is one run.
type density struct {
	DensityConfig
	*Server
	baseline Memory
	report   DensityReport
}

// RunDensity counts the host's memory while guests idle, work, and are paused and resumed.
func RunDensity(ctx context.Context, cfg DensityConfig) (_ DensityReport, err error) {
	if err := cfg.Check(); err != nil {
		return DensityReport{}, err
	}
	d := &density{DensityConfig: cfg}
	if err := d.start(ctx); err != nil {
		return DensityReport{}, err
	}
	defer func() { err = errors.Join(err, d.Stop()) }()
	d.report = newDensityReport(cfg, d.Host)
	err = inTurn(
		func() (err error) { d.report.Server, err = d.count("the server alone"); return err },
		func() error { return d.idleForks(ctx) },
		func() error { return d.overcommit(ctx) },
	)
	d.report.judge()
	return d.report, err
}

// start has a first server make the base template, since that reads images which no
// later start does. The baseline has nothing cached of the home, and none of this process.
func (d *density) start(ctx context.Context) (err error) {
	node := Node{Dirs: storage.Dirs(d.Dir)}
	fmt.Fprintln(d.Progress, "making the base template")
	first, err := d.Start(ctx, node)
	if err != nil {
		return err
	}
	if err := errors.Join(first.Stop(), evictTree(d.Dir)); err != nil {
		return err
	}
	if d.baseline, err = memoryWithoutUs(); err != nil {
		return err
	}
	fmt.Fprintln(d.Progress, "starting a server")
	d.Server, err = d.Start(ctx, node)
	return err
}

func (d *density) count(what string) (Memory, error) {
	now, err := readMemory()
	used := now.minus(d.baseline)
	fmt.Fprintf(d.Progress, "%s: %v\n", what, used)
	return used, err
}

func (d *density) create(ctx context.Context, cleanup *undo.Stack) (e2b.Sandbox, error) {
	sandbox, err := d.Client.Create(ctx, map[string]any{"templateID": template.Base, "timeout": densityLifetime})
	if err == nil {
		cleanup.Push(d.deleter(sandbox))
	}
	return sandbox, err
}

func (d *density) deleter(s e2b.Sandbox) func() error {
	return func() error { return d.Client.Call(context.Background(), http.MethodDelete, s.Path(), nil, nil) }
}

// idleForks charges the forks with all that they add, the pages that they share included.
func (d *density) idleForks(ctx context.Context) (err error) {
	var cleanup undo.Stack
	defer func() { err = errors.Join(err, cleanup.Run()) }()
	source, err := d.create(ctx, &cleanup)
	if err != nil {
		return err
	}
	if err := errors.Join(run(ctx, d.Client.Envd(source), "true"), d.idleWithoutPools(ctx)); err != nil {
		return err
	}
	before, err := d.count("one guest")
	if err != nil {
		return err
	}
	children, err := d.Client.Fork(ctx, source, d.Guests, densityLifetime)
	for _, child := range children {
		cleanup.Push(d.deleter(child))
		err = errors.Join(err, d.Client.Envd(child).Health(ctx))
	}
	if err != nil {
		return err
	}
	if err := d.idleWithoutPools(ctx); err != nil {
		return err
	}
	after, err := d.count(fmt.Sprintf("and %d idle forks", d.Guests))
	d.report.Forks = after.minus(before)
	return err
}

// idleWithoutPools keeps what waits in a pool from being taken for part of a guest.
func (d *density) idleWithoutPools(ctx context.Context) error {
	d.Quiesce()
	d.DrainPools()
	d.Quiesce()
	return sleep.OrErr(ctx, forksIdle)
}

// worker is a guest that has done the work.
type worker struct {
	e2b.Sandbox
	digest string
}

func (d *density) overcommit(ctx context.Context) (err error) {
	var cleanup undo.Stack
	defer func() { err = errors.Join(err, cleanup.Run()) }()
	workers, times := make([]worker, d.Guests), samples{}
	each := func(what string, do func(i int, w *worker) error) func() error {
		return func() error {
			began := time.Now()
			for i := range workers {
				if err := do(i, &workers[i]); err != nil {
					return fmt.Errorf("guest %d: %w", i+1, err)
				}
			}
			fmt.Fprintf(d.Progress, "%s, in %.0f s\n", what, time.Since(began).Seconds())
			return nil
		}
	}
	post := func(w *worker, route string) error {
		return d.Client.Call(ctx, http.MethodPost, w.Path()+route, map[string]int{"timeout": densityLifetime}, nil)
	}
	err = inTurn(
		each("every guest has worked", func(i int, w *worker) (err error) {
			if w.Sandbox, err = d.create(ctx, &cleanup); err != nil {
				return err
			}
			return d.work(ctx, w, times, i < warmRuns)
		}),
		func() error { return d.countAtRest(ctx, &d.report.Worked) },
		each("paused and resumed", func(_ int, w *worker) error {
			return inTurn(
				func() error { return d.Client.Call(ctx, http.MethodPost, w.Path()+"/pause", nil, nil) },
				func() error { return awaitDurable(ctx, d.Client, w.Sandbox) },
				func() error { return post(w, "/connect") },
				func() error { return d.Client.Envd(w.Sandbox).Health(ctx) },
			)
		}),
		func() error { return d.countAtRest(ctx, &d.report.Resumed) },
		each("every guest has its data and passes its tests", func(_ int, w *worker) error { return d.recheck(ctx, w, times) }),
	)
	for _, row := range []string{rowFirstTests, rowWarmTests, rowVerify, rowLaterTests} {
		d.report.Times = append(d.report.Times, Row{Operation: row, Aenv: summarize(times[row])})
	}
	return err
}

func (d *density) work(ctx context.Context, w *worker, times samples, twice bool) error {
	envd := d.Client.Envd(w.Sandbox)
	test := func() error { return run(ctx, envd, "python3 work.py test") }
	err := inTurn(
		func() error { return run(ctx, envd, "cat >work.py <<'END'\n"+densityWork+"END") },
		func() error { return times.time(rowFirstTests, test) },
	)
	if err == nil && twice {
		err = times.time(rowWarmTests, test)
	}
	if err != nil {
		return err
	}
	w.digest, err = envd.Run(ctx, fmt.Sprintf("python3 work.py keep %d %d", usedMB, keptMB))
	if err == nil && len(strings.TrimSpace(w.digest)) != 2*sha256.Size {
		err = fmt.Errorf("the process that keeps data gave %q for its digest", w.digest)
	}
	return err
}

func (d *density) recheck(ctx context.Context, w *worker, times samples) error {
	envd := d.Client.Envd(w.Sandbox)
	return inTurn(
		func() error {
			return times.time(rowVerify, func() error {
				digest, err := envd.Run(ctx, "python3 work.py verify")
				if err == nil && digest != w.digest {
					err = fmt.Errorf("its data has the digest %q, and had %q", digest, w.digest)
				}
				return err
			})
		},
		func() error {
			return times.time(rowLaterTests, func() error { return run(ctx, envd, "python3 work.py test") })
		},
	)
}

// countAtRest leaves the guests alone until the server has taken back what it will.
func (d *density) countAtRest(ctx context.Context, into *Rest) (err error) {
	began := time.Now()
	if into.AtOnce, err = d.count("at once"); err != nil {
		return err
	}
	into.Memory = into.AtOnce
	for wait := d.ReclaimAfter + reclaimTakes - steadyFor; ; wait = steadyFor {
		earlier := into.Memory.Total
		if err := sleep.OrErr(ctx, wait); err != nil {
			return err
		}
		into.IdleSeconds = time.Since(began).Seconds()
		if into.Memory, err = d.count(fmt.Sprintf("idle for %.0f s", into.IdleSeconds)); err != nil {
			return err
		}
		if time.Since(began) >= d.ReclaimAfter+reclaimTakes && earlier-into.Memory.Total < max(1, earlier/100) {
			return nil
		}
	}
}
