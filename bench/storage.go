package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"agentenv/internal/e2b"
	"agentenv/internal/sleep"
	"agentenv/repo"
	"agentenv/sandbox"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/vmm"
)

// StorageLoad is what to measure of storage, and how much of it to do.
type StorageLoad struct {
	// Parts is empty for all that can run here.
	Parts []string `json:"parts"`

	Root    string        `json:"root"` // a tar of the cold start's files
	Keep    string        `json:"-"`    // a directory in which their conversion outlasts the run
	Command string        `json:"command"`
	Latency time.Duration `json:"latencyNs"`
	Starts  int           `json:"starts"`

	Rounds  int `json:"rounds"`
	ChurnMB int `json:"churnMB"`

	Turns int           `json:"turns"`
	Turn  time.Duration `json:"turnNs"`
}

// Check refuses a load that is unbounded or names no part.
func (l StorageLoad) Check() error {
	for _, name := range l.Parts {
		if !slices.Contains(StorageParts(), name) {
			return fmt.Errorf("parts must be among %s, not %q", strings.Join(StorageParts(), ", "), name)
		}
	}
	switch {
	case l.Latency < 0 || l.Latency > time.Second:
		return fmt.Errorf("latency must be from 0 to 1s, not %v", l.Latency)
	case l.Starts < 1 || l.Starts > 100:
		return fmt.Errorf("starts must be from 1 to 100, not %d", l.Starts)
	case l.Rounds < earlyRound || l.Rounds > 10_000:
		return fmt.Errorf("rounds must be from %d to 10000, not %d", earlyRound, l.Rounds)
	case l.ChurnMB < 1 || l.ChurnMB > 1024:
		return fmt.Errorf("churn-mb must be from 1 to 1024, not %d", l.ChurnMB)
	case l.Turns < 1 || l.Turns > 100:
		return fmt.Errorf("turns must be from 1 to 100, not %d", l.Turns)
	case l.Turn < 10*time.Millisecond || l.Turn > time.Minute:
		return fmt.Errorf("turn must be from 10ms to 1m, not %v", l.Turn)
	}
	return nil
}

// Node is a server to start. Its repository and its cache are in its home, unless OSS is set.
type Node struct {
	Dirs storage.Dirs
	OSS  *repo.OSS
}

// Server is a started Node.
type Server struct {
	Client *e2b.Client
	Host   Host
	Repo   *repo.Repo
	Cache  string // its directory
	// Layers describes all those of a template, once they are durable.
	Layers func(ctx context.Context, template string) ([]storage.Layer, error)
	// Quiesce and DrainPools are as Settle and DrainPools in Pools.
	Quiesce    func()
	DrainPools func()
	Stop       func() error

	Sandboxes *sandbox.Manager
	Records   *sandbox.Records
	Snapshots *snapshot.Store
	// Loading is the part of its start that took up the records and their snapshots.
	Loading time.Duration
}

// StorageConfig is how to start servers, and where.
type StorageConfig struct {
	StorageLoad
	Start    func(context.Context, Node) (*Server, error)
	Guest    vmm.Shape
	HostCPU  string
	Dir      string // each part makes a directory in it
	Progress io.Writer

	// StorageCommand is as storage.Config.Command.
	StorageCommand []string
}

// storageRun is a run's settings, and what it has found so far.
type storageRun struct {
	StorageConfig
	report StorageReport
}

// part is one table of the report.
type part struct {
	name string
	// lacks names the program, device or input that is missing.
	lacks func(*storageRun) error
	// run has an empty directory to itself.
	run func(r *storageRun, ctx context.Context, dir string) error
}

var parts = []part{
	{"cold", (*storageRun).coldLacks, (*storageRun).cold},
	{"churn", nil, (*storageRun).churn},
	{"stack", nil, (*storageRun).stack},
	{"device", (*storageRun).deviceLacks, (*storageRun).device},
}

// StorageParts names what RunStorage can measure.
func StorageParts() (names []string) {
	for _, p := range parts {
		names = append(names, p.name)
	}
	return names
}

// RunStorage measures the parts in turn. One that cannot run here is an error if it
// was asked for by name, and is otherwise listed in the report.
func RunStorage(ctx context.Context, cfg StorageConfig) (StorageReport, error) {
	r := &storageRun{cfg, StorageReport{Host: NewHost(cfg.HostCPU, nil, ""), Guest: cfg.Guest, Load: cfg.StorageLoad}}
	var chosen []part
	for _, p := range parts {
		named := slices.Contains(cfg.Parts, p.name)
		if !named && len(cfg.Parts) > 0 {
			continue
		}
		var lack error
		if p.lacks != nil {
			lack = p.lacks(r)
		}
		switch {
		case lack == nil:
			chosen = append(chosen, p)
		case named:
			return StorageReport{}, fmt.Errorf("the part %s cannot run: %w", p.name, lack)
		default:
			r.report.NotRun = append(r.report.NotRun, NotRun{p.name, lack.Error()})
		}
	}
	for _, p := range chosen {
		dir := filepath.Join(cfg.Dir, p.name)
		err := os.Mkdir(dir, 0o755)
		if err == nil {
			err = errors.Join(p.run(r, ctx, dir), os.RemoveAll(dir))
		}
		if err != nil {
			return StorageReport{}, fmt.Errorf("%s: %w", p.name, err)
		}
	}
	return r.report, nil
}

func (r *storageRun) sayf(format string, args ...any) { fmt.Fprintf(r.Progress, format+"\n", args...) }

// withServer starts a server for use, and stops it.
func (r *storageRun) withServer(ctx context.Context, node Node, use func(*Server) error) error {
	s, err := r.Start(ctx, node)
	if err != nil {
		return err
	}
	r.report.Host = s.Host
	return errors.Join(use(s), s.Stop())
}

// awaitSteady returns what look gives once that has stayed the same for a whole period.
func awaitSteady[T comparable](ctx context.Context, period time.Duration, look func() T) (T, error) {
	last := look()
	for range 600 {
		if err := sleep.OrErr(ctx, period); err != nil {
			return last, err
		}
		now := look()
		if now == last {
			return now, nil
		}
		last = now
	}
	return last, errors.New("the server does not come to rest")
}
