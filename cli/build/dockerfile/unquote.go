package dockerfile

import (
	"strings"
	"unicode"
)

// unquote rewrites a word that the lexer accepts so that it means the same to the
// server: quotes go, and variables stay variables. It reports whether the
// server's syntax, whose only escape is \$, can say that.
func unquote(text string, escape rune) (string, bool) {
	u := unquoter{rest: []rune(text), escape: escape}
	u.until(end, false)
	return u.out.String(), !u.failed
}

const end = -1

type unquoter struct {
	rest   []rune
	escape rune
	out    strings.Builder
	failed bool
}

func (u *unquoter) peek() rune {
	if len(u.rest) == 0 {
		return end
	}
	return u.rest[0]
}

func (u *unquoter) next() rune {
	r := u.peek()
	u.rest = u.rest[min(1, len(u.rest)):]
	return r
}

// literal writes r as plain text, inside something that stop would end.
func (u *unquoter) literal(r, stop rune) {
	u.failed = u.failed || r == stop
	if r == '$' {
		u.out.WriteByte('\\')
	}
	u.out.WriteRune(r)
}

// until takes text up to and with stop. In a pattern, an escape is the pattern's own.
func (u *unquoter) until(stop rune, pattern bool) {
	for r := u.next(); r != end; r = u.next() {
		switch {
		case r == stop:
			u.out.WriteRune(r)
			return
		case r == '$':
			u.variable(stop)
		case r == '\'':
			for r := u.next(); r != '\'' && r != end; r = u.next() {
				u.literal(r, stop)
			}
		case r == '"':
			u.doubleQuoted(stop)
		case r != u.escape:
			u.literal(r, stop)
		case u.peek() == end:
		case pattern:
			u.next()
			u.failed = true
		default:
			u.literal(u.next(), stop)
		}
	}
}

func (u *unquoter) doubleQuoted(stop rune) {
	for r := u.next(); r != '"' && r != end; r = u.next() {
		switch after := u.peek(); {
		case r == '$':
			u.variable(stop)
		case r == u.escape && (after == '"' || after == '$' || after == u.escape):
			u.literal(u.next(), stop)
		default:
			u.literal(r, stop)
		}
	}
}

// variable takes what follows a $. It always writes braces, since the quote that
// ended a name is about to go.
func (u *unquoter) variable(stop rune) {
	if u.peek() != '{' {
		if name := u.name(); name != "" {
			u.open(name)
			u.out.WriteByte('}')
		} else {
			u.literal('$', stop)
		}
		return
	}
	u.next()
	u.open(u.name())
	operator := u.next()
	u.out.WriteRune(operator)
	if operator == ':' || operator == '/' && u.peek() == '/' {
		u.out.WriteRune(u.next())
	}
	if operator == '/' {
		u.until('/', true)
	}
	if operator != '}' {
		u.until('}', strings.ContainsRune("#%/", operator))
	}
}

func (u *unquoter) open(name string) {
	u.failed = u.failed || strings.HasSuffix(u.out.String(), `\`)
	u.out.WriteString("${" + name)
}

func (u *unquoter) name() string {
	if strings.ContainsRune("@*#?-$!", u.peek()) {
		return string(u.next())
	}
	var name []rune
	number := unicode.IsDigit(u.peek())
	for unicode.IsDigit(u.peek()) || !number && startsName(u.peek()) {
		name = append(name, u.next())
	}
	return string(name)
}
