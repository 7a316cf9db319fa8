package build

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"agentenv/envd/api"
	"agentenv/snapshot"
)

// scope is what the steps so far have set for those that follow.
type scope struct {
	env, args     map[string]string
	user, workdir string
	// What an empty USER or WORKDIR goes back to.
	baseUser, baseWorkdir string
}

func newScope(d snapshot.Defaults, baseUser, baseWorkdir string) scope {
	s := scope{
		env: map[string]string{}, args: map[string]string{}, user: d.User, workdir: d.Workdir,
		baseUser: cmp.Or(baseUser, "root"), baseWorkdir: cmp.Or(baseWorkdir, "/"),
	}
	maps.Copy(s.env, d.Env)
	return s
}

// kept is what the template's sandboxes get.
func (s scope) kept() snapshot.Defaults {
	return snapshot.Defaults{Env: maps.Clone(s.env), User: s.user, Workdir: s.workdir}
}

// current is what a step gets. As in BuildKit, an ARG hides a variable until an ENV sets it again.
func (s scope) current() snapshot.Defaults { return s.kept().With(snapshot.Defaults{Env: s.args}) }

// variables looks names up as a process of the next step would see them.
type variables struct {
	env map[string]string
	// account gives HOME, USER or LOGNAME, which only the guest knows.
	account func(name string) string
}

func (v variables) Keys() []string { return slices.Collect(maps.Keys(v.env)) }

func (v variables) Get(name string) (string, bool) {
	if value, set := v.env[name]; set {
		return value, true
	}
	switch name {
	case "PATH":
		return api.DefaultPath, true
	case "HOME", "USER", "LOGNAME":
		return v.account(name), true
	}
	return "", false
}

// metered stops giving values once they add up to more than a variable may hold.
type metered struct {
	variables
	bytes int
}

func (m *metered) Get(name string) (string, bool) {
	value, set := m.variables.Get(name)
	if m.bytes += len(value); m.bytes > api.MaxEnvVarBytes {
		return "", set
	}
	return value, set
}

// expand replaces $NAME and ${NAME…} in text. All else is kept as it is: quotes,
// $(commands), and every backslash but one before a $, which makes that plain.
// Its errors quote nothing of text, which may be a secret.
func expand(text string, vars variables) (string, error) {
	if !strings.Contains(text, "$") {
		return text, nil
	}
	if substitution.MatchString(text) { // which can square a value's size
		return "", errors.New("${NAME//…} is not supported: replace text in a RUN")
	}
	lexer, values := shell.NewLex('\\'), &metered{variables: vars}
	lexer.SkipProcessQuotes = true
	expanded, _, err := lexer.ProcessWord(strings.NewReplacer(`\$`, `\$`, `\`, `\\`).Replace(text), values)
	if values.bytes > api.MaxEnvVarBytes {
		return "", fmt.Errorf("it expands to over %d bytes", api.MaxEnvVarBytes)
	}
	if err != nil {
		return "", errors.New(`it has a ${…} that is malformed, or that needs a variable which is not set; \$ is a plain dollar sign`)
	}
	return expanded, nil
}

var substitution = regexp.MustCompile(`(?:^|[^\\])\$\{[^}/:#%+?-]+//`)

// within makes dir absolute. The default directory, if there is none, is home.
func (s scope) within(dir string, vars variables) string {
	base := s.workdir
	switch {
	case path.IsAbs(dir):
		return path.Clean(dir)
	case dir == "~" || strings.HasPrefix(dir, "~/"):
		base, dir = "", dir[1:]
	}
	if base == "" {
		base, _ = vars.Get("HOME")
	}
	return path.Join("/", base, dir)
}
