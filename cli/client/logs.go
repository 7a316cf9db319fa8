package client

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
	"agentenv/internal/e2b"
)

const (
	logPage = 1000
	logPoll = 500 * time.Millisecond
)

type logEntry struct {
	Timestamp      time.Time
	Level, Message string
	Fields         map[string]string
}

func logsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "logs SANDBOX",
		Short:             "Show what has happened to a sandbox, and in it",
		Args:              takes(1, 1),
		ValidArgsFunction: completeFirst(sandboxes(everyState)),
	}
	follow := cmd.Flags().BoolP("follow", "f", false, "go on until the sandbox is deleted")
	cmd.RunE = calling(func(c caller, args []string) error {
		log := &logReader{caller: c, id: args[0]}
		err := log.catchUp()
		for *follow && err == nil {
			select {
			case <-time.After(logPoll):
			case <-c.ctx.Done():
			}
			if err = log.catchUp(); e2b.Status(err) == http.StatusNotFound || c.ctx.Err() != nil {
				return nil
			}
		}
		return err
	})
	return cmd
}

// logReader prints each entry once. The route starts at a millisecond, so every
// page but the first begins with entries that were on the one before.
type logReader struct {
	caller
	id    string
	start int64
	shown map[string]int // the entries of the last page
}

func (r *logReader) catchUp() error {
	for {
		var page struct{ LogEntries []whole[logEntry] }
		if err := r.onSandbox(http.MethodGet, r.id, fmt.Sprintf("/logs?start=%d&limit=%d", r.start, logPage), nil, &page); err != nil {
			return err
		}
		before := r.start
		if err := r.show(page.LogEntries); err != nil || len(page.LogEntries) < logPage {
			return err
		}
		if r.start == before { // one millisecond fills a page, and there is no way to ask for the rest of it
			r.start++
		}
	}
}

func (r *logReader) show(entries []whole[logEntry]) error {
	if len(entries) == 0 {
		return nil
	}
	earlier := r.shown
	r.start, r.shown = max(r.start, entries[len(entries)-1].Fields.Timestamp.UnixMilli()), map[string]int{}
	for _, entry := range entries {
		key := string(entry.raw)
		r.shown[key]++
		if earlier[key] > 0 {
			earlier[key]--
		} else if err := r.print(entry); err != nil {
			return err
		}
	}
	return nil
}

func (r *logReader) print(entry whole[logEntry]) error {
	if session.WantsJSON(r.cmd) {
		encoder := json.NewEncoder(r.cmd.OutOrStdout())
		encoder.SetEscapeHTML(false)
		return encoder.Encode(entry)
	}
	e := entry.Fields
	line := fmt.Sprintf("%s %-5s %s", e.Timestamp.Local().Format(time.DateTime+".000"), strings.ToUpper(e.Level), e.Message)
	for _, key := range slices.Sorted(maps.Keys(e.Fields)) {
		value := e.Fields[key]
		if value == "" || strings.ContainsAny(value, ` "`) {
			value = fmt.Sprintf("%q", value)
		}
		line += " " + key + "=" + value
	}
	_, err := fmt.Fprintln(r.cmd.OutOrStdout(), session.Printable(line))
	return err
}
