package client

import (
	"context"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
)

// completionWait is as long as a shell may hang on the Tab key.
const completionWait = 5 * time.Second

// choices asks the server what a word could be.
type choices func(caller) ([]cobra.Completion, error)

func sandboxes(states string) choices {
	return func(c caller) ([]cobra.Completion, error) {
		found, err := c.sandboxes(url.Values{"state": {states}})
		return column(found, func(s sandbox) cobra.Completion {
			return cobra.CompletionWithDesc(s.ID, session.Printable(s.template()+", "+s.State))
		}), err
	}
}

func templateNames(c caller) ([]cobra.Completion, error) {
	found, err := c.templates()
	return slices.Concat(column(found, func(t template) []string { return t.Aliases })...), err
}

func snapshotNames(c caller) ([]cobra.Completion, error) {
	found, err := c.snapshots(nil)
	return column(found, snapshot.id), err
}

func startable(c caller) ([]cobra.Completion, error) {
	templates, err := templateNames(c)
	if err != nil {
		return nil, err
	}
	snapshots, err := snapshotNames(c)
	return append(templates, snapshots...), err
}

// offer is silent about failures, which would land in the middle of the user's line.
func offer(cmd *cobra.Command, find choices, typed []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
	c, err := newCaller(cmd)
	if err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	var cancel context.CancelFunc
	c.ctx, cancel = context.WithTimeout(c.ctx, completionWait)
	defer cancel()
	found, _ := find(c)
	return slices.DeleteFunc(found, func(choice cobra.Completion) bool {
		word, _, _ := strings.Cut(choice, "\t")
		return !strings.HasPrefix(word, prefix) || slices.Contains(typed, word)
	}), cobra.ShellCompDirectiveNoFileComp
}

// completeAll completes every argument, each choice once.
func completeAll(find choices) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
		return offer(cmd, find, args, prefix)
	}
}

// completeValue completes a flag.
func completeValue(find choices) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
		return offer(cmd, find, nil, prefix)
	}
}

// completeFirst completes the first argument, and leaves to the shell those that are local paths.
func completeFirst(find choices, localPaths ...int) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
		switch {
		case len(args) == 0:
			return offer(cmd, find, nil, prefix)
		case slices.Contains(localPaths, len(args)):
			return nil, cobra.ShellCompDirectiveDefault
		}
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
}

func completeFlag(cmd *cobra.Command, name string, complete cobra.CompletionFunc) {
	if err := cmd.RegisterFlagCompletionFunc(name, complete); err != nil {
		panic(err) // the name is misspelled
	}
}
