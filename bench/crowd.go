package bench

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"agentenv/internal/undo"
)

// create times one create under load, and returns the way to delete it.
func (s *served) create(ctx context.Context) (took time.Duration, remove func() error, err error) {
	start := time.Now()
	sandbox, err := s.Client.Create(ctx, map[string]any{"templateID": s.Template, "timeout": lifetime})
	if err != nil {
		return 0, func() error { return nil }, err
	}
	err = s.Client.Envd(sandbox).Health(ctx)
	return time.Since(start), s.deleter(sandbox.Path()), err
}

// series deletes each sandbox before the next create, and leaves the server no time to rest.
func (s *served) series(ctx context.Context) error {
	defer s.Pools.Settle()
	defer s.Pools.DrainPools()
	for range s.Series {
		took, remove, err := s.create(ctx)
		if err := errors.Join(err, remove()); err != nil {
			return err
		}
		s.samples.add(s.rowSeries(), took)
	}
	return nil
}

// burst keeps every sandbox until all have answered. A create that fails leaves no sample.
func (s *served) burst(ctx context.Context) error {
	defer s.Pools.Settle()
	defer s.Pools.DrainPools()
	var (
		creates sync.WaitGroup
		mu      sync.Mutex
		cleanup undo.Stack
	)
	for range s.Burst {
		creates.Go(func() {
			took, remove, err := s.create(ctx)
			mu.Lock()
			defer mu.Unlock()
			if cleanup.Push(remove); err != nil {
				fmt.Fprintf(s.Progress, "a create failed: %v\n", err)
			} else {
				s.samples.add(s.rowBurst(), took)
			}
		})
	}
	creates.Wait()
	return errors.Join(ctx.Err(), cleanup.Run())
}
