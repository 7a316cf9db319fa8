package test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	codeBlock   = regexp.MustCompile("(?s)```.*?```")
	link        = regexp.MustCompile(`\]\(([^):]*?)(?:#([^)]+))?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)`)
	punctuation = regexp.MustCompile(`[^\w -]`)
)

// anchors are a page's headings, as GitHub names them.
func anchors(page string) (names []string) {
	for _, match := range heading.FindAllStringSubmatch(codeBlock.ReplaceAllString(page, ""), -1) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	pages, checked := files(t, ".md"), 0
	for path, page := range pages {
		if name := strings.TrimPrefix(path, "../"); filepath.Dir(name) == "docs" && !strings.Contains(pages["../README.md"], "]("+name+")") {
			t.Errorf("the README does not lead to %s", name)
		}
		for _, match := range link.FindAllStringSubmatch(codeBlock.ReplaceAllString(page, ""), -1) {
			target := path
			if checked++; match[1] != "" {
				target = filepath.Join(filepath.Dir(path), match[1])
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", path, err)
			} else if match[2] != "" && !slices.Contains(anchors(pages[target]), match[2]) {
				t.Errorf("%s links to #%s, which %s does not have", path, match[2], target)
			}
		}
	}
	if checked < 100 {
		t.Errorf("only %d links were found", checked)
	}
}
