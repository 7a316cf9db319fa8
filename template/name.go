package template

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

const (
	// Namespace is the one namespace that every name is in.
	Namespace = "default"
	// DefaultTag is the tag of a reference that names none.
	DefaultTag = "default"
	// Base is the name of the built-in template.
	Base = "base"
)

// ErrBadName means that a name cannot be used.
var ErrBadName = errors.New("invalid template name")

var (
	validName = regexp.MustCompile(`^[a-z0-9_-]{1,128}$`)
	validTag  = regexp.MustCompile(`^[a-z0-9_.-]{1,128}$`)
)

// Ref is a parsed `[namespace/]name[:tag]`, where name may be a template's id.
type Ref struct {
	Name string
	Tag  string // empty if none was given
}

// ParseRef parses a reference, in any case.
func ParseRef(text string) (Ref, error) {
	rest := strings.TrimPrefix(strings.ToLower(text), Namespace+"/")
	name, tag, tagged := strings.Cut(rest, ":")
	if !validName.MatchString(name) || tagged && !validTag.MatchString(tag) {
		return Ref{}, fmt.Errorf("%w %.200q: write [%s/]name[:tag] in up to 128 letters, digits, - and _ each (a tag may also have dots)", ErrBadName, text, Namespace)
	}
	return Ref{name, tag}, nil
}

// ParseNewName is ParseRef for a name that a user's snapshot or build is to be given.
func ParseNewName(text string) (Ref, error) {
	ref, err := ParseRef(text)
	if err == nil && ref.Name == Base {
		err = fmt.Errorf("%w %q: it is the built-in template's", ErrBadName, Base)
	}
	return ref, err
}

// maxTags bounds those of one request.
const maxTags = 100

// ParseTags parses tags, in any case. One may be written name:tag.
func ParseTags(texts []string) (tags []string, err error) {
	if len(texts) > maxTags {
		return nil, fmt.Errorf("%w: there are %d tags, and the limit is %d", ErrBadName, len(texts), maxTags)
	}
	for _, text := range texts {
		colon := strings.IndexByte(text, ':')
		tag := strings.ToLower(text[colon+1:])
		if colon == 0 || !validTag.MatchString(tag) {
			return nil, fmt.Errorf("%w: the tag %.200q must be up to 128 letters, digits, dots, - and _", ErrBadName, text)
		}
		if !slices.Contains(tags, tag) {
			tags = append(tags, tag)
		}
	}
	return tags, nil
}

// Covers reports whether r names this tag of a template, as it names every tag if it has none.
func (r Ref) Covers(name, id, tag string) bool {
	return (r.Name == name || r.Name == id) && (r.Tag == "" || r.Tag == tag)
}

func (r Ref) tag() string {
	if r.Tag == "" {
		return DefaultTag
	}
	return r.Tag
}
