package session

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"golang.org/x/term"
)

const table, asJSON = "table", "json"

// format is checked as the flag is parsed, before a command has done anything.
type format string

func (f *format) String() string { return string(*f) }
func (f *format) Type() string   { return "format" }

func (f *format) Set(value string) error {
	if value != table && value != asJSON {
		return errors.New("it must be table or json")
	}
	*f = format(value)
	return nil
}

// IsTerminal reports whether a person is likely to be reading w.
func IsTerminal(w io.Writer) bool {
	f, ok := w.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

// Print writes a result: rows under header on a terminal, and value as JSON
// elsewhere, unless --output says which. The header may be nil.
func Print(cmd *cobra.Command, value any, header []string, rows [][]string) error {
	out := cmd.OutOrStdout()
	if WantsJSON(cmd) {
		return printJSON(out, value)
	}
	if header != nil {
		rows = append([][]string{header}, rows...)
	}
	w := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = Printable(cell)
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	return w.Flush()
}

// PrintIDs writes the ids of what a command made, one a line even in a pipe, so
// that id=$(aenv …) works. With --output json it writes value.
func PrintIDs(cmd *cobra.Command, value any, ids ...string) error {
	if Flag(cmd, "output") == asJSON {
		return printJSON(cmd.OutOrStdout(), value)
	}
	for _, id := range ids {
		if _, err := fmt.Fprintln(cmd.OutOrStdout(), Printable(id)); err != nil {
			return err
		}
	}
	return nil
}

// WantsJSON is Print's choice, for a command that streams its results.
func WantsJSON(cmd *cobra.Command) bool {
	chosen := Flag(cmd, "output")
	return chosen == asJSON || chosen == "" && !IsTerminal(cmd.OutOrStdout())
}

func printJSON(w io.Writer, value any) error {
	if v := reflect.ValueOf(value); v.Kind() == reflect.Slice && v.Len() == 0 {
		value = []any{} // not null
	}
	return WriteJSON(w, value, "  ")
}

// WriteJSON writes value, on one line if there is no indent. It escapes all that
// Printable does, where encoding/json would let some through.
func WriteJSON(w io.Writer, value any, indent string) error {
	var encoded, safe strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	for _, r := range encoded.String() {
		if r > '~' && isCommand(r) { // so it is inside a string
			fmt.Fprintf(&safe, `\u%04x`, r)
		} else {
			safe.WriteRune(r)
		}
	}
	_, err := io.WriteString(w, safe.String())
	return err
}

// Size writes a number of bytes for people.
func Size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

// isCommand reports whether a terminal may obey r: move, break a line, or reverse what follows.
func isCommand(r rune) bool {
	return unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control)
}

// Printable spells out control characters, with which text that others wrote
// could drive the terminal.
func Printable(text string) string {
	var b strings.Builder
	for _, r := range text {
		if isCommand(r) {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}
