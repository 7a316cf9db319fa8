package bundle

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"agentenv/cli/build/lines"
)

// Context is a directory, less what an ignore file hides. Names in it are
// relative and clean.
type Context struct {
	dir        string
	ignore     *patternmatcher.PatternMatcher
	ignoreFile string
}

// Open returns the context dir. Of the ignore files, the first that exists counts.
func Open(dir string, ignoreFiles ...string) (*Context, error) {
	if info, err := os.Stat(dir); err != nil {
		return nil, err
	} else if !info.IsDir() {
		return nil, fmt.Errorf("%s is not a directory", dir)
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	c := &Context{ignore: new(patternmatcher.PatternMatcher)}
	if c.dir, err = filepath.EvalSymlinks(dir); err != nil {
		return nil, err
	}
	for _, name := range ignoreFiles {
		data, err := os.ReadFile(name)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		c.ignoreFile = name
		c.ignore, err = parseIgnore(name, data)
		return c, err
	}
	return c, nil
}

// parseIgnore takes a line at a time, to name the one that is wrong.
func parseIgnore(name string, data []byte) (*patternmatcher.PatternMatcher, error) {
	text, err := lines.Decode(name, data)
	if err != nil {
		return nil, err
	}
	var all []string
	for i, line := range strings.Split(text, "\n") {
		patterns, err := ignorefile.ReadAll(strings.NewReader(line))
		if err == nil {
			_, err = patternmatcher.MatchesOrParentMatches("x", patterns) // a pattern is compiled when it is first used
		}
		if err == nil && len(patterns) > 0 {
			err = lines.CheckUTF8(line)
		}
		if err != nil {
			return nil, lines.Place{File: name, Line: i + 1}.Errorf("%q: %w", line, err)
		}
		all = append(all, patterns...)
	}
	return patternmatcher.New(all)
}

func (c *Context) path(name string) string { return filepath.Join(c.dir, filepath.FromSlash(name)) }

// hides reports whether name is ignored, and whether all that is below it is too.
func (c *Context) hides(name string) (hidden, wholly bool, err error) {
	if name == "." {
		return false, false, nil
	}
	if hidden, err = c.ignore.MatchesOrParentMatches(name); !hidden {
		return false, false, err
	}
	for _, pattern := range c.ignore.Patterns() {
		if pattern.Exclusion() && reachesBelow(pattern.String(), name) {
			return true, false, nil
		}
	}
	return true, true, nil
}

// reachesBelow reports whether pattern could match something inside dir. What is
// ignored may be huge or unreadable, so it is entered only then.
func reachesBelow(pattern, dir string) bool {
	for name := range strings.SplitSeq(dir, "/") {
		first, rest, more := strings.Cut(pattern, "/")
		if strings.Contains(first, "**") {
			return true
		}
		if matched, _ := path.Match(first, name); !matched || !more {
			return false
		}
		pattern = rest
	}
	return true
}

var errIgnored = errors.New("ignored")

// follow resolves the links in a source's name, as COPY does for a source itself
// and not for what is inside it.
func (c *Context) follow(name string) (target string, info fs.FileInfo, err error) {
	if _, wholly, err := c.hides(name); err != nil {
		return "", nil, err
	} else if _, missing := os.Lstat(c.path(name)); wholly && !errors.Is(missing, fs.ErrNotExist) {
		return "", nil, fmt.Errorf("%s is %w by %s", name, errIgnored, c.ignoreFile)
	}
	resolved, err := filepath.EvalSymlinks(c.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil, fmt.Errorf("%s is not in the build context, %s", name, c.dir)
	} else if err != nil {
		return "", nil, fmt.Errorf("%s: %w", name, err)
	}
	if target, err = filepath.Rel(c.dir, resolved); err != nil || !filepath.IsLocal(target) {
		return "", nil, fmt.Errorf("%s leads out of the build context, to %s", name, resolved)
	}
	if info, err = os.Stat(resolved); err != nil {
		return "", nil, err
	}
	hidden, wholly, err := c.hides(target)
	if wholly || hidden && !info.IsDir() {
		err = fmt.Errorf("%s is %w by %s", target, errIgnored, c.ignoreFile)
	}
	return target, info, err
}
