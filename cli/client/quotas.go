package client

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
)

// resources are what a quota can limit.
var resources = []struct{ field, flag, heading, about string }{
	{"runningSandboxes", "running", "RUNNING", "running sandboxes"},
	{"cpuCount", "cpu", "CPUS", "CPUs in running sandboxes"},
	{"memoryMB", "memory", "MEMORY (MiB)", "MiB of memory in running sandboxes"},
	{"pausedSandboxes", "paused", "PAUSED", "paused sandboxes"},
	{"templates", "templates", "TEMPLATES", "templates and snapshots"},
}

type quota struct {
	Team         string
	Limits, Used map[string]int
}

func (q quota) id() string { return q.Team }

func (quota) header() []string {
	header := []string{"TEAM"}
	for _, r := range resources {
		header = append(header, r.heading)
	}
	return header
}

func (q quota) row() []string {
	row := []string{cmp.Or(q.Team, "operator")}
	for _, r := range resources {
		cell := strconv.Itoa(q.Used[r.field])
		if limit, limited := q.Limits[r.field]; limited {
			cell += fmt.Sprintf(" of %d", limit)
		}
		row = append(row, cell)
	}
	return row
}

func quotaCommand() *cobra.Command {
	return family(
		&cobra.Command{Use: "quota", Short: "Show and limit what teams use"},
		&cobra.Command{
			Use:               "show",
			Short:             "Show what your team uses, and its limits",
			Args:              takes(0, 0),
			ValidArgsFunction: cobra.NoFileCompletions,
			RunE:              calling(func(c caller, _ []string) error { return c.printQuota(http.MethodGet, "/quota", nil) }),
		},
		listing(&cobra.Command{Short: "List every team's use and limits"}, func(c caller) (quotas []whole[quota], err error) {
			err = c.Call(c.ctx, http.MethodGet, "/quotas", nil, &quotas)
			return quotas, err
		}),
		setQuotaCommand(),
	)
}

func (c caller) printQuota(method, path string, in any) error {
	var q whole[quota]
	if err := c.Call(c.ctx, method, path, in, &q); err != nil {
		return err
	}
	return session.Print(c.cmd, q, q.Fields.header(), [][]string{q.Fields.row()})
}

func setQuotaCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "set TEAM",
		Short:             "Change some of a team's limits; what it has already stays",
		Args:              takes(1, 1),
		ValidArgsFunction: completeFirst(teamNames),
	}
	limits := map[string]*uint64{}
	for _, r := range resources {
		cmd.Flags().Func(r.flag, "the most "+r.about+": a `number`, or none", func(text string) error {
			if limits[r.field] = nil; text == "none" {
				return nil
			}
			n, err := strconv.ParseUint(text, 10, 31)
			if err != nil {
				return errors.New("it must be a whole number, or none for no limit")
			}
			limits[r.field] = &n
			return nil
		})
	}
	cmd.RunE = calling(func(c caller, args []string) error {
		switch {
		case len(limits) == 0:
			return errors.New("no limit is given; --help lists them")
		case args[0] == "":
			return errors.New("the team's name is empty")
		}
		return c.printQuota(http.MethodPatch, "/quotas/"+url.PathEscape(args[0]), limits)
	})
	return cmd
}
