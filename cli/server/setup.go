package server

import (
	"github.com/spf13/cobra"

	"agentenv/balloon"
	"agentenv/host"
	"agentenv/storage"
)

func (s *settings) hostOptions() (host.Options, error) {
	envd, err := envdPath()
	return host.Options{
		Home: s.home, GuestDir: s.guestDir, BinDir: s.binDir(), Envd: envd,
		VMM: s.vmm, FirecrackerURL: s.firecrackerURL, Network: s.network, NeedsUblk: s.disk == storage.FrontendUblk,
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
