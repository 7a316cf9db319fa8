// Package cli is the aenv command. cli/client has the commands that call a server,
// and cli/server, on x86-64 Linux only, those that run one.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"agentenv/cli/build"
	"agentenv/cli/client"
	"agentenv/cli/internal/session"
	"agentenv/internal/version"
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
	return report(ctx, os.Stderr, newRoot().ExecuteContext(ctx))
}

// report says what went wrong, and chooses the exit status.
func report(ctx context.Context, w io.Writer, err error) int {
	if err == nil {
		return 0
	}
	if failed, ok := errors.AsType[*fs.PathError](err); ok && failed.Path == os.Stdout.Name() && errors.Is(err, syscall.EPIPE) {
		return 128 + int(syscall.SIGPIPE) // as in `aenv ls | head`, which is no news
	}
	exit, chosen := errors.AsType[session.Exit](err)
	switch {
	case chosen && exit.Err == nil:
		return exit.Status
	case ctx.Err() != nil && (errors.Is(err, context.Canceled) || errors.Is(err, context.Cause(ctx))):
		fmt.Fprintln(w, "aenv: interrupted")
		return 128 + int(syscall.SIGINT)
	}
	fmt.Fprint(w, "aenv: ")
	for line := range strings.Lines(err.Error()) { // it may quote a guest
		fmt.Fprintln(w, session.Printable(strings.ReplaceAll(strings.TrimRight(line, "\r\n"), "\t", "  ")))
	}
	return cmp.Or(exit.Status, 1)
}

// The headings of --help.
const (
	sandboxes = "Sandboxes:"
	templates = "Templates and images:"
	hosting   = "Running a server:"
	others    = "Others:"
)

func newRoot() *cobra.Command {
	cobra.EnableCommandSorting = false // they are in the order of use
	root := &cobra.Command{
		Use:           "aenv",
		Short:         "microVM sandboxes for reinforcement learning, behind the E2B API",
		Version:       version.This().String(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	add(root, sandboxes, calling(client.SandboxCommands()...))
	add(root, templates, calling(build.Commands()...))
	add(root, templates, calling(client.TemplateCommands()...))
	add(root, hosting, serverCommands())
	add(root, hosting, calling(client.StorageCommands()...))
	add(root, hosting, calling(client.TeamCommands()...))
	add(root, hosting, calling(client.NodeCommand()))
	add(root, others, calling(client.AuthCommand()))
	add(root, others, []*cobra.Command{versionCommand()})
	root.SetVersionTemplate("aenv {{.Version}}\n")
	root.SetHelpCommandGroupID(others)
	root.SetCompletionCommandGroupID(others)
	return root
}

// calling gives commands the flags that choose a server.
func calling(commands ...*cobra.Command) []*cobra.Command {
	for _, cmd := range commands {
		session.AddFlags(cmd)
	}
	return commands
}

func add(root *cobra.Command, heading string, commands []*cobra.Command) {
	for _, cmd := range commands {
		if !root.ContainsGroup(heading) {
			root.AddGroup(&cobra.Group{ID: heading, Title: heading})
		}
		cmd.GroupID = heading
		root.AddCommand(cmd)
	}
}
