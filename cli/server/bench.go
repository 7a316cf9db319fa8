package server

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"agentenv/bench"
	"agentenv/internal/isolate"
	"agentenv/storage"
	"agentenv/template"
)

// densityGuests is how many guests the targets for density are stated for.
const densityGuests = 16

func benchCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Time each operation beside the bare VMM's",
		Long:  "Time each operation through the HTTP API, beside the bare VMM's time for the same step.\nIt starts a server of its own, in a network namespace with no uplink.",
		Args:  cobra.NoArgs,
	}
	var load bench.Load
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.Flags().IntVar(&load.Rounds, "rounds", 20, "samples of each quick operation; slow ones get a quarter as many")
	cmd.Flags().StringSliceVar(&load.Parts, "parts", bench.Parts, "`names` of the parts to run")
	cmd.Flags().IntSliceVar(&load.Forks, "forks", []int{16, 100}, "`counts` of children to fork")
	cmd.Flags().IntVar(&load.WriteMB, "write-mb", 1024, "what a guest writes to its disk, in MiB, before a snapshot of it writing")
	cmd.Flags().IntVar(&load.Series, "series", 300, "creates in a row")
	cmd.Flags().IntVar(&load.Burst, "burst", 200, "creates at once")
	cmd.Flags().IntVar(&load.DirtyMB, "dirty-mb", 256, "memory, in MiB, that a guest changes before a dirty capture")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := load.Check(s.base); err != nil {
			return err
		}
		if err := isolate.Enter(); err != nil {
			return err
		}
		report, err := runBench(cmd, *s, load)
		if err != nil {
			return err
		}
		if slices.Contains(load.Parts, bench.PartDensity) {
			density, err := runDensity(cmd, *s, densityGuests)
			if err != nil { // the rest took long, and still stands
				return errors.Join(err, printReport(cmd.OutOrStdout(), report, *asJSON))
			}
			report.Density = &density
		}
		if slices.Contains(load.Parts, bench.PartPaused) {
			paused, err := runPaused(cmd, *s, bench.DefaultPausedLoad())
			if err != nil {
				return errors.Join(err, printReport(cmd.OutOrStdout(), report, *asJSON))
			}
			report.Paused = &paused
		}
		if slices.Contains(load.Parts, bench.PartNetwork) {
			network, err := runNetwork(cmd, bench.DefaultNetworkLoad())
			if err != nil {
				return errors.Join(err, printReport(cmd.OutOrStdout(), report, *asJSON))
			}
			report.Network = &network
		}
		return printReport(cmd.OutOrStdout(), report, *asJSON)
	}
	cmd.AddCommand(benchStorageCommand(s), benchDensityCommand(s), benchPausedCommand(s), benchNetworkCommand(), benchClusterCommand(s))
	return cmd
}

func printReport(w io.Writer, report interface{ Print(io.Writer) error }, asJSON bool) error {
	if asJSON {
		return json.NewEncoder(w).Encode(report)
	}
	return report.Print(w)
}

// benchDir makes a directory inside the real home, so that it is on the same disk. It also hushes the log.
func benchDir(cmd *cobra.Command, s settings) (string, error) {
	slog.SetDefault(slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: slog.LevelError})))
	if err := os.MkdirAll(s.home, 0o755); err != nil {
		return "", err
	}
	return os.MkdirTemp(s.home, "bench-")
}

// moveTo makes the settings those of a server that keeps everything in home, and shares only the downloaded programs.
func (s *settings) moveTo(home string) error {
	if err := os.MkdirAll(home, 0o755); err != nil {
		return err
	}
	downloads := s.binDir()
	s.home, s.cacheDir, s.listen, s.repository = home, storage.Dirs(home).Cache(), "127.0.0.1:0", repoSettings{}
	if err := os.Symlink(downloads, s.binDir()); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func runBench(cmd *cobra.Command, s settings, load bench.Load) (_ bench.Report, err error) {
	dir, err := benchDir(cmd, s)
	if err != nil {
		return bench.Report{}, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if err := s.moveTo(dir); err != nil {
		return bench.Report{}, err
	}
	fmt.Fprintln(cmd.ErrOrStderr(), "starting a server")
	n, err := startNode(cmd.Context(), &s)
	if err != nil {
		return bench.Report{}, err
	}
	defer func() { err = errors.Join(err, n.stop()) }()
	_, base, err := n.templates.Resolve(template.Ref{Name: template.Base})
	if err != nil {
		return bench.Report{}, err
	}
	defer base.Release()
	return bench.Run(cmd.Context(), bench.Config{
		Load: load, Client: n.client(), Template: template.Base, Pools: n.runtime,
		Snapshot: base, Repo: n.storage.Repo(), Driver: n.driver, Kernel: n.runtime.Guest().Kernel, Network: n.links,
		Frontend: n.storage.Status().Frontend, Dir: filepath.Join(s.home, "floor"), Progress: cmd.ErrOrStderr(),
	})
}
