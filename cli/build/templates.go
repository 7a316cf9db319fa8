package build

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
)

var templateName = regexp.MustCompile(`(?i)^(default/)?[a-z0-9_-]{1,128}(:[a-z0-9_.-]{1,128})?$`)

// checkTemplateName saves waiting for an image only to have the name refused.
func checkTemplateName(name string) error {
	if !templateName.MatchString(name) {
		return fmt.Errorf("%q is not a template's name: write NAME[:TAG] in letters, digits, - and _ (a tag may also have dots)", name)
	}
	if plain, _, _ := strings.Cut(templateKey(name), ":"); plain == "base" {
		return errors.New("base is the name of the built-in template")
	}
	return nil
}

// templateKey is the same for all the spellings of one name and tag.
func templateKey(name string) string {
	return strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(name), "default/"), ":default")
}

// build is a build of a template, from when it is reserved.
type build struct {
	TemplateID string `json:"templateID"`
	BuildID    string `json:"buildID"`
}

func (b build) route() string { return "/templates/" + b.TemplateID + "/builds/" + b.BuildID }

// recipe is the body that starts a build.
type recipe struct {
	FromImage  string `json:"fromImage"`
	DiskSizeMB int    `json:"diskSizeMB,omitempty"`
	// Pull is never set: images are converted first, which shows their progress.
	Pull     bool   `json:"pull"`
	Steps    []step `json:"steps"`
	StartCmd string `json:"startCmd,omitempty"`
	ReadyCmd string `json:"readyCmd,omitempty"`
	AsDocker bool   `json:"asDocker,omitempty"`
}

type step struct {
	Type      string   `json:"type"`
	Args      []string `json:"args"`
	Force     bool     `json:"force,omitempty"`
	FilesHash string   `json:"filesHash,omitempty"`
	From      string   `json:"from,omitempty"`
	FromImage string   `json:"fromImage,omitempty"`
	KeepOwner bool     `json:"keepOwner,omitempty"`
}

// entry is a line of a build's log, or the reason that it failed.
type entry struct {
	Level   string `json:"level"`
	Message string `json:"message"`
	Step    string `json:"step"` // base, finalize, or a number from 1
}

// buildFailure is a build that the server ran and gave up.
type buildFailure struct{ entry }

func (f *buildFailure) Error() string { return f.Message }

// reserve makes a build, which the server forgets unless it is run soon.
func (r remote) reserve(ctx context.Context, name string, s shape) (b build, err error) {
	request := struct {
		Name string `json:"name"`
		shape
	}{name, s}
	err = r.Call(ctx, http.MethodPost, "/v3/templates", request, &b)
	return b, err
}

// run starts a build and gives log its entries until it ends.
func (r remote) run(ctx context.Context, b build, what recipe, log func(entry)) error {
	if err := r.Call(ctx, http.MethodPost, "/v2"+b.route(), what, nil); err != nil {
		return err
	}
	for offset := 0; ; {
		var status struct {
			Status     string
			LogEntries []entry
			Reason     entry
		}
		if err := r.Call(ctx, http.MethodGet, fmt.Sprintf("%s/status?logsOffset=%d", b.route(), offset), nil, &status); err != nil {
			return err
		}
		for _, e := range status.LogEntries {
			log(e)
		}
		switch offset += len(status.LogEntries); {
		case len(status.LogEntries) > 0: // there may be more, even of a build that has ended
		case status.Status == "ready":
			return nil
		case status.Status == "error":
			return &buildFailure{status.Reason}
		default:
			if err := pause(ctx); err != nil {
				return err
			}
		}
	}
}

// nameImage makes a template that is just an image.
func (r remote) nameImage(ctx context.Context, name string, s shape, img storedImage) (build, error) {
	progress := r.countBar("template " + name)
	defer progress.remove()
	progress.set(0, 1)
	b, err := r.reserve(ctx, name, s)
	if err == nil {
		err = r.run(ctx, b, recipe{FromImage: img.Image, DiskSizeMB: img.DiskSizeMB, Steps: []step{}}, func(entry) {})
	}
	if err != nil {
		return b, fmt.Errorf("template %s: %w", name, err)
	}
	return b, nil
}
