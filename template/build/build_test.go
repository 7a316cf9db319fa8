package build

import (
	"errors"
	"slices"
	"strings"
	"testing"
)

func TestExpandKeepsText(t *testing.T) {
	vars := variables{env: map[string]string{"A": "x y", "EMPTY": ""}, account: func(name string) string { return "the " + name }}
	for text, want := range map[string]string{
		`$A/${A}z`:                     "x y/x yz",
		`${EMPTY:-else}${NONE}`:        "else",
		`$HOME`:                        "the HOME",
		`"$A" '$A' it's`:               `"x y" 'x y' it's`,
		`C:\dir\ \n $A \`:              `C:\dir\ \n x y \`,
		`\$A \\$A`:                     `$A \$A`,
		"$(rm -rf /) `id` 5$ é\n$A  .": "$(rm -rf /) `id` 5$ é\nx y  .",
	} {
		if got, err := expand(text, vars); got != want || err != nil {
			t.Errorf("%q became %q, %v; want %q", text, got, err, want)
		}
	}
	for _, text := range []string{"${A", strings.Repeat("$A", 50_000), "${A//?/$A}", "${s3cret?}"} {
		if _, err := expand("s3cret"+text, vars); err == nil || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%.20q gave %v", text, err)
		}
	}
}

func TestBadPlansNameTheStep(t *testing.T) {
	for want, step := range map[string]Step{
		"types of step":    {Type: "EXPOSE", Args: []string{"80"}},
		"not 0 arguments":  {Type: "run"},
		"in pairs":         {Type: "ENV", Args: []string{"A"}},
		"variable's name":  {Type: "ARG", Args: []string{"A=B", ""}},
		"NUL":              {Type: "RUN", Args: []string{"a\x00"}},
		"not octal":        {Type: "COPY", Args: []string{"a", "b", "", "0999"}, FilesHash: "h"},
		"one of filesHash": {Type: "COPY", Args: []string{"a", "b"}},
	} {
		plan := Plan{Steps: []Step{{Type: "USER", Args: []string{"root"}}, step}}
		if err := plan.check(); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "step 2") {
			t.Errorf("%v gave %v, want %q", step, err, want)
		}
	}
}

func TestAFullLogStillEndsWithTheCause(t *testing.T) {
	b := new(Build)
	output := lines{emit: b.logOutput}
	for _, piece := range []string{"one\r\ntw", "o\n\n10%\r", strings.Repeat("é", maxLineBytes) + "\n"} {
		output.write([]byte(piece))
	}
	output.write([]byte(strings.Repeat("noise\n", maxLogBytes/10) + "the cause"))
	output.flush()
	b.end(errors.New("exit status 1"))

	var messages []string
	_, log, failure := b.Status()
	for _, entry := range log {
		messages = append(messages, entry.Message)
	}
	if want := []string{"one", "two", "10%", strings.Repeat("é", maxLineBytes/2) + "…"}; !slices.Equal(messages[:4], want) {
		t.Errorf("the log starts %.40q", messages[:4])
	}
	if end := messages[len(messages)-2:]; len(log) > maxLogBytes/lineOverhead || end[0] != "the cause" || failure.Tail[tailLines-1].Message != "the cause" {
		t.Errorf("the log has %d entries, and ends %q", len(log), end)
	}
}
