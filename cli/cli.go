// Package cli is the aenv command. cli/client has the commands that call a server,
// and cli/server, on x86-64 Linux only, those that run one.
package cli

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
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
	root := &cobra.Command{
		Use:           "aenv",
		Short:         "microVM sandboxes for reinforcement learning, behind the E2B API",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.AddCommand(serverCommands()...)
	return root
}
