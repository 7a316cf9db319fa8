package client

import (
	"errors"
	"net/http"
	"net/url"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
	"agentenv/internal/e2b"
)

type snapshot struct {
	SnapshotID string
	Durable    bool
}

func (s snapshot) id() string     { return s.SnapshotID }
func (snapshot) header() []string { return []string{"ID", "DURABLE"} }

func (s snapshot) row() []string {
	return []string{s.SnapshotID, map[bool]string{true: "yes", false: "not yet"}[s.Durable]}
}

func snapshotCommand() *cobra.Command {
	return family(
		&cobra.Command{Use: "snapshot", Aliases: []string{"snap"}, Short: "Save running sandboxes as templates"},
		createSnapshotCommand(),
		listSnapshotsCommand(),
		exportSnapshotCommand(),
		&cobra.Command{
			Use:               "rm SNAPSHOT...",
			Aliases:           []string{"delete"},
			Short:             "Delete snapshots; their sandboxes carry on",
			Args:              takes(1, -1),
			ValidArgsFunction: completeAll(snapshotNames),
			RunE:              calling(func(c caller, names []string) error { return c.each(names, c.deleteSnapshot) }),
		},
	)
}

func createSnapshotCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "create SANDBOX",
		Short:             "Save a sandbox, which carries on, and print an id that aenv start takes",
		Args:              takes(1, 1),
		ValidArgsFunction: completeFirst(sandboxes("running")),
	}
	name := cmd.Flags().String("name", "", "`name[:tag]` for it, which is taken from any snapshot that has it")
	diskOnly := cmd.Flags().Bool("disk-only", false, "keep the files but not the memory or processes")
	cmd.RunE = calling(func(c caller, args []string) error {
		var made whole[snapshot]
		if err := c.onSandbox(http.MethodPost, args[0], "/snapshots", map[string]any{"name": *name, "memory": !*diskOnly}, &made); err != nil {
			return err
		}
		return session.PrintIDs(cmd, made, made.Fields.SnapshotID)
	})
	return cmd
}

func listSnapshotsCommand() *cobra.Command {
	cmd := &cobra.Command{Short: "List snapshots, newest first"}
	source := cmd.Flags().String("sandbox", "", "only those of the sandbox with this `id`")
	completeFlag(cmd, "sandbox", completeValue(sandboxes(everyState)))
	return listing(cmd, func(c caller) ([]whole[snapshot], error) {
		if !cmd.Flags().Changed("sandbox") {
			return c.snapshots(nil)
		}
		if *source == "" {
			return nil, errEmptyFilter
		}
		return c.snapshots(url.Values{"sandboxID": {*source}})
	})
}

func (c caller) snapshots(query url.Values) ([]whole[snapshot], error) {
	return e2b.List[whole[snapshot]](c.ctx, c.Client, "/snapshots", query)
}

// deleteSnapshot looks the name up first, as the route that deletes would take a built template too.
func (c caller) deleteSnapshot(name string) error {
	if name == "" {
		return errEmptyName
	}
	found, err := c.snapshots(url.Values{"name": {name}})
	if err != nil {
		return err
	}
	if len(found) == 0 {
		return errors.New("there is no such snapshot")
	}
	for _, s := range found {
		if err := c.deleteTemplate(s.Fields.SnapshotID); err != nil {
			return err
		}
	}
	return nil
}
