package dockerfile

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"

	"agentenv/cli/build/bundle"
	"agentenv/image"
)

// transfer is a COPY or an ADD, with its words expanded.
type transfer struct {
	bundle.Selection
	dest        word
	owner, mode string // mode is octal: any other is the Selection's
}

var (
	remote = regexp.MustCompile(`^((https?|git|ssh)://|git@)`)
	digits = regexp.MustCompile(`^\d+$`)
)

func (s *stage) copy(c *instructions.CopyCommand) error {
	t, err := s.transfer(c.SourcesAndDest, c.Chown, c.Chmod)
	if err != nil {
		return err
	}
	t.Exclude, t.Parents = c.ExcludePatterns, c.Parents
	if c.From != "" {
		return s.copyFrom(c.From, t)
	}
	return s.upload(t)
}

func (s *stage) add(c *instructions.AddCommand) error {
	t, err := s.transfer(c.SourcesAndDest, c.Chown, c.Chmod)
	if err != nil {
		return err
	}
	if c.Checksum != "" {
		return errors.New("ADD --checksum is for a URL, which is not supported: fetch it with RUN")
	}
	t.Exclude, t.Unpack = c.ExcludePatterns, c.Unpack == nil || *c.Unpack
	return s.upload(t)
}

func (s *stage) transfer(c instructions.SourcesAndDest, chown, chmod string) (t transfer, err error) {
	for _, written := range c.SourcePaths {
		source, err := s.vars.resolve(written)
		if err != nil {
			return t, err
		}
		if remote.MatchString(source) {
			return t, fmt.Errorf("a source that is a URL is not supported: fetch %s with RUN", written) // an argument's value may be a secret
		}
		t.Sources = append(t.Sources, source)
	}
	for _, heredoc := range c.SourceContents {
		if heredoc.Expand {
			if heredoc.Data, err = s.vars.resolveHeredoc(heredoc.Data); err != nil {
				return t, fmt.Errorf("%w; to keep each $ as it is, write <<'%s'", err, heredoc.Path)
			}
		}
		t.Inline = append(t.Inline, bundle.File{Name: path.Base(heredoc.Path), Content: heredoc.Data})
	}
	if t.dest, err = s.vars.expand(c.DestPath); err != nil {
		return t, err
	}
	if t.dest.text == "" || path.Base(t.dest.text) == "." {
		t.dest.text = path.Dir(t.dest.text) + "/"
	}
	owner, err := s.vars.expand(chown)
	if err != nil {
		return t, err
	}
	if t.owner = owner.forServer(); digits.MatchString(t.owner) {
		t.owner += ":" + t.owner
	}
	if t.Chmod, err = s.vars.resolve(chmod); err != nil || !digits.MatchString(t.Chmod) {
		return t, err
	}
	bits, err := strconv.ParseUint(t.Chmod, 8, 12)
	if err != nil {
		return t, fmt.Errorf("--chmod=%s is not an octal mode up to 7777", t.Chmod)
	}
	t.mode, t.Chmod = fmt.Sprintf("%04o", bits), ""
	return t, nil
}

// intoDir makes the destination a directory.
func (t *transfer) intoDir() { t.dest.text = strings.TrimSuffix(t.dest.text, "/") + "/" }

// upload is one step, however many sources it has.
func (s *stage) upload(t transfer) error {
	files, err := s.Context.Select(s.ctx, t.Selection)
	if err != nil || files == nil {
		return err
	}
	if files.Source == "." {
		t.intoDir()
	}
	keepOwner := t.owner == "" && files.HasOwners
	if t.owner == "" && !keepOwner {
		t.owner = "0:0" // whoever USER is
	}
	step := s.step("COPY", files.Source, t.dest.forServer(), t.owner, t.mode)
	step.Files, step.KeepOwner = files, keepOwner
	return nil
}

func (s *stage) copyFrom(from string, t transfer) error {
	switch {
	case t.Parents, len(t.Exclude) > 0, t.Chmod != "":
		return errors.New("COPY --from does not support --parents, --exclude, or a --chmod that is not octal")
	case len(t.Inline) > 0:
		return errors.New("COPY --from cannot take a heredoc")
	case len(t.Sources) > 1:
		t.intoDir()
	}
	other, err := s.earlier(from)
	if err != nil {
		return err
	}
	for _, source := range t.Sources {
		step := s.step("COPY", path.Join("/", source), t.dest.forServer(), t.owner, t.mode)
		switch {
		case other == nil:
			step.FromImage = from
		case other.Image != Scratch && (len(other.Steps) == 0 || other.Steps[len(other.Steps)-1].Origin == other.From):
			step.FromImage = other.Image // the stage only names it
		default:
			step.FromStage = &other.Stage
			_, err = s.build(other.index)
		}
	}
	return err
}

// earlier returns the stage that --from names, or nil if it names an image.
func (s *stage) earlier(from string) (*stage, error) {
	index, isStage := instructions.HasStage(s.parsed, from)
	if number, err := strconv.Atoi(from); err == nil {
		index, isStage = number, true
	}
	switch {
	case strings.Contains(from, "$"):
		return nil, fmt.Errorf("--from takes no variables: write FROM %s AS name, and copy from that", from)
	case !isStage:
		_, err := image.Canonical(from)
		return nil, err
	case index < 0 || index >= s.index:
		return nil, fmt.Errorf("--from=%s is not a stage before this one", from)
	}
	return s.translate(index)
}
