package build

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"strings"
	"time"

	"agentenv/cli/build/dockerfile"
)

// builder carries out a plan. Each stage but the last is a template only until that one is built.
type builder struct {
	remote
	options *buildOptions
	plan    *dockerfile.Plan

	converted map[string]bool
	ran       map[*dockerfile.Step]bool
	temporary map[*dockerfile.Stage]string // the ids of templates
}

func newBuilder(r remote, options *buildOptions, plan *dockerfile.Plan) *builder {
	return &builder{r, options, plan, map[string]bool{}, map[*dockerfile.Step]bool{}, map[*dockerfile.Stage]string{}}
}

func (b *builder) build(ctx context.Context) (build, error) {
	for _, warning := range b.plan.Warnings {
		b.sayf("warning: %s", warning)
	}
	for _, stage := range b.plan.Stages {
		if err := b.provide(ctx, stage); err != nil {
			return build{}, err
		}
	}
	defer b.removeTemporary(ctx)
	last := len(b.plan.Stages) - 1
	for _, stage := range b.plan.Stages[:last] {
		temporary, err := b.reserve(ctx, "stage-"+strings.ToLower(rand.Text()), b.options.shape)
		if err != nil {
			return build{}, err
		}
		b.temporary[stage] = temporary.TemplateID
		if err := b.buildStage(ctx, temporary, stage, dockerfile.Command{}, dockerfile.Command{}); err != nil {
			return build{}, err
		}
	}
	final, err := b.reserve(ctx, b.options.name, b.options.shape)
	if err != nil {
		return final, err
	}
	return final, b.buildStage(ctx, final, b.plan.Stages[last], b.plan.Start, b.plan.Ready)
}

// provide sees that the server has the images and the files of a stage.
func (b *builder) provide(ctx context.Context, stage *dockerfile.Stage) error {
	if err := b.provideImage(ctx, stage.Image); err != nil {
		return stage.From.Errorf("%w", err)
	}
	for _, s := range stage.Steps {
		var err error
		if s.Files != nil {
			err = b.upload(ctx, compressed(s.String(), s.Files))
		} else if s.FromImage != "" {
			err = b.provideImage(ctx, s.FromImage)
		}
		if err != nil {
			return s.Errorf("%w", err)
		}
	}
	return nil
}

func (b *builder) provideImage(ctx context.Context, name string) error {
	if b.converted[name] {
		return nil
	}
	b.converted[name] = true
	if name == dockerfile.Scratch {
		return b.provideScratch(ctx)
	}
	_, err := b.convert(ctx, conversion{Image: name, Refresh: b.options.pull}, &byLayer{display: b.display})
	return err
}

func (b *builder) removeTemporary(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 30*time.Second)
	defer cancel()
	for stage, id := range b.temporary {
		if err := b.Call(ctx, http.MethodDelete, "/templates/"+id, nil, nil); err != nil && !isNotFound(err) {
			b.sayf("warning: the template %s, of stage %s, is left: %v", id, stage.Name, err)
		}
	}
}

func (b *builder) recipe(stage *dockerfile.Stage) recipe {
	r := recipe{FromImage: stage.Image, AsDocker: true}
	for _, s := range stage.Steps {
		// What stages have in common runs once, even with --no-cache.
		sent := step{Type: s.Type, Args: s.Args, Force: b.options.noCache && !b.ran[s],
			From: b.temporary[s.FromStage], FromImage: s.FromImage, KeepOwner: s.KeepOwner}
		if s.Files != nil {
			sent.FilesHash = s.Files.Hash
		}
		b.ran[s] = true
		r.Steps = append(r.Steps, sent)
	}
	return r
}

func (b *builder) buildStage(ctx context.Context, as build, stage *dockerfile.Stage, start, ready dockerfile.Command) error {
	r := b.recipe(stage)
	r.StartCmd, r.ReadyCmd = start.Script, ready.Script
	log := newStageLog(b.display, stage, start, ready, len(b.plan.Stages) > 1)
	defer log.remove()
	err := b.run(ctx, as, r, log.show)
	if failure, ok := errors.AsType[*buildFailure](err); ok {
		return log.explain(failure)
	}
	return err
}
