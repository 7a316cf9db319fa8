package build

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"agentenv/envd/api"
	"agentenv/image"
	"agentenv/template"
)

// defaultImage is what E2B builds on when a plan names nothing.
const defaultImage = "e2bdev/base"

const maxSteps = 1000

// Plan is how to make a template, as E2B's clients send it.
type Plan struct {
	FromImage    string             `json:"fromImage"`
	FromTemplate string             `json:"fromTemplate"`
	Registry     *image.Credentials `json:"fromImageRegistry"`
	// DiskSizeMB picks the size of FromImage's filesystem. Zero leaves the choice to the server.
	DiskSizeMB int `json:"diskSizeMB"`
	// Pull, if false, takes a stored image without asking its registry.
	Pull     *bool  `json:"pull"`
	Steps    []Step `json:"steps"`
	Force    bool   `json:"force"`
	StartCmd string `json:"startCmd"`
	ReadyCmd string `json:"readyCmd"`
	// AsDocker gives the steps what Docker would: the image's own files, user and
	// directory, and no login shell. The disk is adapted for E2B programs after them.
	AsDocker bool `json:"asDocker"`
}

// Step is one instruction.
type Step struct {
	Type string   `json:"type"`
	Args []string `json:"args"`
	// Force runs this step and those after it even if they are cached.
	Force bool `json:"force"`
	// A COPY's source: an upload, a template or an image.
	FilesHash string `json:"filesHash"`
	From      string `json:"from"`
	FromImage string `json:"fromImage"`
	// KeepOwner makes a COPY of an upload, if it names no owner, keep those in the tar.
	KeepOwner bool `json:"keepOwner"`
}

// String is for the log, so it has the names of variables without their values.
func (s Step) String() string {
	words := []string{s.Type}
	for i, arg := range s.Args {
		if !s.setsVariables() || i%2 == 0 {
			words = append(words, arg)
		}
	}
	return strings.TrimSpace(strings.Join(words, " "))
}

func (s Step) setsVariables() bool { return s.Type == "ENV" || s.Type == "ARG" }

// arg is empty if the step has too few.
func (s Step) arg(i int) string {
	if i < len(s.Args) {
		return s.Args[i]
	}
	return ""
}

// prepare refuses a plan that could not work, and opens its uploads so that they outlast the cache.
func (j *job) prepare() (err error) {
	defer func() {
		if err != nil {
			j.closeFiles()
		}
	}()
	if err := j.plan.check(); err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	j.files = map[string]*os.File{}
	for i, step := range j.plan.Steps {
		if step.Type != "COPY" || step.FilesHash == "" || j.files[step.FilesHash] != nil {
			continue
		}
		path, err := j.Uploads.Of(j.Catalog.Team).Find(step.FilesHash)
		if err != nil {
			return fmt.Errorf("step %d: %w", i+1, err)
		}
		if j.files[step.FilesHash], err = os.Open(path); err != nil {
			return err
		}
	}
	return nil
}

func (j *job) closeFiles() {
	for _, f := range j.files {
		f.Close()
	}
}

func (p *Plan) check() (err error) {
	switch {
	case p.FromImage != "" && p.FromTemplate != "":
		return errors.New("give fromImage or fromTemplate, not both")
	case len(p.Steps) > maxSteps:
		return fmt.Errorf("there are %d steps, and the limit is %d", len(p.Steps), maxSteps)
	case p.FromTemplate != "":
		_, err = template.ParseRef(p.FromTemplate)
	case p.FromImage == "":
		p.FromImage = defaultImage
	default:
		_, err = image.Canonical(p.FromImage)
	}
	if err := errors.Join(err, p.Registry.Check()); err != nil {
		return err
	}
	for i := range p.Steps {
		step := &p.Steps[i]
		if step.Type = strings.ToUpper(step.Type); step.Type == "ADD" {
			step.Type = "COPY"
		}
		if err := step.check(); err != nil {
			return fmt.Errorf("step %d (%.20s): %w", i+1, step.Type, err)
		}
	}
	return nil
}

func (s Step) check() error {
	if strings.ContainsRune(strings.Join(s.Args, ""), 0) {
		return errors.New("an argument holds a NUL")
	}
	switch s.Type {
	case "RUN":
		return s.takes(1, 2, "a command, and optionally a user")
	case "WORKDIR", "USER":
		return s.takes(1, 2, "one argument")
	case "ENV", "ARG":
		return s.checkVariables()
	case "COPY":
		return s.checkCopy()
	}
	return errors.New("the types of step are RUN, COPY, ENV, ARG, WORKDIR and USER")
}

func (s Step) takes(least, most int, what string) error {
	if len(s.Args) < least || len(s.Args) > most {
		return fmt.Errorf("it takes %s, not %d arguments", what, len(s.Args))
	}
	return nil
}

func (s Step) checkVariables() error {
	if len(s.Args)%2 != 0 {
		return errors.New("it takes names and values in pairs")
	}
	for i := 0; i < len(s.Args); i += 2 {
		if name := s.Args[i]; name == "" || strings.Contains(name, "=") {
			return fmt.Errorf("%.100q is not a variable's name", api.ShownName(name))
		}
	}
	return nil
}

func (s Step) checkCopy() error {
	if err := s.takes(2, 4, "a source and a destination, and optionally an owner and a mode"); err != nil {
		return err
	}
	if mode := s.arg(3); mode != "" {
		if _, err := strconv.ParseUint(mode, 8, 12); err != nil {
			return fmt.Errorf("the mode %.20q is not octal, from 0 to 7777", mode)
		}
	}
	sources := 0
	for _, source := range []string{s.FilesHash, s.From, s.FromImage} {
		if source != "" {
			sources++
		}
	}
	if sources != 1 {
		return errors.New("it needs one of filesHash, from and fromImage")
	}
	return nil
}
