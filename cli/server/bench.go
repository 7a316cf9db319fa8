package server

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"agentenv/bench"
	"agentenv/internal/isolate"
	"agentenv/template"
)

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
	cmd.Flags().IntVar(&load.Forks, "forks", 16, "children of each fork")
	cmd.Flags().IntVar(&load.DirtyMB, "dirty-mb", 256, "memory, in MiB, that a guest changes before a dirty snapshot")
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
		if *asJSON {
			return json.NewEncoder(cmd.OutOrStdout()).Encode(report)
		}
		return report.Print(cmd.OutOrStdout())
	}
	return cmd
}

// runBench gives its server a home inside the real one, so that it is on the same disk.
func runBench(cmd *cobra.Command, s settings, load bench.Load) (_ bench.Report, err error) {
	slog.SetDefault(slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: slog.LevelError})))
	if err := os.MkdirAll(s.home, 0o755); err != nil {
		return bench.Report{}, err
	}
	downloads := s.binDir()
	if s.home, err = os.MkdirTemp(s.home, "bench-"); err != nil {
		return bench.Report{}, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(s.home)) }()
	if err := os.Symlink(downloads, s.binDir()); err != nil {
		return bench.Report{}, err
	}
	s.listen, s.repository = "127.0.0.1:0", repoSettings{} // one in its own home, not the operator's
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
		Load: load, Client: n.client(), Template: template.Base, Quiesce: n.runtime.Wait,
		Snapshot: base, Repo: n.storage.Repo(), Driver: n.driver, Network: n.links,
		Frontend: n.storage.Status().Frontend, Dir: filepath.Join(s.home, "floor"), Progress: cmd.ErrOrStderr(),
	})
}
