package server

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"agentenv/bench"
	"agentenv/internal/isolate"
)

func benchPausedCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "paused",
		Short: "Time a server's start and its lists with many paused sandboxes",
		Long: "Time a server's start and a page of its list, with many paused sandboxes and with a tenth and a hundredth as many.\n" +
			"It starts servers of its own, in a network namespace with no uplink.",
		Args: cobra.NoArgs,
	}
	load, f := bench.DefaultPausedLoad(), cmd.Flags()
	asJSON := f.Bool("json", false, "print JSON")
	f.IntVar(&load.Sandboxes, "sandboxes", load.Sandboxes, "paused sandboxes on the fullest server")
	f.IntVar(&load.Rounds, "rounds", load.Rounds, "turns that each server takes")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := load.Check(); err != nil {
			return err
		}
		if err := isolate.Enter(); err != nil {
			return err
		}
		report, err := runPaused(cmd, *s, load)
		if err != nil {
			return err
		}
		return printReport(cmd.OutOrStdout(), report, *asJSON)
	}
	return cmd
}

// runPaused needs an isolated process in which no other server is running.
func runPaused(cmd *cobra.Command, s settings, load bench.PausedLoad) (bench.PausedReport, error) {
	dir, err := benchDir(cmd, s)
	if err != nil {
		return bench.PausedReport{}, err
	}
	s.pools.Warm = 0 // a guest made ahead would compete with the lists
	report, err := bench.RunPaused(cmd.Context(), bench.PausedConfig{
		PausedLoad: load, Start: s.startForBench, Guest: s.base, Dir: dir, Progress: cmd.ErrOrStderr(),
	})
	return report, errors.Join(err, os.RemoveAll(dir))
}
