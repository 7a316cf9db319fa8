package client

import (
	"cmp"
	"errors"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"agentenv/internal/e2b"
)

type template struct {
	TemplateID, BuildStatus        string
	Aliases                        []string
	CPUCount, MemoryMB, DiskSizeMB int
	UpdatedAt                      time.Time
}

func (t template) id() string { return t.TemplateID }

func (template) header() []string {
	return []string{"NAME", "ID", "STATUS", "CPUS", "MEMORY", "DISK", "UPDATED"}
}

func (t template) row() []string {
	return []string{
		cmp.Or(strings.Join(t.Aliases, " "), "-"), t.TemplateID, t.BuildStatus,
		strconv.Itoa(t.CPUCount), mebibytes(t.MemoryMB), mebibytes(t.DiskSizeMB), localTime(t.UpdatedAt),
	}
}

func templateCommand() *cobra.Command {
	return family(
		&cobra.Command{Use: "template", Aliases: []string{"templates"}, Short: "List and delete templates"},
		listing(&cobra.Command{Short: "List templates"}, caller.templates),
		&cobra.Command{
			Use:               "rm TEMPLATE[:TAG]...",
			Aliases:           []string{"delete"},
			Short:             "Delete templates, or single tags; their sandboxes carry on",
			Args:              takes(1, -1),
			ValidArgsFunction: completeAll(templateNames),
			RunE:              calling(func(c caller, names []string) error { return c.each(names, c.deleteTemplate) }),
		},
	)
}

func (c caller) templates() ([]whole[template], error) {
	return e2b.List[whole[template]](c.ctx, c.Client, "/templates", nil)
}

var errEmptyName = errors.New("the name is empty")

func (c caller) deleteTemplate(name string) error {
	if name == "" {
		return errEmptyName
	}
	if name == "tags" { // which alone is another route
		name = "default/tags"
	}
	return c.Call(c.ctx, http.MethodDelete, "/templates/"+url.PathEscape(name), nil, nil)
}
