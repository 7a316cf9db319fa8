package build

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"agentenv/cli/build/lines"
)

// job is an image to pull, and the template to make of it, if any.
type job struct {
	source
	template string
	at       lines.Place // in a list
}

const mostMistakesShown = 20

// parseList reads a list of images, and reports its mistakes together.
func parseList(file string, data []byte) (jobs []job, err error) {
	text, err := lines.Decode(file, data)
	if err != nil {
		return nil, err
	}
	var mistakes []error
	seen, templates := map[job]bool{}, map[string]job{}
	for i, line := range strings.Split(text, "\n") {
		at := lines.Place{File: file, Line: i + 1}
		j, err := parseJob(line, filepath.Dir(file))
		if err != nil {
			mistakes = append(mistakes, at.Errorf("%w", err))
		}
		if err != nil || j.name == "" || seen[j] {
			continue
		}
		seen[j] = true
		j.at = at
		if other, taken := templates[templateKey(j.template)]; taken && j.template != "" {
			mistakes = append(mistakes, at.Errorf("line %d makes the template %s too, from %s", other.at.Line, j.template, other.name))
		}
		templates[templateKey(j.template)] = j
		jobs = append(jobs, j)
	}
	if more := len(mistakes) - mostMistakesShown; more > 0 {
		mistakes = append(mistakes[:mostMistakesShown], fmt.Errorf("and %d more mistakes", more))
	}
	if len(mistakes) == 0 && len(jobs) == 0 {
		return nil, fmt.Errorf("%s names no image", file)
	}
	return jobs, errors.Join(mistakes...)
}

// parseJob returns the zero job for a line with nothing but a comment.
func parseJob(line, dir string) (j job, err error) {
	words := strings.Fields(strings.TrimPrefix(line, "\ufeff")) // lists that were joined have a mark each
	if comment := slices.IndexFunc(words, func(word string) bool { return word[0] == '#' }); comment >= 0 {
		words = words[:comment]
	}
	switch len(words) {
	case 0:
		return j, nil
	case 1:
	case 2:
		j.template = words[1]
		if err := checkTemplateName(j.template); err != nil {
			return j, err
		}
	default:
		return j, fmt.Errorf("a line has an image and at most a template's name, and this has %d words", len(words))
	}
	j.source, err = findSource(words[0], dir, "")
	return j, err
}
