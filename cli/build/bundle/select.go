package bundle

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"

	"github.com/moby/patternmatcher"
	mode "github.com/tonistiigi/dchapes-mode"
)

// Selection is the local half of a COPY or ADD.
type Selection struct {
	Sources []string // names and globs in the context
	Inline  []File
	Exclude []string // patterns, matched against names in the destination
	Parents bool     // sources keep their directories, from a /./ on if they have one
	Unpack  bool     // an archive stands for its entries
	Chmod   string   // symbolic, such as u+x
}

// File is a heredoc.
type File struct{ Name, Content string }

// source is a match of one of a Selection's Sources.
type source struct {
	part part
	lone string // its name, if it is one file, which the destination may rename
}

// Select hashes what s names. Entries are named as in the destination directory. The
// bundle is nil if there is nothing to copy: Docker allows a glob with no match.
func (c *Context) Select(ctx context.Context, s Selection) (*Bundle, error) {
	filter, err := s.filter()
	if err != nil {
		return nil, err
	}
	var sources []source
	for _, pattern := range s.Sources {
		matches, err := c.sources(pattern, s)
		if err != nil {
			return nil, err
		}
		sources = append(sources, matches...)
	}
	for _, file := range s.Inline {
		sources = append(sources, source{file.visit, file.Name})
	}
	if len(sources) == 0 {
		return nil, nil
	}
	var parts []part
	for _, source := range sources {
		parts = append(parts, func(visit visitor) error { return source.part(filter(visit)) })
	}
	if len(sources) == 1 && sources[0].lone != "" {
		return newBundle(ctx, sources[0].lone, parts)
	}
	return newBundle(ctx, ".", append([]part{root}, parts...))
}

// root makes the destination even if nothing goes into it.
func root(visit visitor) error {
	return visit(&tar.Header{Typeflag: tar.TypeDir, Name: ".", Mode: 0o755, ModTime: time.Now().Truncate(time.Second)}, strings.NewReader(""))
}

func (f File) visit(visit visitor) error {
	h := &tar.Header{Typeflag: tar.TypeReg, Name: f.Name, Mode: 0o644, Size: int64(len(f.Content)), ModTime: time.Now().Truncate(time.Second)}
	return visit(h, strings.NewReader(f.Content))
}

// filter applies Exclude and Chmod.
func (s Selection) filter() (func(visitor) visitor, error) {
	exclude, err := patternmatcher.New(s.Exclude)
	if err != nil {
		return nil, fmt.Errorf("--exclude: %w", err)
	}
	var change mode.Set
	if s.Chmod != "" {
		if change, err = mode.ParseWithUmask(s.Chmod, 0); err != nil {
			return nil, fmt.Errorf("--chmod=%s is not a mode, such as 755 or u+x", s.Chmod)
		}
	}
	return func(visit visitor) visitor {
		return func(h *tar.Header, content io.Reader) error {
			if excluded, err := exclude.MatchesOrParentMatches(h.Name); excluded || err != nil {
				return err
			}
			if s.Chmod != "" && h.Typeflag != tar.TypeSymlink {
				h.Mode = unixMode(change.Apply(h.FileInfo().Mode()))
			}
			return visit(h, content)
		}
	}, nil
}

func unixMode(m fs.FileMode) int64 {
	bits := int64(m.Perm())
	for flag, bit := range map[fs.FileMode]int64{fs.ModeSetuid: 0o4000, fs.ModeSetgid: 0o2000, fs.ModeSticky: 0o1000} {
		if m&flag != 0 {
			bits |= bit
		}
	}
	return bits
}

// sources finds the matches of one name or glob.
func (c *Context) sources(pattern string, s Selection) (sources []source, err error) {
	isGlob := strings.ContainsAny(pattern, "*?[")
	names := []string{inside(pattern)}
	if isGlob {
		if names, err = c.glob(names[0], s.Parents); err != nil {
			return nil, fmt.Errorf("%s: %w", pattern, err)
		}
	}
	for _, name := range names {
		target, info, err := c.follow(name)
		switch {
		case isGlob && errors.Is(err, errIgnored):
		case err != nil:
			return nil, err
		case s.Parents:
			sources = append(sources, source{part: c.withParents(name, target, pivot(pattern))})
		case info.IsDir():
			sources = append(sources, source{part: c.contents(target)})
		case s.Unpack && info.Mode().IsRegular() && isTar(c.path(target)):
			sources = append(sources, source{part: c.unpacked(target)})
		default:
			sources = append(sources, source{c.tree(target, path.Base(name)), path.Base(name)})
		}
	}
	return sources, nil
}

// glob lets ** cross directories only if deep, as Docker does only with --parents.
func (c *Context) glob(pattern string, deep bool) (names []string, err error) {
	if !deep || !strings.Contains(pattern, "**") {
		return fs.Glob(os.DirFS(c.dir), pattern)
	}
	matcher, err := patternmatcher.New([]string{pattern})
	if err != nil {
		return nil, err
	}
	err = c.contents(".")(func(h *tar.Header, _ io.Reader) error {
		if len(names) > 0 && strings.HasPrefix(h.Name, names[len(names)-1]+"/") {
			return nil // it comes with its directory
		}
		matched, err := matcher.MatchesOrParentMatches(h.Name)
		if matched {
			names = append(names, h.Name)
		}
		return err
	})
	return names, err
}

// pivot is how many leading directories of a source --parents drops.
func pivot(pattern string) int {
	before, _, found := strings.Cut(pattern, "/./")
	if before = inside(before); !found || before == "." {
		return 0
	}
	return strings.Count(before, "/") + 1
}

func (c *Context) tree(name, as string) part {
	return func(visit visitor) error { return (&walker{Context: c, visit: visit}).walk(name, as) }
}

func (c *Context) contents(dir string) part {
	return func(visit visitor) error { return (&walker{Context: c, visit: visit}).children(dir, "") }
}

func (c *Context) withParents(name, target string, dropped int) part {
	names := strings.Split(name, "/")
	if name == "." || dropped >= len(names) {
		return c.contents(target)
	}
	return func(visit visitor) error {
		w := &walker{Context: c, visit: visit}
		for end := dropped + 1; end < len(names); end++ {
			dir := path.Join(names[:end]...)
			info, err := os.Stat(c.path(dir))
			if err != nil {
				return err
			}
			h, err := c.header(dir, path.Join(names[dropped:end]...), info)
			if err != nil {
				return err
			}
			w.unsent = append(w.unsent, h)
		}
		return w.walk(target, path.Join(names[dropped:]...))
	}
}
