package dockerfile

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/moby/buildkit/frontend/dockerfile/shell"
)

// word is an expanded word, unless it is deferred: then it needs the base image's
// variables, and its text is for the server to expand.
type word struct {
	text     string
	deferred bool
}

func literal(text string) word { return word{text: text} }

// forServer returns what the server turns into w. It expands variables, knows no
// quotes, and takes a backslash for an escape only before a $.
func (w word) forServer() string {
	if w.deferred {
		return w.text
	}
	return strings.ReplaceAll(w.text, `$`, `\$`)
}

// scope is the variables that ARG and ENV have set.
type scope struct {
	escape   rune
	values   map[string]word
	declared map[string]bool // by an ARG with no value
	complete bool            // no image adds to them
}

func newScope(escape rune, complete bool) *scope {
	return &scope{escape: escape, values: map[string]word{}, declared: map[string]bool{}, complete: complete}
}

func (s *scope) clone() *scope {
	return &scope{s.escape, maps.Clone(s.values), maps.Clone(s.declared), s.complete}
}

func (s *scope) set(name string, value word) { s.values[name] = value }

// lookup is a scope as the lexer takes it.
type lookup func(name string) (string, bool)

func (l lookup) Get(name string) (string, bool) { return l(name) }
func (l lookup) Keys() []string                 { return nil }

// lex expands text with what is known, and returns the variables that are not.
func (s *scope) lex(lexer *shell.Lex, text string) (result string, unknown []string, err error) {
	// With every variable set, only the syntax can be wrong.
	if _, _, err := lexer.ProcessWord(text, lookup(func(string) (string, bool) { return "x", true })); err != nil {
		return "", nil, err
	}
	result, _, err = lexer.ProcessWord(text, lookup(func(name string) (string, bool) {
		value, set := s.values[name]
		if value.deferred || !set && !s.complete && strings.IndexFunc(name, startsName) == 0 {
			unknown = append(unknown, name)
		}
		return value.text, set
	}))
	return result, unknown, err
}

func startsName(r rune) bool { return r == '_' || unicode.IsLetter(r) }

// expand is for a word that the server can finish.
func (s *scope) expand(text string) (word, error) {
	result, unknown, err := s.lex(shell.NewLex(s.escape), text)
	if len(unknown) == 0 {
		return literal(result), err
	}
	deferred, ok := unquote(text, s.escape)
	if !ok {
		return word{}, fmt.Errorf("%s depends on the base image's $%s, and such a word cannot have a backslash before a variable, or an escape inside ${}", text, unknown[0])
	}
	return word{deferred, true}, nil
}

// resolve is for a word whose value is needed here.
func (s *scope) resolve(text string) (string, error) {
	return s.resolveWith(shell.NewLex(s.escape), text)
}

func (s *scope) resolveHeredoc(text string) (string, error) {
	lexer := shell.NewLex('\\')
	lexer.SkipProcessQuotes = true
	return s.resolveWith(lexer, text)
}

func (s *scope) resolveWith(lexer *shell.Lex, text string) (string, error) {
	result, unknown, err := s.lex(lexer, text)
	unknown = slices.DeleteFunc(unknown, func(name string) bool { return s.declared[name] && !s.values[name].deferred })
	if len(unknown) > 0 {
		return "", fmt.Errorf("$%s depends on the base image, whose variables are not known here: give it a value with ARG or ENV", unknown[0])
	}
	return result, err
}

// guess is for a word that is only checked. What is not known stays as it was written.
func (s *scope) guess(text string) (string, error) {
	result, unknown, err := s.lex(shell.NewLex(s.escape), text)
	if len(unknown) > 0 {
		return text, nil
	}
	return result, err
}
