package proxy

import (
	"context"
	"time"

	"agentenv/internal/sleep"
)

const (
	// lastCall is how long an idle client has to begin one more request, whose reply tells it to go.
	lastCall   = 200 * time.Millisecond
	drainCheck = 20 * time.Millisecond
)

// Drain hangs up on each client once it has no request under way. It returns when
// none is left, or ctx ends. The listeners must have been closed.
func (s *Server) Drain(ctx context.Context) {
	s.draining.Store(true)
	for start := time.Now(); s.dropIdle(time.Since(start) >= lastCall) > 0; {
		if !sleep.For(ctx, drainCheck) {
			return
		}
	}
}

// dropIdle returns how many clients are left.
func (s *Server) dropIdle(due bool) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.clients {
		if due {
			s.dropLocked(c)
		}
	}
	return len(s.clients)
}
