package httpapi

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/sandbox"
)

func (s *server) info(c *fasthttp.RequestCtx) error {
	id := pathID(c)
	if err := s.waitIfAsked(c, func(ctx context.Context) error { return s.Sandboxes.WaitDurable(ctx, id) }); err != nil {
		return err
	}
	info, err := s.Sandboxes.Get(id)
	if err != nil {
		return err
	}
	return reply(c, fasthttp.StatusOK, s.detailView(c, info))
}

// maxDurableWait bounds the waitDurable parameter, in seconds.
const maxDurableWait = 3600

// waitIfAsked serves ?waitDurable=SECONDS. Running out of time is no error: the
// reply then says that the capture is not yet durable.
func (s *server) waitIfAsked(c *fasthttp.RequestCtx, wait func(context.Context) error) error {
	limit, err := queryInt(c, "waitDurable", 0, maxDurableWait, 0)
	if err != nil || limit == 0 {
		return err
	}
	ctx, stop := WhileWanted(s.stopping, c)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, time.Duration(limit)*time.Second)
	defer cancel()
	if err := wait(ctx); ctx.Err() == nil {
		return err
	}
	return nil
}

func (s *server) kill(c *fasthttp.RequestCtx) error {
	if err := s.Sandboxes.Kill(pathID(c)); err != nil {
		return err
	}
	return noContent(c)
}

type connectRequest struct {
	shapeRequest
	memoryRequest
	Timeout   *int64 `json:"timeout"`
	AutoPause *bool  `json:"autoPause"`
}

// connect serves connect and, with onlyPaused, its older form resume.
func (s *server) connect(defaultTimeout time.Duration, onlyPaused bool) handler {
	return func(c *fasthttp.RequestCtx) error {
		var r connectRequest
		if err := decode(c, &r); err != nil {
			return err
		}
		timeout, err := seconds("timeout", r.Timeout, defaultTimeout)
		if err != nil {
			return err
		}
		info, err := s.Sandboxes.Get(pathID(c))
		switch {
		case err != nil:
			return err
		case or(r.AutoPause, false) && !info.AutoPause:
			return unsupported("changing autoPause after create")
		case r.over(info.Shape) != info.Shape:
			return invalid("a sandbox keeps its shape: cpuCount must be %d and memoryMB %d", info.CPUs, info.MemoryMB)
		case onlyPaused && info.State == sandbox.Running:
			return fail(fasthttp.StatusConflict, "the sandbox is already running")
		}
		info, resumed, err := s.Sandboxes.Connect(info.ID, r.part(), timeout)
		if err != nil {
			return err
		}
		if resumed {
			return reply(c, fasthttp.StatusCreated, s.sandboxView(c, info))
		}
		return reply(c, fasthttp.StatusOK, s.sandboxView(c, info))
	}
}

func (s *server) setTimeout(c *fasthttp.RequestCtx) error {
	var r struct {
		Timeout *int64 `json:"timeout"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	if r.Timeout == nil {
		return invalid("timeout is required")
	}
	return moveDeadline(c, "timeout", r.Timeout, s.Sandboxes.SetTimeout)
}

func (s *server) refresh(c *fasthttp.RequestCtx) error {
	var r struct {
		Duration *int64 `json:"duration"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	return moveDeadline(c, "duration", r.Duration, s.Sandboxes.Extend)
}

func moveDeadline(c *fasthttp.RequestCtx, field string, value *int64, move func(string, time.Duration) error) error {
	timeout, err := seconds(field, value, v1Timeout)
	if err != nil {
		return err
	}
	if err := move(pathID(c), timeout); err != nil {
		return pausedIsNotFound(err)
	}
	return noContent(c)
}

// pausedIsNotFound is for the routes on which E2B knows only running sandboxes.
func pausedIsNotFound(err error) error {
	if errors.Is(err, sandbox.ErrPaused) {
		return fail(fasthttp.StatusNotFound, "%v; connect to it first", err)
	}
	return err
}

func (s *server) pause(c *fasthttp.RequestCtx) error {
	var r struct {
		memoryRequest
		RequireHealthyGuest bool `json:"requireHealthyGuest"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	if r.RequireHealthyGuest {
		return unsupported("requireHealthyGuest")
	}
	if err := s.Sandboxes.Pause(pathID(c), r.part()); err != nil {
		return err
	}
	return noContent(c)
}

func (s *server) fork(c *fasthttp.RequestCtx) error {
	var r struct {
		Timeout *int64 `json:"timeout"`
		Count   *int   `json:"count"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	timeout, err := seconds("timeout", r.Timeout, v1Timeout)
	if err != nil {
		return err
	}
	count := or(r.Count, 1)
	if count < 1 || count > maxForks {
		return invalid("count must be from 1 to %d, not %d", maxForks, count)
	}
	ctx, stop := WhileWanted(s.stopping, c)
	defer stop()
	children, err := s.Sandboxes.Fork(unlessRetried(ctx, c), pathID(c), count, timeout, requestOf(c))
	if err != nil {
		return err
	}
	results := make([]map[string]any, len(children))
	for i, child := range children {
		if child.Err != nil {
			results[i] = map[string]any{"error": describe(c, child.Err)}
			continue
		}
		view := s.sandboxView(c, child.Info)
		view.ClientID = cmp.Or(child.Node, view.ClientID)
		results[i] = map[string]any{"sandbox": view}
	}
	return reply(c, fasthttp.StatusCreated, results)
}
