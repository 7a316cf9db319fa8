package bench

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/e2b"
	"agentenv/internal/stage"
	"agentenv/internal/undo"
)

// lifetime is that of every sandbox, in seconds: longer than any round.
const lifetime = 3600

// served takes its turns through the HTTP API.
type served struct {
	Config
	samples samples
	// stages has, by row, the samples of each stage that the server timed.
	stages map[string]samples
}

// waitedFor are the server's operations that a request waits for.
var waitedFor = []string{"warm_start", "restore", "mount", "capture", "clock", "record", "name"}

// time records how long call and then answer take, on a server at rest. answer may be nil.
func (s *served) time(row string, call, answer func() error) error {
	s.Pools.Settle()
	before, start := stage.Totals(waitedFor...), time.Now()
	err := call()
	own := time.Since(start)
	if err == nil && answer != nil {
		err = answer()
	}
	total := time.Since(start)
	if err != nil {
		return fmt.Errorf("%s: %w", row, err)
	}
	s.samples.add(row, total)
	if s.stages[row] == nil {
		s.stages[row] = samples{}
	}
	s.stages[row].add("answer", total-own)
	rest := own
	for name, spent := range stage.Totals(waitedFor...) {
		if spent -= before[name]; spent > 0 {
			s.stages[row].add(name, spent)
			if rest -= spent; path.Base(name) == stage.VMM || path.Base(name) == stage.Guest {
				own -= spent
			}
		}
	}
	s.stages[row].add("http and the rest", rest)
	s.samples.add(ownShare(row), own)
	return nil
}

// withSandbox creates a sandbox for use, timed as row, and leaves the server at rest.
func (s *served) withSandbox(ctx context.Context, row string, use func(e2b.Sandbox, *undo.Stack) error) error {
	return s.withSandboxOf(ctx, map[string]any{"templateID": s.Template}, row, use)
}

func (s *served) withSandboxOf(ctx context.Context, request map[string]any, row string, use func(e2b.Sandbox, *undo.Stack) error) (err error) {
	var cleanup undo.Stack
	defer s.Pools.Settle()
	defer func() { err = errors.Join(err, cleanup.Run()) }()
	var sandbox e2b.Sandbox
	request["timeout"] = lifetime
	err = s.time(row, func() (err error) {
		if sandbox, err = s.Client.Create(ctx, request); err == nil {
			cleanup.Push(s.deleter(sandbox.Path()))
		}
		return err
	}, func() error { return s.Client.Envd(sandbox).Health(ctx) })
	if err != nil || use == nil {
		return err
	}
	return use(sandbox, &cleanup)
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

func (s *served) snapshot(ctx context.Context, row string, sandbox e2b.Sandbox, cleanup *undo.Stack) (id string, err error) {
	var snapshot struct{ SnapshotID string }
	if err := s.time(row, func() error {
		return s.Client.Call(ctx, http.MethodPost, sandbox.Path()+"/snapshots", nil, &snapshot)
	}, nil); err != nil {
		return "", err
	}
	cleanup.Push(s.deleter("/templates/" + url.PathEscape(snapshot.SnapshotID)))
	return snapshot.SnapshotID, s.timeDurable(ctx, row, sandbox)
}

func (s *served) pause(ctx context.Context, row string, sandbox e2b.Sandbox) error {
	if err := s.time(row, func() error { return s.Client.Call(ctx, http.MethodPost, sandbox.Path()+"/pause", nil, nil) }, nil); err != nil {
		return err
	}
	return s.timeDurable(ctx, row, sandbox)
}

func (s *served) timeDurable(ctx context.Context, row string, sandbox e2b.Sandbox) error {
	return s.samples.time(durable(row), func() error { return awaitDurable(ctx, s.Client, sandbox) })
}

// restart times a call that gives a sandbox a new guest.
func (s *served) restart(ctx context.Context, row string, sandbox e2b.Sandbox, route string, body any) error {
	return s.time(row,
		func() error { return s.Client.Call(ctx, http.MethodPost, sandbox.Path()+route, body, nil) },
		func() error { return s.Client.Envd(sandbox).Health(ctx) })
}

// lifecycle begins with nothing in any pool. Its creates are the demand that fills them.
func (s *served) lifecycle(ctx context.Context) error {
	s.Pools.DrainPools()
	return inTurn(
		func() error { return s.withSandbox(ctx, rowCreateEmpty, nil) },
		func() error { return s.withSandbox(ctx, untimed, nil) },
		func() error { return s.withSandbox(ctx, rowCreateWarm, nil) },
		func() error {
			s.Pools.DrainWarm()
			return s.withSandbox(ctx, rowCreate, func(sandbox e2b.Sandbox, cleanup *undo.Stack) error { return s.live(ctx, sandbox, cleanup) })
		},
	)
}

func (s *served) live(ctx context.Context, sandbox e2b.Sandbox, cleanup *undo.Stack) error {
	var snapshot string
	return inTurn(
		func() error {
			// It comes at once, as a user's does, and so may meet the pools' restocking.
			return s.samples.time(rowCommand, func() error { return run(ctx, s.Client.Envd(sandbox), "true") })
		},
		func() (err error) {
			snapshot, err = s.snapshot(ctx, rowSnapshot, sandbox, cleanup)
			return err
		},
		func() error { return s.pause(ctx, rowPause, sandbox) },
		func() error { return s.restart(ctx, rowResume, sandbox, "/connect", nil) },
		func() error {
			return s.restart(ctx, rowRollback, sandbox, "/rollback", map[string]string{"snapshotID": snapshot})
		},
		func() error { return s.pause(ctx, untimed, sandbox) },
		func() error {
			s.Pools.Settle()
			s.Pools.DrainPools()
			return s.restart(ctx, rowResumeEmpty, sandbox, "/connect", nil)
		},
	)
}

const benchImage = "bench-image"

// convertImage makes a small image of some of a sandbox's files. A start reads no more of a large one.
func (s *served) convertImage(ctx context.Context) error {
	tar, err := os.Create(filepath.Join(s.Dir, "image.tar"))
	if err != nil {
		return err
	}
	defer tar.Close()
	err = s.withSandbox(ctx, untimed, func(sandbox e2b.Sandbox, _ *undo.Stack) error {
		return s.Client.Envd(sandbox).Follow(ctx, "sudo tar -C / -c etc usr/lib/os-release", func(stdout, _ []byte) error {
			_, err := tar.Write(stdout)
			return err
		})
	})
	if err != nil {
		return err
	}
	if err := loadImage(ctx, s.Client, benchImage, tar.Name()); err != nil {
		return err
	}
	return s.startImage(ctx, untimed)
}

func (s *served) startImage(ctx context.Context, row string) error {
	s.Pools.DrainWarm()
	return s.withSandboxOf(ctx, map[string]any{"templateID": s.Template, "metadata": map[string]string{"aenv.image": benchImage}}, row, nil)
}

// after runs a command in a new sandbox, and then times a capture.
func (s *served) after(command string, capture func(context.Context, e2b.Sandbox, *undo.Stack) error) round {
	return func(ctx context.Context) error {
		s.Pools.DrainWarm()
		return s.withSandbox(ctx, untimed, func(sandbox e2b.Sandbox, cleanup *undo.Stack) error {
			s.Pools.Settle()
			return inTurn(
				func() error { return run(ctx, s.Client.Envd(sandbox), command) },
				func() error { return prime(2 * s.Snapshot.MemoryBytes()) },
				func() error { return capture(ctx, sandbox, cleanup) },
			)
		})
	}
}

func (s *served) pauseAfter(row, command string) round {
	return s.after(command, func(ctx context.Context, sandbox e2b.Sandbox, _ *undo.Stack) error { return s.pause(ctx, row, sandbox) })
}

func (s *served) snapshotAfter(row, command string) round {
	return s.after(command, func(ctx context.Context, sandbox e2b.Sandbox, cleanup *undo.Stack) error {
		_, err := s.snapshot(ctx, row, sandbox, cleanup)
		return err
	})
}

func (s *served) fork(count int) round {
	return func(ctx context.Context) error {
		s.Pools.DrainWarm()
		return s.withSandbox(ctx, untimed, func(source e2b.Sandbox, cleanup *undo.Stack) error {
			s.Pools.Settle()
			if err := prime(int64(count) * forkBytes); err != nil {
				return err
			}
			return s.samples.time(rowFork(count), func() error {
				children, err := s.Client.Fork(ctx, source, count, lifetime)
				var answers errgroup.Group
				for _, child := range children {
					cleanup.Push(s.deleter(child.Path()))
					answers.Go(func() error { return s.Client.Envd(child).Health(ctx) })
				}
				return errors.Join(err, answers.Wait())
			})
		})
	}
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
