package server

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"agentenv/bench"
	"agentenv/internal/isolate"
	"agentenv/storage"
	"agentenv/template"
)

func benchStorageCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "storage",
		Short: "Measure cold starts, compaction and reads",
		Long: "Measure cold starts, compaction and reads, each beside its floor.\n" +
			"It starts servers and a store of its own, in a network namespace with no uplink.",
		Args: cobra.NoArgs,
	}
	var load bench.StorageLoad
	f := cmd.Flags()
	asJSON := f.Bool("json", false, "print JSON")
	f.StringSliceVar(&load.Parts, "parts", nil, "`names` of the parts to run, among "+strings.Join(bench.StorageParts(), ", ")+" (default all that can run here)")
	f.StringVar(&load.Root, "root", "", "cold: tar `file` of the template's files, which scripts/packages-root.sh makes")
	f.StringVar(&load.Keep, "keep", "", "cold: `directory` in which to keep the converted tar for later runs")
	f.StringVar(&load.Command, "command", "python3 -c 'import numpy'", "cold: the first `command`")
	f.DurationVar(&load.Latency, "latency", 20*time.Millisecond, "cold: `time` that the store adds to each request")
	f.IntVar(&load.Starts, "starts", 7, "cold: samples of each kind of start")
	f.IntVar(&load.Rounds, "rounds", 200, "churn: times to overwrite, pause and resume")
	f.IntVar(&load.ChurnMB, "churn-mb", 20, "churn: size, in MiB, of the file that is overwritten")
	f.IntVar(&load.Turns, "turns", 9, "reads and devices: turns that each takes")
	f.DurationVar(&load.Turn, "turn", 500*time.Millisecond, "reads and devices: `time` of a turn")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if err := load.Check(); err != nil {
			return err
		}
		s.pools.Warm = 0 // a start from a pool would read nothing
		if err := isolate.Enter(); err != nil {
			return err
		}
		dir, err := benchDir(cmd, *s)
		if err != nil {
			return err
		}
		report, err := bench.RunStorage(cmd.Context(), bench.StorageConfig{
			StorageLoad: load, Start: s.startForBench, Guest: s.base, HostCPU: cpuModel(), Dir: dir, Progress: cmd.ErrOrStderr(),
			StorageCommand: []string{"/proc/self/exe", storageCommandName},
		})
		if err := errors.Join(err, os.RemoveAll(dir)); err != nil {
			return err
		}
		return printReport(cmd.OutOrStdout(), report, *asJSON)
	}
	return cmd
}

func (s *settings) startForBench(ctx context.Context, want bench.Node) (*bench.Server, error) {
	own := *s
	if err := own.moveTo(string(want.Dirs)); err != nil {
		return nil, err
	}
	if want.OSS != nil {
		own.repository = repoSettings{backend: repoOSS, oss: *want.OSS}
	}
	n, err := startNode(ctx, &own)
	if err != nil {
		return nil, err
	}
	return &bench.Server{
		Client: n.client(), Host: bench.NewHost(cpuModel(), n.driver, n.storage.Status().Frontend), Repo: n.storage.Repo(),
		Cache: own.cacheDir, Layers: n.layersOf, Quiesce: n.runtime.Settle, DrainPools: n.runtime.DrainPools, Stop: n.stop,
		Sandboxes: n.sandboxes, Records: n.records, Snapshots: n.snapshots, Loading: n.loading,
	}, nil
}

func (n *node) layersOf(ctx context.Context, name string) ([]storage.Layer, error) {
	_, snap, err := n.templates.Resolve(template.Ref{Name: name})
	if err != nil {
		return nil, err
	}
	defer snap.Release()
	if err := snap.Durability.Wait(ctx); err != nil {
		return nil, err
	}
	durable := snap.Compacted()
	defer durable.Release()
	return n.snapshots.Describe(slices.Concat(durable.Disk, durable.Tools, durable.Memory)), nil
}
