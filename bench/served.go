package bench

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/e2b"
	"agentenv/internal/undo"
)

// lifetime is that of every sandbox, in seconds: longer than any round.
const lifetime = 3600

// served takes its turns through the HTTP API.
type served struct {
	Config
	samples samples
}

// withSandbox creates a sandbox for use, and leaves the server at rest.
func (s *served) withSandbox(ctx context.Context, into samples, use func(e2b.Sandbox, *undo.Stack) error) (err error) {
	var cleanup undo.Stack
	defer func() { err = errors.Join(err, cleanup.Run()) }()
	var sandbox e2b.Sandbox
	err = into.time(rowCreate, func() (err error) {
		if sandbox, err = s.Client.Create(ctx, map[string]any{"templateID": s.Template, "timeout": lifetime}); err != nil {
			return err
		}
		cleanup.Push(s.deleter(sandbox.Path()))
		return s.Client.Envd(sandbox).Health(ctx)
	})
	if err != nil {
		return err
	}
	if err := errors.Join(use(sandbox, &cleanup), cleanup.Run()); err != nil {
		return err
	}
	s.Quiesce()
	return nil
}

func (s *served) deleter(path string) func() error {
	return func() error { return s.Client.Call(context.Background(), http.MethodDelete, path, nil, nil) }
}

func awaitDurable(ctx context.Context, client *e2b.Client, sandbox e2b.Sandbox) error {
	var info struct{ Durable bool }
	err := client.Call(ctx, http.MethodGet, fmt.Sprintf("%s?waitDurable=%d", sandbox.Path(), lifetime), nil, &info)
	if err == nil && !info.Durable {
		err = errors.New("a capture did not become durable")
	}
	return err
}

func (s *served) snapshot(ctx context.Context, row string, sandbox e2b.Sandbox, cleanup *undo.Stack) error {
	var snapshot struct{ SnapshotID string }
	if err := s.samples.time(row, func() error {
		return s.Client.Call(ctx, http.MethodPost, sandbox.Path()+"/snapshots", nil, &snapshot)
	}); err != nil {
		return err
	}
	cleanup.Push(s.deleter("/templates/" + url.PathEscape(snapshot.SnapshotID)))
	return awaitDurable(ctx, s.Client, sandbox)
}

func (s *served) lifecycle(ctx context.Context) error {
	return s.withSandbox(ctx, s.samples, func(sandbox e2b.Sandbox, cleanup *undo.Stack) error {
		envd := s.Client.Envd(sandbox)
		post := func(route string) error { return s.Client.Call(ctx, http.MethodPost, sandbox.Path()+route, nil, nil) }
		return inTurn(
			func() error { return s.samples.time(rowCommand, func() error { return run(ctx, envd, "true") }) },
			func() error { return s.snapshot(ctx, rowSnapshot, sandbox, cleanup) },
			func() error { return s.samples.time(rowPause, func() error { return post("/pause") }) },
			func() error {
				return s.samples.time(rowDurable, func() error { return awaitDurable(ctx, s.Client, sandbox) })
			},
			func() error {
				s.Quiesce()
				return s.samples.time(rowResume, func() error { return errors.Join(post("/connect"), envd.Health(ctx)) })
			},
		)
	})
}

func (s *served) dirtySnapshot(ctx context.Context) error {
	return s.withSandbox(ctx, samples{}, func(sandbox e2b.Sandbox, cleanup *undo.Stack) error {
		if err := run(ctx, s.Client.Envd(sandbox), s.dirty()); err != nil {
			return err
		}
		return s.snapshot(ctx, s.rowDirty(), sandbox, cleanup)
	})
}

func (s *served) fork(ctx context.Context) error {
	return s.withSandbox(ctx, samples{}, func(source e2b.Sandbox, cleanup *undo.Stack) error {
		return s.samples.time(s.rowFork(), func() error {
			children, err := s.Client.Fork(ctx, source, s.Forks, lifetime)
			var answers errgroup.Group
			for _, child := range children {
				cleanup.Push(s.deleter(child.Path()))
				answers.Go(func() error { return s.Client.Envd(child).Health(ctx) })
			}
			return errors.Join(err, answers.Wait())
		})
	})
}

func run(ctx context.Context, envd e2b.Envd, command string) error {
	_, err := envd.Run(ctx, command)
	return err
}

// inTurn runs steps until one fails.
func inTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}
