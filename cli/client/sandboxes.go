package client

import (
	"cmp"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"agentenv/internal/e2b"
	"agentenv/internal/text"
)

const everyState = "running,paused,lost"

type sandbox struct {
	e2b.Sandbox
	TemplateID, Alias, State string
	CPUCount, MemoryMB       int
	StartedAt, EndAt         time.Time
	ExpiresAt                time.Time
	Metadata                 map[string]string
}

func (s sandbox) id() string       { return s.ID }
func (s sandbox) template() string { return cmp.Or(s.Alias, s.TemplateID) }

func (sandbox) header() []string {
	return []string{"ID", "TEMPLATE", "STATE", "CPUS", "MEMORY", "STARTED", "EXPIRES IN", "METADATA"}
}

func (s sandbox) row() []string {
	left := "-"
	if s.State == "running" {
		left = max(time.Until(s.EndAt), 0).Round(time.Second).String()
	} else if !s.ExpiresAt.IsZero() {
		left = max(time.Until(s.ExpiresAt), 0).Round(time.Second).String()
	}
	var labels []string
	for _, key := range slices.Sorted(maps.Keys(s.Metadata)) {
		labels = append(labels, key+"="+s.Metadata[key])
	}
	return []string{
		s.ID, s.template(), s.State, strconv.Itoa(s.CPUCount), mebibytes(s.MemoryMB), localTime(s.StartedAt), left,
		text.Shorten(strings.Join(labels, " "), 60),
	}
}

func mebibytes(n int) string { return fmt.Sprintf("%d MiB", n) }

func listCommand() *cobra.Command {
	cmd := &cobra.Command{Short: "List sandboxes, newest first", SuggestFor: []string{"ps"}}
	states := cmd.Flags().StringSlice("state", nil, "only those in these `states`: running, paused or lost")
	template := cmd.Flags().String("template", "", "only those of this `template`")
	metadata := pairs{}
	cmd.Flags().VarP(metadata, "metadata", "m", "only those with this label (repeatable)")
	completeFlag(cmd, "state", cobra.FixedCompletions(strings.Split(everyState, ","), cobra.ShellCompDirectiveNoFileComp))
	completeFlag(cmd, "template", completeValue(startable))
	return listing(cmd, func(c caller) ([]whole[sandbox], error) {
		// A filter from an unset variable must not feed every sandbox to `aenv rm`.
		if cmd.Flags().Changed("state") && len(*states) == 0 || cmd.Flags().Changed("template") && *template == "" {
			return nil, errEmptyFilter
		}
		query := url.Values{"state": {cmp.Or(strings.Join(*states, ","), everyState)}}
		if *template != "" {
			query.Set("template", *template)
		}
		if len(metadata) > 0 {
			query.Set("metadata", metadata.filter())
		}
		return c.sandboxes(query)
	})
}

func (c caller) sandboxes(query url.Values) ([]whole[sandbox], error) {
	return e2b.List[whole[sandbox]](c.ctx, c.Client, "/v2/sandboxes", query)
}

// filter adds the two encodings that the protocol wants inside the query's own.
func (p pairs) filter() string {
	values := url.Values{}
	for key, value := range p {
		values.Set(key, value)
	}
	return url.QueryEscape(values.Encode())
}
