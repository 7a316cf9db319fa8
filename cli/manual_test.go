//go:build linux && amd64

package cli

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"agentenv/internal/testenv"
)

var (
	// quoted finds code, in a block for a shell or within a line.
	quoted = regexp.MustCompile("(?s)```sh\n.*?```|```.*?```|`[^`]+`")
	// invocation runs from the program's name to whatever would end its command.
	invocation = regexp.MustCompile("(?m)(?:^|[`(]|sudo (?:bin/)?|^bin/)aenv ([a-z][^\n`|()#;&>]*)")
	longFlag   = regexp.MustCompile(`^\[?--([a-z][a-z0-9-]*)`)
	shortFlag  = regexp.MustCompile(`^\[?-([a-z])\b`)
)

// unknownWord gives the first command or flag of a line that does not exist.
func unknownWord(root *cobra.Command, line string) string {
	words := strings.Fields(line)
	cmd, rest, _ := root.Find(words) // which stops at the last command that it knows
	if cmd == root || !cmd.Runnable() && len(rest) > 0 {
		return rest[0]
	}
	cmd.InitDefaultHelpFlag()
	cmd.InheritedFlags() // which joins them to its own
	for _, word := range rest {
		if cmd.Name() == "exec" && word == "$id" { // the rest is the guest's
			break
		}
		if long := longFlag.FindStringSubmatch(word); long != nil && cmd.Flags().Lookup(long[1]) == nil {
			return word
		}
		if short := shortFlag.FindStringSubmatch(word); short != nil && cmd.Flags().ShorthandLookup(short[1]) == nil {
			return word
		}
	}
	return ""
}

func TestTheManualsCommandsExist(t *testing.T) {
	root := newRoot()
	root.InitDefaultCompletionCmd()
	for line, want := range map[string]string{"launch -d": "launch", "start [--detatch]": "[--detatch]", "fork -z": "-z", "ls -q": ""} {
		if got := unknownWord(root, line); got != want {
			t.Fatalf("in %q the check finds %q", line, got)
		}
	}
	pages, err := filepath.Glob("../docs/*.md")
	testenv.Must(t, err)
	checked := 0
	for _, path := range append(pages, "../README.md") {
		page, err := os.ReadFile(path)
		testenv.Must(t, err)
		for _, code := range quoted.FindAllString(string(page), -1) {
			if strings.HasPrefix(code, "```") && !strings.HasPrefix(code, "```sh") {
				continue
			}
			for _, match := range invocation.FindAllStringSubmatch(code, -1) {
				if checked++; unknownWord(root, match[1]) != "" {
					t.Errorf("%s has `aenv %s`, but there is no %s", path, match[1], unknownWord(root, match[1]))
				}
			}
		}
	}
	if checked < 50 {
		t.Errorf("only %d commands were found", checked)
	}
}
