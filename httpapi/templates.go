package httpapi

import (
	"cmp"
	"slices"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/envd/api"
	"agentenv/template"
	"agentenv/template/build"
)

type namesView struct {
	TemplateID string   `json:"templateID"`
	Public     bool     `json:"public"`
	Aliases    []string `json:"aliases"`
	Names      []string `json:"names"`
}

func viewNames(t template.About) namesView {
	if t.Name == "" {
		return namesView{t.ID, t.Public, []string{}, []string{}}
	}
	return namesView{t.ID, t.Public, []string{t.Name}, []string{template.Namespace + "/" + t.Name}}
}

// templateView describes a template by its newest build.
type templateView struct {
	namesView
	sizeView
	BuildID       string      `json:"buildID"`
	BuildStatus   build.State `json:"buildStatus"`
	BuildCount    int         `json:"buildCount"`
	SpawnCount    int         `json:"spawnCount"`
	LastSpawnedAt *time.Time  `json:"lastSpawnedAt"`
	CreatedBy     *struct{}   `json:"createdBy"` // there are no accounts
}

type sizeView struct {
	CPUCount    int       `json:"cpuCount"`
	MemoryMB    int       `json:"memoryMB"`
	DiskSizeMB  int       `json:"diskSizeMB"`
	EnvdVersion string    `json:"envdVersion"`
	CreatedAt   time.Time `json:"createdAt"`
	UpdatedAt   time.Time `json:"updatedAt"`
}

func viewSize(e template.Entry, created time.Time) (sizeView, build.State) {
	m := e.Manifest
	v := sizeView{m.CPUs, m.MemoryMB, m.DiskMB, cmp.Or(m.Envd, api.Version), created, e.CreatedAt}
	if m.ID == "" {
		return v, build.Failed
	}
	return v, build.Ready
}

func (s *server) viewTemplate(newest template.Entry) templateView {
	v := templateView{namesView: viewNames(newest.About), BuildID: newest.BuildID, BuildCount: newest.Builds}
	v.sizeView, v.BuildStatus = viewSize(newest, newest.Created)
	if uses := s.Templates.Uses(newest.ID); uses.Count > 0 {
		v.SpawnCount, v.LastSpawnedAt = uses.Count, &uses.Last
	}
	return v
}

// templates leaves out snapshots, which have a list of their own. One that has
// yet to have a good build is there under its id alone.
func (s *server) templates() (views []templateView, err error) {
	known := map[string]bool{}
	builds := s.Builds.List()
	all, err := s.Templates.List(s.stopping)
	if err != nil {
		return nil, err
	}
	for _, tags := range all {
		known[tags[0].ID] = true
		if slices.ContainsFunc(tags, func(e template.Entry) bool { return e.Sandbox == "" }) {
			views = append(views, s.viewTemplate(tags[0]))
		}
	}
	for _, b := range builds {
		if state, _, _ := b.Status(); state != build.Ready && !known[b.TemplateID] {
			known[b.TemplateID] = true
			views = append(views, templateView{
				namesView: viewNames(template.About{ID: b.TemplateID}), BuildID: b.ID, BuildStatus: state,
				sizeView: sizeView{b.CPUs, b.MemoryMB, 0, api.Version, b.CreatedAt, b.CreatedAt},
			})
		}
	}
	return views, nil
}

func (v templateView) position() position { return position{v.CreatedAt.UnixNano(), v.TemplateID} }

func (s *server) listTemplates(c *fasthttp.RequestCtx) error {
	views, err := s.templates()
	if err != nil {
		return err
	}
	slices.SortFunc(views, func(a, b templateView) int { return b.position().compare(a.position()) })
	return reply(c, fasthttp.StatusOK, orEmpty(views))
}

func (s *server) pageTemplates(c *fasthttp.RequestCtx) error {
	views, err := s.templates()
	if err == nil {
		views, err = page(c, views, templateView.position)
	}
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusOK, orEmpty(views))
}

// tagsOf returns the tags of the template that the path names.
func (s *server) tagsOf(c *fasthttp.RequestCtx) ([]template.Entry, error) {
	ref, err := parseExisting(pathID(c))
	if err != nil {
		return nil, err
	}
	if ref.Tag != "" {
		_, snap, err := s.Templates.Resolve(ref)
		if snap.Release(); err != nil {
			return nil, err
		}
	}
	return s.Templates.Tags(s.stopping, ref.Name)
}

func (s *server) templateInfo(c *fasthttp.RequestCtx) error {
	tags, err := s.tagsOf(c)
	if err != nil {
		return err
	}
	type listedBuild struct {
		sizeView
		BuildID string      `json:"buildID"`
		Status  build.State `json:"status"`
	}
	var builds []listedBuild
	for _, e := range tags {
		size, state := viewSize(e, e.CreatedAt)
		builds = append(builds, listedBuild{size, e.BuildID, state})
	}
	return reply(c, fasthttp.StatusOK, struct {
		templateView
		Builds []listedBuild `json:"builds"`
	}{s.viewTemplate(tags[0]), slices.Compact(builds)})
}

func (s *server) alias(c *fasthttp.RequestCtx) error {
	tags, err := s.tagsOf(c)
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusOK, viewNames(tags[0].About))
}

func (s *server) publish(c *fasthttp.RequestCtx) error {
	var r struct {
		Public *bool `json:"public"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	tags, err := s.tagsOf(c)
	if err != nil {
		return err
	}
	about, err := s.Templates.SetPublic(tags[0].ID, or(r.Public, tags[0].Public))
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusOK, viewNames(about))
}

func (s *server) deleteTemplate(c *fasthttp.RequestCtx) error {
	ref, err := parseExisting(pathID(c))
	if err != nil {
		return err
	}
	if err := s.Builds.Delete(ref); err != nil {
		return err
	}
	return noContent(c)
}
