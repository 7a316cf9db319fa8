package client

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
	"agentenv/internal/e2b"
)

func pauseCommand() *cobra.Command {
	var diskOnly bool
	cmd := &cobra.Command{
		Use:               "pause SANDBOX...",
		Short:             "Save sandboxes and stop them",
		Args:              takes(1, -1),
		ValidArgsFunction: completeAll(sandboxes("running")),
		RunE: calling(func(c caller, ids []string) error {
			return c.each(ids, func(id string) error {
				return c.onSandbox(http.MethodPost, id, "/pause", map[string]bool{"memory": !diskOnly}, nil)
			})
		}),
	}
	cmd.Flags().BoolVar(&diskOnly, "disk-only", false, "keep the files but not the memory or processes")
	return cmd
}

func resumeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "resume SANDBOX...",
		Short:             "Let paused sandboxes run again",
		Args:              takes(1, -1),
		ValidArgsFunction: completeAll(sandboxes("paused")),
	}
	lifetime := lifetimeFlag(cmd)
	cmd.RunE = calling(func(c caller, ids []string) error {
		return c.each(ids, func(id string) error {
			return c.onSandbox(http.MethodPost, id, "/connect", map[string]seconds{"timeout": *lifetime}, nil)
		})
	})
	return cmd
}

func rollbackCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "rollback SANDBOX SNAPSHOT",
		Short:   "Reset a sandbox, in place, to a snapshot or a template",
		Example: "  saved=$(aenv snapshot create $id)\n  aenv rollback $id $saved",
		Args:    takes(2, 2),
		ValidArgsFunction: func(cmd *cobra.Command, args []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
			if len(args) == 1 {
				return offer(cmd, startable, nil, prefix)
			}
			return completeFirst(sandboxes(everyState))(cmd, args, prefix)
		},
	}
	var lifetime seconds
	cmd.Flags().Var(&lifetime, "timeout", "`time` from now until it expires; without this, a running sandbox keeps its deadline")
	diskOnly := cmd.Flags().Bool("disk-only", false, "take the snapshot's files but not its memory or processes")
	cmd.RunE = calling(func(c caller, args []string) error {
		request := map[string]any{"snapshotID": args[1], "memory": !*diskOnly}
		if cmd.Flags().Changed("timeout") {
			request["timeout"] = lifetime
		}
		return c.onSandbox(http.MethodPost, args[0], "/rollback", request, nil)
	})
	return cmd
}

func timeoutCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "timeout SANDBOX TIME",
		Short:             "Have a sandbox expire this long from now",
		Example:           "  aenv timeout $id 600\n  aenv timeout $id 2h",
		Args:              takes(2, 2),
		ValidArgsFunction: completeFirst(sandboxes("running")),
		RunE: calling(func(c caller, args []string) error {
			var lifetime seconds
			if err := lifetime.Set(args[1]); err != nil {
				return fmt.Errorf("%q will not do: %w", args[1], err)
			}
			return c.onSandbox(http.MethodPost, args[0], "/timeout", map[string]seconds{"timeout": lifetime}, nil)
		}),
	}
}

func deleteCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "delete SANDBOX...",
		Aliases:           []string{"rm"},
		SuggestFor:        []string{"kill"},
		Short:             "Delete sandboxes, in any state",
		Args:              takes(1, -1),
		ValidArgsFunction: completeAll(sandboxes(everyState)),
		RunE: calling(func(c caller, ids []string) error {
			return c.each(ids, func(id string) error { return c.onSandbox(http.MethodDelete, id, "", nil, nil) })
		}),
	}
}

func forkCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "fork SANDBOX",
		Short:             "Start copies of a running sandbox, processes and all, and print their ids",
		Args:              takes(1, 1),
		ValidArgsFunction: completeFirst(sandboxes("running")),
	}
	count, lifetime := cmd.Flags().IntP("count", "n", 1, "`number` of copies"), lifetimeFlag(cmd)
	cmd.RunE = calling(func(c caller, args []string) error { return c.fork(args[0], *count, *lifetime) })
	return cmd
}

// fork prints the copies that started even if others did not, as they must be deleted.
func (c caller) fork(id string, count int, lifetime seconds) error {
	var results []struct {
		Sandbox whole[sandbox]
		Error   *e2b.Error
	}
	if err := c.onSandbox(http.MethodPost, id, "/fork", map[string]any{"count": count, "timeout": lifetime}, &results); err != nil {
		return err
	}
	var children []whole[sandbox]
	var cause string
	for _, r := range results {
		if r.Error != nil {
			cause = r.Error.Message
		} else {
			children = append(children, r.Sandbox)
		}
	}
	err := session.PrintIDs(c.cmd, children, column(children, sandbox.id)...)
	if len(children) < count {
		err = errors.Join(err, fmt.Errorf("%d of %d copies did not start: %s", count-len(children), count, cause))
	}
	return err
}
