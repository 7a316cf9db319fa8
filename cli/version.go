package cli

import (
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"agentenv/internal/version"
)

func versionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print this program's version",
		Long:  "Print this program's version. A server gives its own as the metric aenv_build_info.",
		Args:  cobra.NoArgs,
	}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *asJSON {
			return json.NewEncoder(cmd.OutOrStdout()).Encode(version.This())
		}
		_, err := fmt.Fprintln(cmd.OutOrStdout(), "aenv", version.This())
		return err
	}
	return cmd
}
