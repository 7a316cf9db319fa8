package httpapi

import (
	"cmp"
	"slices"

	"github.com/valyala/fasthttp"

	"agentenv/image"
	"agentenv/template"
)

func (s *server) createSnapshot(c *fasthttp.RequestCtx) error {
	var r struct {
		memoryRequest
		Name string `json:"name"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	var name template.Ref
	if r.Name != "" {
		var err error
		if name, err = template.ParseNewName(r.Name); err != nil {
			return err
		}
	}
	if err := s.Templates.CheckRoom(s.stopping, name.Name, []string{cmp.Or(name.Tag, template.DefaultTag)}); err != nil { // before the guest is frozen
		return err
	}
	snap, source, err := s.Sandboxes.Snapshot(pathID(c), r.part())
	if err != nil {
		return pausedIsNotFound(err)
	}
	defer snap.Release()
	entry, err := s.Templates.Put(name, snap, template.Build{Sandbox: source.ID, Ancestors: source.Lineage})
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusCreated, viewSnapshot(entry))
}

func (s *server) snapshotInfo(c *fasthttp.RequestCtx) error {
	ref, err := parseExisting(pathID(c))
	if err != nil {
		return err
	}
	entry, snap, err := s.Templates.Resolve(ref)
	if err != nil {
		return err
	}
	defer snap.Release()
	if err := s.waitIfAsked(c, snap.Durability.Wait); err != nil {
		return err
	}
	entry.Durable = snap.Durability.Durable()
	return reply(c, fasthttp.StatusOK, viewSnapshot(entry))
}

// exportSnapshot replies once the image is in its registry, and stops if the client hangs up.
func (s *server) exportSnapshot(c *fasthttp.RequestCtx) error {
	var r struct {
		Image    string             `json:"image"`
		Registry *image.Credentials `json:"registry"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	if r.Image == "" {
		return invalid("image is required")
	}
	ref, err := parseExisting(pathID(c))
	if err != nil {
		return err
	}
	_, snap, err := s.Templates.Resolve(ref)
	if err != nil {
		return err
	}
	defer snap.Release()
	ctx, cancel := WhileWanted(s.stopping, c)
	defer cancel()
	pushed, err := s.Images.Export(ctx, snap, r.Image, r.Registry)
	if err != nil && ctx.Err() != nil {
		return fail(fasthttp.StatusServiceUnavailable, "the export was given up before it had finished")
	}
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusOK, pushed)
}

func (s *server) listSnapshots(c *fasthttp.RequestCtx) error {
	sandboxID, name := query(c, "sandboxID"), query(c, "name")
	ref, badName := template.ParseRef(name)
	all, err := s.Templates.List(s.stopping)
	if err != nil {
		return err
	}
	entries := slices.DeleteFunc(slices.Concat(all...), func(e template.Entry) bool {
		named := badName == nil && ref.Covers(e.Name, e.ID, e.Tag)
		return e.Sandbox == "" || sandboxID != "" && sandboxID != e.Sandbox || name != "" && !named
	})
	entries, err = page(c, entries, func(e template.Entry) position { return position{e.CreatedAt.UnixNano(), e.BuildID + e.Tag} })
	if err != nil {
		return err
	}
	return replyEach(c, entries, viewSnapshot)
}

// parseExisting parses a reference to a template. One that is malformed names none.
func parseExisting(text string) (template.Ref, error) {
	ref, err := template.ParseRef(text)
	if err != nil {
		return ref, fail(fasthttp.StatusNotFound, "%v: %v", template.ErrNotFound, err)
	}
	return ref, nil
}
