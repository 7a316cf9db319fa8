package client

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
)

// StorageCommands returns those that look after a server's repository.
func StorageCommands() []*cobra.Command {
	return []*cobra.Command{usageCommand(), collectCommand(), verifyCommand()}
}

type amount struct {
	Objects int
	Bytes   int64
}

func (a amount) row(label, note string) []string {
	return []string{label, session.Size(a.Bytes), strconv.Itoa(a.Objects), note}
}

var amountHeader = []string{"WHAT", "SIZE", "OBJECTS", ""}

type usage struct {
	Repository           string
	Named, Held, Garbage amount
	Nodes                []nodeUsage
	Cache                struct{ LimitBytes, UsedBytes, FetchedBytes int64 }
}

type nodeUsage struct {
	ID, Host      string
	Seen          time.Time
	Self, Stopped bool
	Held          amount
}

func (n nodeUsage) note() string {
	switch {
	case n.Self:
		return n.Host + ", this server"
	case n.Seen.IsZero():
		return "never heard from"
	case n.Stopped:
		return n.Host + ", stopped at " + localTime(n.Seen)
	}
	return n.Host + ", seen at " + localTime(n.Seen)
}

func (u usage) rows() [][]string {
	rows := [][]string{
		amount{u.Named.Objects + u.Held.Objects + u.Garbage.Objects, u.Named.Bytes + u.Held.Bytes + u.Garbage.Bytes}.row("repository", u.Repository),
		u.Named.row("  named", "templates, snapshots and images"),
		u.Held.row("  held", "for sandboxes and builds"),
	}
	for _, n := range u.Nodes {
		rows = append(rows, n.Held.row("    by "+n.ID, n.note()))
	}
	return append(rows, u.Garbage.row("  garbage", "which aenv gc frees"), []string{
		"cache", session.Size(u.Cache.UsedBytes), "-",
		fmt.Sprintf("of %s; %s fetched since the server started", session.Size(u.Cache.LimitBytes), session.Size(u.Cache.FetchedBytes)),
	})
}

func usageCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "df",
		Short:             "Show what the repository and the cache hold",
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: calling(func(c caller, _ []string) error {
			var u whole[usage]
			if err := c.Call(c.ctx, http.MethodGet, "/storage", nil, &u); err != nil {
				return err
			}
			return session.Print(c.cmd, u, amountHeader, u.Fields.rows())
		}),
	}
}

func collectCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "gc",
		Short:             "Delete from the repository what nothing names or uses",
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	dryRun := cmd.Flags().Bool("dry-run", false, "count it and delete nothing")
	gone := cmd.Flags().String("forget-node", "", "first give up the paused sandboxes of a server that is gone for good; aenv df shows its `id`")
	cmd.MarkFlagsMutuallyExclusive("dry-run", "forget-node")
	cmd.RunE = calling(func(c caller, _ []string) error {
		if cmd.Flags().Changed("forget-node") {
			if *gone == "" {
				return errors.New("the node's id is empty")
			}
			if err := c.Call(c.ctx, http.MethodDelete, "/storage/nodes/"+url.PathEscape(*gone), nil, nil); err != nil {
				return err
			}
		}
		var result whole[struct{ Freed, Held amount }]
		if err := c.Call(c.ctx, http.MethodPost, "/storage/gc", map[string]bool{"dryRun": *dryRun}, &result); err != nil {
			return err
		}
		return session.Print(cmd, result, amountHeader, [][]string{
			result.Fields.Freed.row(map[bool]string{false: "freed", true: "would free"}[*dryRun], ""),
			result.Fields.Held.row("held", "no name, but a sandbox or a build uses it"),
		})
	})
	return cmd
}

type verified struct {
	Snapshots int
	Streamed  int
	Read      amount
	Damage    []struct {
		Object, Problem string
		Harms           []string
	}
}

func verifyCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "verify [NAME...]",
		Short:             "Read the repository through and report damage",
		Long:              "Read templates, snapshots, images and paused sandboxes from the repository, past the cache, and check every byte.\nWith no name, it reads them all.",
		ValidArgsFunction: completeAll(startable),
		RunE:              calling(caller.verify),
	}
}

func (c caller) verify(names []string) error {
	var result whole[verified]
	if err := c.Call(c.ctx, http.MethodPost, "/storage/verify", map[string]any{"names": names}, &result); err != nil {
		return err
	}
	v := result.Fields
	var rows [][]string
	for _, d := range v.Damage {
		if rows == nil {
			rows = [][]string{{"OBJECT", "PROBLEM", "HARMS"}}
		}
		rows = append(rows, []string{d.Object, d.Problem, strings.Join(d.Harms, ", ")})
	}
	if err := session.Print(c.cmd, result, nil, rows); err != nil {
		return err
	}
	c.note("Snapshots checked: %d. Read: %s.", v.Snapshots, session.Size(v.Read.Bytes))
	if v.Streamed > 0 {
		c.note("Of those, %d also stream layers from a registry. Such layers were not read.", v.Streamed)
	}
	if len(v.Damage) > 0 {
		return fmt.Errorf("damaged objects: %d", len(v.Damage))
	}
	return nil
}
