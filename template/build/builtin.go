package build

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"agentenv/repo"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/template"
	"agentenv/template/images"
	"agentenv/vmm"
)

// baseWarmUp is what nearly every sandbox runs. It must not read boot_id, which is made at its first read.
const baseWarmUp = "python3 -c 'import json, os, re, subprocess' && git --version && cat /etc/os-release && ls / && id"

// Recipe is what a built-in template is made from.
type Recipe struct {
	Shape        vmm.Shape
	Disk, DiskID string // a sparse ext4 image, and its fingerprint
	template.Startup
}

func (s *Service) recipeID(r Recipe) string {
	return fmt.Sprintf("%s; %d CPUs, %d MiB; disk %s; %q", s.Runtime.Guest().ID(), r.Shape.CPUs, r.Shape.MemoryMB, r.DiskID, r.Startup)
}

// EnsureBase sees that the base template is the one that recipe makes, and
// proves that the runtime's guest works by restoring it.
func (s *Service) EnsureBase(ctx context.Context, recipe Recipe) error {
	entry, snap, err := s.Catalog.Resolve(template.Ref{Name: template.Base})
	defer snap.Release()
	if IsOutage(err) {
		return err
	}
	if err == nil && entry.Recipe == s.recipeID(recipe) {
		if err = s.prove(ctx, snap); err == nil || ctx.Err() != nil || IsOutage(err) {
			return err
		}
		slog.Warn("the base template does not start", "error", err)
		if err := s.Runtime.DiscardBlanks(); err != nil {
			return err
		}
	}
	return s.makeBuiltIn(ctx, template.Base, recipe)
}

// IsOutage reports whether a failure of EnsureBase says nothing about the template or its VMM.
func IsOutage(err error) bool {
	return errors.Is(err, repo.ErrUnavailable) || errors.Is(err, storage.ErrDied)
}

func (s *Service) prove(ctx context.Context, snap *snapshot.Snapshot) error {
	vm, err := s.Runtime.Restore(ctx, snap, machine.Owner{}, true)
	if err == nil {
		vm.Stop()
	}
	return err
}

func (s *Service) makeBuiltIn(ctx context.Context, name string, recipe Recipe) error {
	slog.Info("building the "+name+" template", "vmm", s.Runtime.Guest().Driver.Name())
	imported, err := s.Runtime.Import(ctx, recipe.Disk, recipe.DiskID)
	if err != nil {
		return err
	}
	defer imported.Release()
	disk := imported.Vary(func(m *snapshot.Manifest) { m.Shape, m.Defaults.User = recipe.Shape, images.DefaultUser })
	defer disk.Release()
	output := new(lastLines)
	how := launch{Startup: recipe.Startup, log: output}
	if name == template.Base {
		how.warmUp = baseWarmUp
	}
	snap, err := s.launch(ctx, disk, how)
	if err != nil {
		return fmt.Errorf("build the %s template: %w%s", name, err, output)
	}
	defer snap.Release()
	if err := s.prove(ctx, snap); err != nil {
		return err
	}
	_, err = s.Catalog.Put(template.Ref{Name: name}, snap, template.Build{Recipe: s.recipeID(recipe), Startup: recipe.Startup})
	return err
}

// Resolve is the catalog's, but first makes a template that is built on request,
// if it is missing or stale and no user has taken its name. That outlives ctx.
func (s *Service) Resolve(ctx context.Context, ref template.Ref) (template.Entry, *snapshot.Snapshot, error) {
	entry, snap, err := s.Catalog.Resolve(ref)
	provide := s.OnRequest[ref.Name]
	if provide == nil || ref.Tag != "" && ref.Tag != template.DefaultTag || entry.BuildID != "" && entry.Recipe == "" {
		return entry, snap, err
	}
	if err != nil && entry.BuildID == "" && !errors.Is(err, template.ErrNotFound) { // the repository did not say
		return entry, nil, err
	}
	recipe, missing := provide()
	if err == nil && (missing != nil || entry.Recipe == s.recipeID(recipe)) {
		return entry, snap, nil //nolint:nilerr // what was built still serves once its source has gone
	}
	snap.Release()
	if missing != nil {
		return entry, nil, fmt.Errorf("%w: %w", template.ErrNotFound, missing)
	}
	select {
	case made := <-s.builtIns.DoChan(ref.Name, func() (any, error) { return nil, s.operator.makeOnRequest(ref.Name, recipe) }):
		if made.Err != nil {
			return entry, nil, made.Err
		}
		return s.Catalog.Resolve(ref)
	case <-ctx.Done():
		return entry, nil, context.Cause(ctx)
	}
}

func (s *Service) makeOnRequest(name string, recipe Recipe) error {
	s.mu.Lock()
	if s.ctx.Err() != nil {
		s.mu.Unlock()
		return errStopping
	}
	s.running.Add(1)
	s.mu.Unlock()
	defer s.running.Done()
	entry, snap, err := s.Catalog.Resolve(template.Ref{Name: name})
	snap.Release()
	if err == nil && entry.Recipe == s.recipeID(recipe) { // another request has just made it
		return nil
	}
	return s.makeBuiltIn(s.ctx, name, recipe)
}
