package client

import (
	"fmt"
	"net/http"
	"net/url"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
	"agentenv/image"
)

func exportSnapshotCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "export SNAPSHOT REFERENCE",
		Short: "Push a snapshot's or a template's disk to a registry as an overlaybd image",
		Long: `Push a snapshot's or a template's disk to a registry as an overlaybd image.

The server pushes, with this user's Docker credentials or else its own. The image has
every file, and the variables, user and directory, but no memory and no processes.`,
		Example:           "  aenv snapshot export my-snapshot ghcr.io/org/task:v1",
		Args:              takes(2, 2),
		ValidArgsFunction: completeFirst(snapshotNames),
		RunE:              calling(func(c caller, args []string) error { return c.exportSnapshot(args[0], args[1]) }),
	}
}

func (c caller) exportSnapshot(name, ref string) error {
	if name == "" {
		return errEmptyName
	}
	if err := image.CheckTarget(ref, nil); err != nil {
		return err
	}
	creds, err := image.LocalCredentials(ref)
	if err != nil { // the server may have its own
		c.note("warning: %s: going without Docker's credentials: %v", ref, err)
	}
	c.note("Pushing %s to %s", name, ref)
	var pushed image.Pushed
	if err := c.Call(c.ctx, http.MethodPost, "/snapshots/"+url.PathEscape(name)+"/export", map[string]any{"image": ref, "registry": creds}, &pushed); err != nil {
		return err
	}
	var size, sent float64
	for _, l := range pushed.Layers {
		if size += float64(l.Size); !l.Reused {
			sent += float64(l.Size)
		}
	}
	return session.Print(c.cmd, pushed, []string{"IMAGE", "DIGEST", "SIZE", "SENT"},
		[][]string{{pushed.Image, pushed.Digest, fmt.Sprintf("%.1f MiB", size/(1<<20)), fmt.Sprintf("%.1f MiB", sent/(1<<20))}})
}
