package server

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"agentenv/bench"
	"agentenv/internal/isolate"
)

func benchDensityCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "density",
		Short: "Count the memory that idle guests take",
		Long: "Count all of the host's memory while guests idle, work, and are paused and resumed. Run nothing else meanwhile.\n" +
			"It starts a server of its own, in a network namespace with no uplink.",
		Args: cobra.NoArgs,
	}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	guests := cmd.Flags().Int("guests", 16, "guests that run at once")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := (bench.DensityConfig{Guests: *guests, Guest: s.base}).Check(); err != nil {
			return err
		}
		if err := isolate.Enter(); err != nil {
			return err
		}
		report, err := runDensity(cmd, *s, *guests)
		if err != nil {
			return err
		}
		return printReport(cmd.OutOrStdout(), report, *asJSON)
	}
	return cmd
}

// runDensity needs an isolated process in which no other server is running.
func runDensity(cmd *cobra.Command, s settings, guests int) (bench.DensityReport, error) {
	dir, err := benchDir(cmd, s)
	if err != nil {
		return bench.DensityReport{}, err
	}
	report, err := bench.RunDensity(cmd.Context(), bench.DensityConfig{
		Guests: guests, Start: s.startForBench, Guest: s.base, ReclaimAfter: s.reclaim.after, KSM: s.reclaim.ksm,
		Dir: dir, Progress: cmd.ErrOrStderr(),
	})
	return report, errors.Join(err, os.RemoveAll(dir))
}
