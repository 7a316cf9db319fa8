package httpapi

import (
	"context"
	"errors"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/snapshot"
	"agentenv/template"
	"agentenv/template/images"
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
	ctx, stop := s.whileWanted(c)
	defer stop()
	about, snap, err := s.source(ctx, r)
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

	options := r.options(s.AutoPause, s.Retention)
	options.TemplateID, options.Alias, options.Request = about.ID, about.Name, requestOf(c)
	info, err := s.Sandboxes.Create(shaped, options, r.EnvVars, timeout)
	if err != nil {
		return err
	}
	if options.Request.Key == "" && hungUp(c.Conn()) { // no one would ever learn its id
		return errors.Join(errGone, s.Sandboxes.Kill(info.ID))
	}
	s.Templates.Used(about.ID)
	return reply(c, fasthttp.StatusCreated, s.sandboxView(info))
}

// source holds the snapshot that a request names. An image's name serves as its template id.
func (s *server) source(ctx context.Context, r *newSandbox) (template.About, *snapshot.Snapshot, error) {
	if r.Image != "" {
		conversion, err := s.Images.Begin(images.Request{Name: r.Image, DiskMB: or(r.DiskSizeMB, 0)})
		if err != nil {
			return template.About{}, nil, err
		}
		defer conversion.Release()
		disk, err := conversion.Wait(ctx)
		return template.About{ID: conversion.Status().Name}, disk, err
	}
	ref, err := parseExisting(r.TemplateID)
	if err != nil {
		return template.About{}, nil, err
	}
	entry, snap, err := s.Builds.Resolve(ctx, ref)
	if errors.Is(err, template.ErrNotFound) && ref.Name == "mcp-gateway" { // what the SDKs ask for when given mcp
		err = unsupported("mcp, or its template mcp-gateway")
	}
	return entry.About, snap, err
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
	disk, err := s.Runtime.DiskOf(ctx, snap)
	if err != nil {
		return nil, err
	}
	defer disk.Release()
	return disk.Vary(func(m *snapshot.Manifest) { m.Shape = shape }), nil
}
