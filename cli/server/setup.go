package server

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"agentenv/balloon"
	"agentenv/host"
)

func (s *settings) hostOptions() (host.Options, error) {
	envd, err := envdPath()
	return host.Options{
		GuestDir: s.guestDir, BinDir: s.binDir(), Envd: envd,
		VMM: s.vmm, FirecrackerURL: s.firecrackerURL, Network: s.network,
		Swap: balloon.Swap(s.reclaim.swap), KSM: s.reclaim.ksm,
	}, err
}

func setupCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{Use: "setup", Short: "Install what the server needs on this machine", Args: cobra.NoArgs}
	interpreter := cmd.Flags().Bool("code-interpreter", false, "also build the image of the template code-interpreter-v1")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		options, err := s.hostOptions()
		if err != nil {
			return err
		}
		options.Extras.Interpreter, options.Progress = *interpreter, cmd.ErrOrStderr()
		return host.Setup(cmd.Context(), options)
	}
	return cmd
}

func doctorCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{Use: "doctor", Short: "Say what this machine lacks, and how to fix it", Args: cobra.NoArgs}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		options, err := s.hostOptions()
		if err != nil {
			return err
		}
		findings := host.Doctor(cmd.Context(), options)
		if *asJSON {
			err = json.NewEncoder(cmd.OutOrStdout()).Encode(findings)
		} else {
			table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
			for _, f := range findings {
				fmt.Fprintf(table, "%s\t%s\t%s\n", f.Level, f.Name, f.Detail)
				if f.Fix != "" {
					fmt.Fprintf(table, "\t\tfix: %s\n", f.Fix)
				}
			}
			err = table.Flush()
		}
		if slices.ContainsFunc(findings, func(f host.Finding) bool { return f.Level == host.Fail }) {
			return errors.New("this machine cannot run sandboxes yet")
		}
		return err
	}
	return cmd
}
