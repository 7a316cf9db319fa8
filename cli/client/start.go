package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
)

// newSandbox is what start was asked for.
type newSandbox struct {
	template, image        string
	cpus, memoryMB, diskMB uint
	lifetime               *seconds
	retention              seconds
	onTimeout              string
	env, metadata          pairs
}

func startCommand() *cobra.Command {
	var detach, remove bool
	n := newSandbox{metadata: pairs{}}
	cmd := &cobra.Command{
		Use:   "start [TEMPLATE]",
		Short: "Start a sandbox and open a shell in it",
		Long: "Start a sandbox from a template, a snapshot or an image, and open a shell in it.\n" +
			"The template is base unless you name one. The sandbox outlives the shell, until it expires.",
		Example:           "  aenv start\n  id=$(aenv start -d --image python:3.13 --memory 4096 --timeout 1h)",
		Args:              takes(0, 1),
		ValidArgsFunction: completeFirst(startable),
		RunE: calling(func(c caller, args []string) error {
			if len(args) > 0 && args[0] == "" || c.cmd.Flags().Changed("image") && n.image == "" {
				return errors.New("the name of the template or image is empty")
			}
			n.template = strings.Join(args, "")
			created, err := c.create(n)
			if err != nil {
				return err
			}
			if detach {
				return session.PrintIDs(c.cmd, created, created.Fields.ID)
			}
			return c.visit(created.Fields.ID, remove)
		}),
	}
	flags := cmd.Flags()
	flags.BoolVarP(&detach, "detach", "d", false, "print the sandbox's id and open no shell")
	flags.BoolVar(&remove, "rm", false, "delete the sandbox when the shell ends")
	flags.StringVar(&n.image, "image", "", "start from this OCI `image`, not from a template")
	flags.UintVar(&n.cpus, "cpu", 0, "`number` of CPUs (default the template's)")
	flags.UintVar(&n.memoryMB, "memory", 0, "memory, in `MiB` (default the template's)")
	flags.UintVar(&n.diskMB, "disk", 0, "size of an image's disk, in `MiB`")
	flags.StringVar(&n.onTimeout, "on-timeout", "", "`action` when it expires: pause or delete (default the server's)")
	flags.Var(&n.retention, "retention", "`time` that it may stay paused before it is deleted (default the server's)")
	flags.VarP(n.metadata, "metadata", "m", "label the sandbox (repeatable)")
	n.lifetime, n.env = lifetimeFlag(cmd), envFlag(cmd)
	cmd.MarkFlagsMutuallyExclusive("detach", "rm")
	completeFlag(cmd, "on-timeout", cobra.FixedCompletions([]string{"pause", "delete"}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func (n newSandbox) check() error {
	switch {
	case n.template != "" && n.image != "":
		return fmt.Errorf("give a template or --image, not both %q and %q", n.template, n.image)
	case n.onTimeout != "" && n.onTimeout != "pause" && n.onTimeout != "delete":
		return fmt.Errorf("--on-timeout must be pause or delete, not %q", n.onTimeout)
	}
	return nil
}

func (n newSandbox) request() map[string]any {
	metadata := maps.Clone(n.metadata)
	if n.image != "" {
		metadata["aenv.image"] = n.image
	}
	for key, value := range map[string]uint{
		"aenv.cpuCount": n.cpus, "aenv.memoryMB": n.memoryMB, "aenv.diskSizeMB": n.diskMB, "aenv.pausedRetentionSeconds": uint(n.retention),
	} {
		if value != 0 {
			metadata[key] = strconv.FormatUint(uint64(value), 10)
		}
	}
	request := map[string]any{"templateID": cmp.Or(n.template, "base"), "timeout": *n.lifetime, "envVars": n.env, "metadata": metadata}
	if n.onTimeout != "" {
		request["autoPause"] = n.onTimeout == "pause"
	}
	return request
}

func (c caller) create(n newSandbox) (created whole[sandbox], err error) {
	if err = n.check(); err == nil && n.image != "" {
		n.image, err = c.storedImage(n.image, n.diskMB)
	}
	if err == nil {
		err = c.Call(c.ctx, http.MethodPost, "/v2/sandboxes", n.request(), &created)
	}
	return created, err
}

// visit opens a shell in a new sandbox.
func (c caller) visit(id string, remove bool) error {
	c.note("Started %s", id)
	err := c.shell(id, process{})
	if !remove {
		return err
	}
	var cancel context.CancelFunc
	c.ctx, cancel = c.afterwards()
	defer cancel()
	if failed := c.onSandbox(http.MethodDelete, id, "", nil, nil); failed != nil {
		return fmt.Errorf("%s was not deleted: %w", id, plain(failed))
	}
	return err
}
