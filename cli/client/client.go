// Package client is the commands that use a server's sandboxes, snapshots and templates.
//
// Invariants:
//   - Standard output holds only results. Notes go to standard error.
//   - The guest is hostile. Only a command's own output reaches the terminal
//     unescaped, and nothing that a guest names is written outside a download's
//     destination.
package client

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
	"agentenv/internal/e2b"
)

// SandboxCommands returns the commands that work on sandboxes.
func SandboxCommands() []*cobra.Command {
	return []*cobra.Command{
		startCommand(), connectCommand(), execCommand(), listCommand(), logsCommand(), uploadCommand(), downloadCommand(),
		pauseCommand(), resumeCommand(), forkCommand(), rollbackCommand(), timeoutCommand(), deleteCommand(), treeCommand(), topCommand(), netCommand(),
	}
}

// TemplateCommands returns those that work on what sandboxes start from.
func TemplateCommands() []*cobra.Command {
	return []*cobra.Command{templateCommand(), snapshotCommand()}
}

// caller is one run of a command, and its server.
type caller struct {
	*e2b.Client
	ctx        context.Context
	cmd        *cobra.Command
	sandboxURL string
}

func newCaller(cmd *cobra.Command) (caller, error) {
	server, err := session.Find(cmd)
	return caller{server.Client(), cmd.Context(), cmd, server.SandboxURL}, err
}

// calling makes a command's RunE.
func calling(run func(c caller, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		c, err := newCaller(cmd)
		if err != nil {
			return err
		}
		c.Partial = c.warnOfNodes()
		return plain(run(c, args))
	}
}

// plain drops the route from a failed request: the user typed a command, not that.
func plain(err error) error {
	if request, ok := err.(*url.Error); ok { //nolint:errorlint // what wraps it has more to say
		if errors.As(err, new(session.Misdirected)) {
			return request.Err
		}
		return fmt.Errorf("a request failed: %w", request.Err)
	}
	if reply, ok := errors.Unwrap(err).(*e2b.Error); ok && reply.Message != "" { //nolint:errorlint // likewise
		return errors.New(reply.Message)
	}
	return err
}

func (c caller) note(format string, args ...any) {
	fmt.Fprintln(c.cmd.ErrOrStderr(), session.Printable(fmt.Sprintf(format, args...)))
}

// each does something to all that was named, even if it fails for some.
func (c caller) each(names []string, do func(name string) error) (failures error) {
	for _, name := range names {
		err := plain(do(name))
		if c.ctx.Err() != nil || errors.As(err, new(session.Misdirected)) {
			return errors.Join(failures, err, c.ctx.Err())
		}
		if err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", name, err))
		}
	}
	return failures
}

var validID = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]*$`)

// onSandbox calls one of a sandbox's routes.
func (c caller) onSandbox(method, id, route string, in, out any) error {
	if err := checkID(id); err != nil {
		return err
	}
	return c.Call(c.ctx, method, "/sandboxes/"+id+route, in, out)
}

func checkID(id string) error {
	if !validID.MatchString(id) {
		return fmt.Errorf("%q is not a sandbox's id; `aenv ls` lists them", id)
	}
	return nil
}

// takes checks the number of arguments. A most of -1 is no limit.
func takes(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least {
			return fmt.Errorf("too few arguments; usage: %s", cmd.UseLine())
		}
		if most >= 0 && len(args) > most {
			return fmt.Errorf("%q is one argument too many; usage: %s", args[most], cmd.UseLine())
		}
		return nil
	}
}

// family makes a command that only holds others. Left to itself, cobra would
// answer a mistyped one with help and success.
func family(cmd *cobra.Command, members ...*cobra.Command) *cobra.Command {
	cmd.AddCommand(members...)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return cmd.Help()
		}
		names := make([]string, len(members))
		for i, member := range members {
			names[i] = member.Name()
		}
		return fmt.Errorf("%s has no command %q; it has %s", cmd.CommandPath(), args[0], strings.Join(names, ", "))
	}
	return cmd
}
