package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"agentenv/ebpf"
	"agentenv/envd/api"
	"agentenv/internal/e2b"
	"agentenv/internal/ident"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/template"
)

const (
	// writeOutTimeout bounds the wait for a guest to write its files to its disk.
	writeOutTimeout = 10 * time.Minute
	// The wait between runs of a ready command doubles from the first to the second.
	firstReadyRetry = 100 * time.Millisecond
	lastReadyRetry  = 2 * time.Second
	readyTimeout    = 10 * time.Minute
	// defaultReady stands in for the ready command of a start command that has none, as on E2B.
	defaultReady = "sleep 20"
)

// guest is a machine that a build works in.
type guest struct {
	*machine.Machine
	envd e2b.Envd
}

// logger takes what a guest's commands print, and what is said about them.
type logger interface {
	logf(level, format string, args ...any)
	logOutput(line []byte)
}

func startGuest(ctx context.Context, rt *machine.Runtime, disk *snapshot.Snapshot) (*guest, error) {
	token := ident.Secret()
	vm, err := rt.Restore(ctx, disk, machine.Owner{Identity: api.Init{AccessToken: token}, Policy: new(ebpf.Policy)}, false)
	if err != nil {
		return nil, err
	}
	return &guest{vm, e2b.Envd{HTTP: vm.HTTP(), URL: "http://envd", Token: token}}, nil
}

// run returns when the command exits, whatever it leaves running.
func (g *guest) run(ctx context.Context, command string, log logger) error {
	return g.runAndTell(ctx, command, log, func() {})
}

// runAndTell is run that calls started, once or more, when the command has started.
func (g *guest) runAndTell(ctx context.Context, command string, log logger, started func()) error {
	alive, cancel := g.WhileAlive(ctx)
	defer cancel()
	stdout, stderr := lines{emit: log.logOutput}, lines{emit: log.logOutput}
	err := g.envd.Follow(alive, command, func(out, errOut []byte) error {
		started()
		stdout.write(out)
		stderr.write(errOut)
		return nil
	}, api.EndWithProcessHeader)
	stdout.flush()
	stderr.flush()
	if err != nil && alive.Err() != nil && ctx.Err() == nil {
		return g.Explain(errors.New("its VM stopped"))
	}
	return err
}

func (g *guest) cut(ctx context.Context) (*snapshot.Snapshot, error) {
	ctx, cancel := context.WithTimeout(ctx, writeOutTimeout)
	defer cancel()
	return g.Cut(ctx, machine.StayFrozen)
}

// launch is how a disk becomes a template.
type launch struct {
	template.Startup
	// warmUp puts what its sandboxes will run in the page cache, where all of them share it.
	warmUp    string
	minFreeMB int
	noLogin   bool // for the start and ready commands
	log       logger
}

// launch starts disk, and returns a held, durable snapshot of it once it is ready.
func (s *Service) launch(ctx context.Context, disk *snapshot.Snapshot, l launch) (*snapshot.Snapshot, error) {
	g, err := startGuest(ctx, s.Runtime, disk)
	if err != nil {
		return nil, err
	}
	defer g.Stop()
	ready, cancel := context.WithTimeout(ctx, readyTimeout)
	defer cancel()
	if err := g.run(ready, cmp.Or(l.warmUp, "true"), new(lastLines)); err != nil {
		return nil, fmt.Errorf("the template cannot run a command: %w", err)
	}
	if err := g.checkRoom(ready, l.minFreeMB); err != nil {
		return nil, err
	}
	g.envd.NoLogin = l.noLogin
	if err := g.startUp(ready, l); err != nil {
		return nil, err
	}
	g.Settle(ctx)
	synced, cancel := context.WithTimeout(ctx, writeOutTimeout)
	defer cancel()
	snap, err := g.CaptureTemplate(synced)
	if err != nil {
		return nil, err
	}
	g.Stop()
	if err := snap.Durability.Wait(ctx); err != nil {
		snap.Release()
		return nil, err
	}
	return snap, nil
}

func (g *guest) checkRoom(ctx context.Context, wantMB int) error {
	if wantMB == 0 {
		return nil
	}
	var disk struct {
		Total int `json:"disk_total"`
		Used  int `json:"disk_used"`
	}
	if err := g.envd.Get(ctx, "/metrics", &disk); err != nil {
		return fmt.Errorf("measure the free disk space: %w", err)
	}
	if free := (disk.Total - disk.Used) >> 20; free < wantMB {
		return fmt.Errorf("minFreeDiskMb asks for %d MiB, and the disk has %d MiB free", wantMB, free)
	}
	return nil
}

// startUp leaves the start command running, and returns once the ready command has succeeded.
func (g *guest) startUp(ctx context.Context, l launch) error {
	if l.Startup == (template.Startup{}) {
		return nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	var starter sync.WaitGroup
	defer starter.Wait()
	defer cancel(nil)
	if l.Start != "" {
		l.log.logf("info", "Running the start command: %s", l.Start)
		started := make(chan struct{})
		starter.Go(func() {
			if err := g.runAndTell(ctx, l.Start, l.log, sync.OnceFunc(func() { close(started) })); err != nil {
				cancel(fmt.Errorf("the start command failed: %w", err))
			}
		})
		select {
		case <-started:
		case <-ctx.Done():
		}
	}
	return g.awaitReady(ctx, cmp.Or(l.Ready, defaultReady), l.log)
}

func (g *guest) awaitReady(ctx context.Context, command string, log logger) error {
	log.logf("info", "Waiting for the ready command: %s", command)
	var failure error
	var output *lastLines
	for wait := firstReadyRetry; ctx.Err() == nil; wait = min(2*wait, lastReadyRetry) {
		attempt := new(lastLines)
		err := g.run(ctx, `PATH=$PATH:`+api.ReadyTools+"\n"+command, attempt)
		if err == nil {
			return nil
		}
		if ctx.Err() == nil {
			failure, output = err, attempt
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
		case <-g.Done():
			return err
		}
	}
	if cause := context.Cause(ctx); !errors.Is(cause, context.DeadlineExceeded) {
		return cause
	}
	if failure == nil {
		return fmt.Errorf("the ready command did not end in %v", readyTimeout)
	}
	return fmt.Errorf("the ready command did not succeed in %v: %w%s", readyTimeout, failure, output)
}

// lastLines is a log that keeps only the end of the output.
type lastLines []string

func (l *lastLines) logOutput(line []byte) {
	*l = append((*l)[max(0, len(*l)+1-tailLines):], clip(string(line)))
}

// String is for the end of an error's message.
func (l *lastLines) String() string {
	if len(*l) == 0 {
		return ""
	}
	return fmt.Sprintf("; it printed %q", strings.Join(*l, "\n"))
}

func (*lastLines) logf(string, string, ...any) {}
