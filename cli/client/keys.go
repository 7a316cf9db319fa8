package client

import (
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
)

// TeamCommands returns those that say who may use a server, and how much of it.
func TeamCommands() []*cobra.Command { return []*cobra.Command{keyCommand(), quotaCommand()} }

type apiKey struct {
	ID, Team, Name string
	CreatedAt      time.Time
	Key            string // only as it is created
}

func (k apiKey) id() string     { return k.ID }
func (apiKey) header() []string { return []string{"ID", "TEAM", "CREATED", "NAME"} }
func (k apiKey) row() []string  { return []string{k.ID, k.Team, localTime(k.CreatedAt), k.Name} }

func keyCommand() *cobra.Command {
	return family(
		&cobra.Command{Use: "key", Short: "Give teams their API keys"},
		createKeyCommand(),
		listKeysCommand(),
		&cobra.Command{
			Use:               "revoke ID...",
			Short:             "End keys; their teams keep all that they have",
			Args:              takes(1, -1),
			ValidArgsFunction: completeAll(keyIDs),
			RunE:              calling(caller.revokeKeys),
		},
	)
}

func createKeyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "create TEAM",
		Short:             "Print a new key for a team, which begins with its first",
		Args:              takes(1, 1),
		ValidArgsFunction: completeFirst(teamNames),
	}
	name := cmd.Flags().String("name", "", "`text` that says who or what has it")
	cmd.RunE = calling(func(c caller, args []string) error {
		if err := checkText(*name); err != nil {
			return err
		}
		var made whole[apiKey]
		if err := c.Call(c.ctx, http.MethodPost, "/keys", map[string]string{"team": args[0], "name": *name}, &made); err != nil {
			return err
		}
		c.note("Key %s is for the team %s. It cannot be shown again.", made.Fields.ID, made.Fields.Team)
		return session.PrintIDs(cmd, made, made.Fields.Key)
	})
	return cmd
}

func listKeysCommand() *cobra.Command {
	cmd := &cobra.Command{Short: "List keys, oldest first"}
	team := cmd.Flags().String("team", "", "only this `team`'s")
	completeFlag(cmd, "team", completeValue(teamNames))
	return listing(cmd, func(c caller) ([]whole[apiKey], error) {
		if cmd.Flags().Changed("team") && *team == "" {
			return nil, errEmptyFilter
		}
		return c.keys(*team)
	})
}

func (c caller) keys(team string) (keys []whole[apiKey], err error) {
	err = c.Call(c.ctx, http.MethodGet, "/keys?team="+url.QueryEscape(team), nil, &keys)
	return keys, err
}

func (c caller) revokeKeys(ids []string) error {
	for _, id := range ids {
		if strings.HasPrefix(id, "e2b_") || !validID.MatchString(id) { // not repeated, since it may be a key
			return errors.New("this takes the ids of keys, as `aenv key ls` shows them, and not the keys themselves")
		}
	}
	return c.each(ids, func(id string) error { return c.Call(c.ctx, http.MethodDelete, "/keys/"+id, nil, nil) })
}

func keyIDs(c caller) ([]cobra.Completion, error) {
	found, err := c.keys("")
	return column(found, func(k apiKey) cobra.Completion {
		return cobra.CompletionWithDesc(k.ID, session.Printable(k.Team+" "+k.Name))
	}), err
}

func teamNames(c caller) ([]cobra.Completion, error) {
	found, err := c.keys("")
	return slices.Compact(slices.Sorted(slices.Values(column(found, func(k apiKey) string { return k.Team })))), err
}
