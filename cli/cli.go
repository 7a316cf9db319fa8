// Package cli is the aenv command: its settings, and the wiring of every other
// package into a server.
package cli

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"agentenv/storage"
)

// Main runs the command line and returns the exit status.
func Main() int {
	// A second signal is ignored too: a server that is stopping is saving sandboxes.
	signals := []os.Signal{syscall.SIGINT, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	defer stop()
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // nor may the end of its log's reader kill it
	if err := newRoot().ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "aenv:", err)
		return 1
	}
	return 0
}

func newRoot() *cobra.Command {
	s := new(settings)
	root := &cobra.Command{
		Use:           "aenv",
		Short:         "microVM sandboxes for reinforcement learning, behind the E2B API",
		Long:          "microVM sandboxes for reinforcement learning, behind the E2B API.\n\nEach global flag is also a variable (--base-cpus is AENV_BASE_CPUS) and a key of\nthe configuration file (base_cpus). A flag beats a variable, which beats the file.",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	flags := root.PersistentFlags()
	s.define(flags)
	root.PersistentPreRunE = func(*cobra.Command, []string) error {
		if err := s.load(flags, os.LookupEnv); err != nil {
			return err
		}
		slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: s.logLevel})))
		return nil
	}
	root.AddCommand(setupCommand(s), doctorCommand(s), serveCommand(s), envCommand(s), benchCommand(s), storageCommand())
	return root
}

const storageCommandName = "storage-process"

// storageCommand takes no settings, and no signal stops it: the server does,
// once the guests that depend on it are safe.
func storageCommand() *cobra.Command {
	return &cobra.Command{
		Use:              storageCommandName,
		Hidden:           true,
		PersistentPreRun: func(*cobra.Command, []string) {},
		RunE:             func(_ *cobra.Command, args []string) error { return storage.Serve(args) },
	}
}
