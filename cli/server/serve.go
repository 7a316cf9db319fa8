package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"agentenv/internal/e2b"
	"agentenv/template"
)

func serveCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the server",
		Long:  "Run the server. Stopping it pauses the running sandboxes, and the next start resumes them.\nSIGUSR2 stops it and leaves them running, for the next start to adopt.",
		Args:  cobra.NoArgs,
	}
	prove := cmd.Flags().Bool("prove", false, "once serving, run a command in one sandbox and print the lines to export")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if err := s.checkShared(); err != nil {
			return err
		}
		ctx := cmd.Context()
		leave := make(chan os.Signal, 1)
		signal.Notify(leave, syscall.SIGUSR2)
		n, err := startNode(ctx, s)
		if err != nil {
			return err
		}
		defer func() {
			if n.leaving {
				slog.Info("stopping, and leaving sandboxes running for the next start")
			} else {
				slog.Info("stopping: pausing sandboxes and waiting until they are durable")
			}
			err = errors.Join(err, n.stop())
		}()
		// This ends a `systemctl start`. Outside systemd it does nothing.
		if _, err := daemon.SdNotify(true, daemon.SdNotifyReady); err != nil {
			slog.Warn("could not tell systemd that the server has started", "error", err)
		}
		if *prove {
			said, err := tryOneSandbox(ctx, n.client())
			if err != nil {
				return fmt.Errorf("the server cannot run a sandbox: %w", err)
			}
			fmt.Fprintf(cmd.OutOrStdout(), "\n# A sandbox on %s says: %s\n# Ctrl-C stops the server. For the E2B SDKs, in another shell:\n", n.driver.Name(), said)
			if err := printExports(cmd.OutOrStdout(), n.url, n.key); err != nil {
				return err
			}
		}
		select {
		case <-ctx.Done():
			n.drainBeforeStop()
		case <-leave:
			n.leaving = true
		}
		return nil
	}
	return cmd
}

func tryOneSandbox(ctx context.Context, client *e2b.Client) (string, error) {
	sandbox, err := client.Create(ctx, map[string]any{"templateID": template.Base, "autoPause": false})
	if err != nil {
		return "", err
	}
	said, err := client.Envd(sandbox).Run(ctx, `echo "hello from $(whoami) on Linux $(uname -r)"`)
	return strings.TrimSpace(said), errors.Join(err, client.Call(context.WithoutCancel(ctx), http.MethodDelete, sandbox.Path(), nil, nil))
}
