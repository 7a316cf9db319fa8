package client

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
)

// relative is a node of the lineage. The server lists each straight before its descendants.
type relative struct {
	Node, Parent    string
	Kind, ID, State string
	CreatedAt       time.Time
	Skipped         int
}

func treeCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:               "tree [SANDBOX|SNAPSHOT|TEMPLATE]",
		Short:             "Draw what was started, forked, saved or rolled back from what",
		Long:              "Draw what was started, forked, saved or rolled back from what: all of it, or the ancestors and descendants of one.",
		Args:              takes(0, 1),
		ValidArgsFunction: completeFirst(relatives),
		RunE: calling(func(c caller, args []string) error {
			output := cmp.Or(session.Flag(c.cmd, "output"), "table") // a drawing is wanted in a pager too
			if asJSON {
				output = "json"
			}
			if err := c.cmd.Flags().Set("output", output); err != nil {
				return err
			}
			var nodes []whole[relative]
			if err := c.Call(c.ctx, http.MethodGet, "/lineage?"+url.Values{"id": args}.Encode(), nil, &nodes); err != nil {
				return err
			}
			rows := drawTree(column(nodes, func(r relative) relative { return r }))
			return session.Print(c.cmd, nodes, []string{"ID", "KIND", "STATE", "CREATED"}, rows)
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON, as --output json does")
	return cmd
}

func relatives(c caller) ([]cobra.Completion, error) {
	found, err := sandboxes(everyState)(c)
	if err != nil {
		return nil, err
	}
	named, err := startable(c)
	return append(found, named...), err
}

func drawTree(nodes []relative) (rows [][]string) {
	youngest, margins := map[string]string{}, map[string]string{}
	for _, n := range nodes {
		youngest[n.Parent] = n.Node
	}
	for _, n := range nodes {
		branch, below := "├─ ", "│  "
		switch {
		case n.Parent == "":
			branch, below = "", ""
		case youngest[n.Parent] == n.Node:
			branch, below = "└─ ", "   "
		}
		if n.Skipped > 0 {
			branch += fmt.Sprintf("(%d more) ─ ", n.Skipped)
		}
		margins[n.Node] = margins[n.Parent] + below
		state := n.State
		switch state {
		case "":
			state = "-"
		case "rolledBack":
			state = "rolled back"
		}
		rows = append(rows, []string{margins[n.Parent] + branch + n.ID, n.Kind, state, localTime(n.CreatedAt)})
	}
	return rows
}
