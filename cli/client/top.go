package client

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
	"agentenv/internal/sleep"
	"agentenv/internal/text"
)

// CPU use is measured over topInterval, and for the first table over less.
const (
	topInterval      = 2 * time.Second
	firstTopInterval = 500 * time.Millisecond
)

type nodeLoad struct {
	Time   time.Time
	Memory struct {
		TotalBytes, UsedBytes, AvailableBytes, GuestBytes int64
		Overcommit                                        float64
		Pressure                                          string
		Queued                                            int
	}
	Sandboxes []footprint
}

type footprint struct {
	SandboxID, TemplateID, Alias            string
	MemoryMB                                int
	CPUSeconds                              float64
	PrivateBytes, SharedBytes, SwappedBytes int64
	Held                                    bool
}

func topCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Show what running sandboxes use of the node",
		Long: "Show each running sandbox's CPU and memory as the host sees them, and the node's overcommit. No guest is woken.\n" +
			"On a terminal it is live until Ctrl-C. Elsewhere it prints one table.",
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	asJSON := cmd.Flags().Bool("json", false, "print one reading as JSON, as --output json does")
	order := cmd.Flags().String("sort", "memory", "`column` to sort by: memory or cpu")
	completeFlag(cmd, "sort", cobra.FixedCompletions([]string{"memory", "cpu"}, cobra.ShellCompDirectiveNoFileComp))
	cmd.RunE = calling(func(c caller, _ []string) error {
		if *order != "memory" && *order != "cpu" {
			return fmt.Errorf("--sort must be memory or cpu, not %q", *order)
		}
		output := cmp.Or(session.Flag(cmd, "output"), "table")
		if *asJSON {
			output = "json"
		}
		var first whole[nodeLoad]
		if err := cmp.Or(cmd.Flag("output").Value.Set(output), c.Call(c.ctx, http.MethodGet, "/node/usage", nil, &first)); err != nil {
			return err
		}
		if output == "json" {
			return session.Print(cmd, first, nil, nil)
		}
		return c.top(first.Fields, *order == "cpu")
	})
	return cmd
}

func (c caller) top(before nodeLoad, byCPU bool) error {
	out := c.cmd.OutOrStdout()
	live := terminalOf(out) != nil
	for wait := firstTopInterval; ; wait = topInterval {
		sleep.For(c.ctx, wait)
		var now nodeLoad
		err := c.Call(c.ctx, http.MethodGet, "/node/usage", nil, &now)
		if live && c.ctx.Err() != nil {
			return nil //nolint:nilerr // Ctrl-C is how it is left
		}
		if err != nil {
			return err
		}
		var page strings.Builder
		page.WriteString(now.summary())
		c.cmd.SetOut(&page)
		err = session.Print(c.cmd, nil, []string{"ID", "TEMPLATE", "CPU", "MEMORY", "PRIVATE", "SHARED", "SWAPPED", ""}, now.rows(before, byCPU))
		c.cmd.SetOut(out)
		text := page.String()
		if live {
			size := terminalSize(out)
			text = redraw(text, size.Cols, size.Rows, wait == firstTopInterval)
		}
		if _, writeErr := io.WriteString(out, text); err != nil || writeErr != nil || !live {
			return cmp.Or(err, writeErr)
		}
		before = now
	}
}

func (n nodeLoad) summary() string {
	m := n.Memory
	return fmt.Sprintf("Node:      %s used of %s, %s available; pressure: %s; queued: %d\nSandboxes: %d running, with %s; overcommit: %.1fx\n\n",
		session.Size(m.UsedBytes), session.Size(m.TotalBytes), session.Size(m.AvailableBytes), session.Printable(m.Pressure), m.Queued,
		len(n.Sandboxes), session.Size(m.GuestBytes), m.Overcommit)
}

// rows give CPU use since before, as a share of one core.
func (n nodeLoad) rows(before nodeLoad, byCPU bool) (rows [][]string) {
	spent := map[string]float64{}
	for _, f := range before.Sandboxes {
		spent[f.SandboxID] = f.CPUSeconds
	}
	use := func(f footprint) float64 {
		if f.CPUSeconds < spent[f.SandboxID] { // it has been resumed in a new VM
			return f.CPUSeconds
		}
		return f.CPUSeconds - spent[f.SandboxID]
	}
	if byCPU {
		slices.SortStableFunc(n.Sandboxes, func(a, b footprint) int { return cmp.Compare(use(b), use(a)) })
	}
	elapsed := max(n.Time.Sub(before.Time), time.Millisecond).Seconds()
	for _, f := range n.Sandboxes {
		rows = append(rows, []string{
			f.SandboxID, text.Shorten(cmp.Or(f.Alias, f.TemplateID), 30), strconv.FormatFloat(100*use(f)/elapsed, 'f', 0, 64) + "%", mebibytes(f.MemoryMB),
			session.Size(f.PrivateBytes), session.Size(f.SharedBytes), session.Size(f.SwappedBytes), map[bool]string{true: "held"}[f.Held],
		})
	}
	return rows
}

// redraw cuts a page to the screen, and writes it over the last so that nothing flickers.
func redraw(page string, cols, rows int, first bool) string {
	const clearScreen, home, clearLine, clearBelow = "\x1b[2J", "\x1b[H", "\x1b[K", "\x1b[J"
	lines := strings.Split(strings.TrimSuffix(page, "\n"), "\n")
	if fit := max(rows-1, 1); len(lines) > fit {
		lines = append(lines[:fit-1], fmt.Sprintf("and %d more", len(lines)-fit+1))
	}
	screen := map[bool]string{true: clearScreen}[first] + home
	for _, line := range lines {
		screen += text.Shorten(strings.TrimRight(line, " "), max(cols-1, 1)) + clearLine + "\n"
	}
	return screen + clearBelow
}
