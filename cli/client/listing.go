package client

import (
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
)

// whole is an object from the server. It is printed as it came, so that JSON
// output has the API's fields, even those that this build does not know.
type whole[T any] struct {
	Fields T
	raw    json.RawMessage
}

func (w *whole[T]) UnmarshalJSON(data []byte) error {
	w.raw = slices.Clone(data)
	return json.Unmarshal(data, &w.Fields)
}

func (w whole[T]) MarshalJSON() ([]byte, error) { return w.raw.MarshalJSON() }

func column[T, V any](items []whole[T], get func(T) V) []V {
	values := make([]V, len(items))
	for i, item := range items {
		values[i] = get(item.Fields)
	}
	return values
}

var errEmptyFilter = errors.New("a filter is empty; leave its flag out to list everything")

// listable is what an ls command shows.
type listable interface {
	id() string
	header() []string
	row() []string
}

// listing makes cmd an ls of what find finds.
func listing[T listable](cmd *cobra.Command, find func(caller) ([]whole[T], error)) *cobra.Command {
	cmd.Use, cmd.Aliases, cmd.Args, cmd.ValidArgsFunction = "ls", []string{"list"}, takes(0, 0), cobra.NoFileCompletions
	quiet := cmd.Flags().BoolP("quiet", "q", false, "print only ids, one a line")
	cmd.RunE = calling(func(c caller, _ []string) error {
		items, err := find(c)
		if err != nil {
			return err
		}
		if ids := column(items, T.id); *quiet {
			return session.PrintIDs(cmd, ids, ids...)
		}
		var none T
		return session.Print(cmd, items, none.header(), column(items, T.row))
	})
	return cmd
}

// warnOfNodes returns what tells the user that a gateway did without some nodes. It says so once, however many pages do.
func (c caller) warnOfNodes() func(nodes string) {
	var said sync.Map
	return func(nodes string) {
		if _, again := said.LoadOrStore(nodes, nil); !again {
			c.note("warning: this leaves out nodes that are unreachable: %s", nodes)
		}
	}
}

func localTime(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.Local().Format(time.DateTime)
}
