package httpapi

import (
	"context"
	"errors"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/sandbox/lineage"
	"agentenv/snapshot"
	"agentenv/template"
	"agentenv/template/images"
	"agentenv/vmm"
)

func (s *server) create(defaultTimeout time.Duration) handler {
	return func(c *fasthttp.RequestCtx) error {
		var r newSandbox
		if err := decode(c, &r); err != nil {
			return err
		}
		return s.start(c, &r, defaultTimeout)
	}
}

// createCold is AgentENV's route for a sandbox from an image.
func (s *server) createCold(c *fasthttp.RequestCtx) error {
	var r newSandbox
	if err := decode(c, &r); err != nil {
		return err
	}
	if r.Image == "" {
		return invalid("image is required")
	}
	return s.start(c, &r, v2Timeout)
}

func (s *server) start(c *fasthttp.RequestCtx, r *newSandbox, defaultTimeout time.Duration) error {
	if err := r.readMetadata(); err != nil {
		return err
	}
	timeout, err := seconds("timeout", r.Timeout, defaultTimeout)
	if err := errors.Join(err, r.check(), r.shapeRequest.check(s.MaxMemoryMB)); err != nil {
		return err
	}
	if err := s.Sandboxes.CheckRoom(); err != nil { // before an image is converted for nothing
		return err
	}
	ctx, stop := WhileWanted(s.stopping, c)
	defer stop()
	entry, snap, err := s.source(ctx, r)
	if err != nil {
		return err
	}
	defer snap.Release()
	shaped, err := s.reshape(ctx, snap, r)
	if err != nil {
		return err
	}
	defer shaped.Release()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}

	options := r.options(s.AutoPause, s.Retention, s.Sandboxes.DefaultRates())
	options.TemplateID, options.Alias, options.Env, options.Request = entry.ID, entry.Name, r.EnvVars, requestOf(c)
	ancestors := entry.Lineage()
	if r.Image != "" {
		ancestors = lineage.Path{{Node: entry.ID, Kind: lineage.Image, ID: entry.ID}}
	}
	info, err := s.Sandboxes.Create(unlessRetried(ctx, c), shaped, ancestors, options, timeout)
	if err != nil {
		return err
	}
	if options.Request.Key == "" && hungUp(c.Conn()) { // no one would ever learn its id
		return errors.Join(errGone, s.Sandboxes.Kill(info.ID))
	}
	s.Templates.Used(entry.ID)
	c.SetUserValue(startedKey{}, &shaped.Manifest)
	return reply(c, fasthttp.StatusCreated, s.sandboxView(c, info))
}

// source holds the snapshot that a request names. An image's name serves as its template id.
func (s *server) source(ctx context.Context, r *newSandbox) (template.Entry, *snapshot.Snapshot, error) {
	if r.Image != "" {
		conversion, err := s.Images.Begin(images.Request{Name: r.Image, DiskMB: or(r.DiskSizeMB, 0)})
		if err != nil {
			return template.Entry{}, nil, err
		}
		defer conversion.Release()
		disk, err := conversion.Wait(ctx)
		return template.Entry{About: template.About{ID: conversion.Status().Name}}, disk, err
	}
	ref, err := parseExisting(r.TemplateID)
	if err != nil {
		return template.Entry{}, nil, err
	}
	entry, snap, err := s.Builds.Resolve(ctx, ref)
	if errors.Is(err, template.ErrNotFound) && ref.Name == "mcp-gateway" { // what the SDKs ask for when given mcp
		err = unsupported("mcp, or its template mcp-gateway")
	}
	return entry, snap, err
}

// reshape holds snap, or its disk alone if the request asks for another shape.
func (s *server) reshape(ctx context.Context, snap *snapshot.Snapshot, r *newSandbox) (*snapshot.Snapshot, error) {
	if size := or(r.DiskSizeMB, snap.DiskMB); size != snap.DiskMB && size != 0 {
		return nil, invalid("a template keeps its disk: diskSizeMB must be %d", snap.DiskMB)
	}
	shape := r.over(snap.Shape)
	if r.Image != "" {
		shape = r.over(s.Shape)
	}
	if shape == snap.Shape {
		return snap.Hold(), nil
	}
	return s.diskAs(ctx, snap, shape)
}

// diskAs holds snap's disk alone, for a guest of this shape.
func (s *server) diskAs(ctx context.Context, snap *snapshot.Snapshot, shape vmm.Shape) (*snapshot.Snapshot, error) {
	disk, err := s.diskOf(ctx, snap)
	if err != nil {
		return nil, err
	}
	defer disk.Release()
	return disk.Vary(func(m *snapshot.Manifest) { m.Shape = shape }), nil
}
