package client

import (
	"fmt"
	"maps"
	"math"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
	"agentenv/internal/e2b"
	"agentenv/internal/sleep"
)

const logPoll = time.Second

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
	follow := cmd.Flags().BoolP("follow", "f", false, "go on until the sandbox is deleted or lost")
	cmd.RunE = calling(func(c caller, args []string) error {
		log := &logReader{caller: c, id: args[0]}
		if *follow {
			return log.follow()
		}
		return log.catchUp()
	})
	return cmd
}

// logReader prints each entry once. It reads the whole log every time, which the
// server bounds: the guest has a clock of its own, so a new entry need not be the last.
type logReader struct {
	caller
	id    string
	shown map[string]int
}

func (r *logReader) follow() error {
	for first := true; ; first = false {
		// A log outlives its sandbox, so it is read once more after that has gone.
		gone := r.onSandbox(http.MethodGet, r.id, "", nil, nil)
		err := r.catchUp()
		switch status := e2b.Status(gone); {
		case r.ctx.Err() != nil, !first && e2b.Status(err) == http.StatusNotFound:
			return nil //nolint:nilerr // Ctrl-C is how following ends, as is the end of the log
		case err != nil, status == http.StatusNotFound, status == http.StatusGone:
			return err
		}
		sleep.For(r.ctx, logPoll)
	}
}

func (r *logReader) catchUp() error {
	var log struct{ LogEntries []whole[logEntry] }
	if err := r.onSandbox(http.MethodGet, r.id, fmt.Sprintf("/logs?limit=%d", math.MaxInt32), nil, &log); err != nil {
		return err
	}
	earlier := r.shown
	r.shown = map[string]int{}
	for _, entry := range log.LogEntries {
		key := string(entry.raw)
		if r.shown[key]++; r.shown[key] <= earlier[key] {
			continue
		}
		if err := r.print(entry); err != nil {
			return err
		}
	}
	return nil
}

func (r *logReader) print(entry whole[logEntry]) error {
	if session.WantsJSON(r.cmd) {
		return session.WriteJSON(r.cmd.OutOrStdout(), entry, "")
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
