// Package sleep waits for a time, but never beyond the end of a context. A context that has
// ended is always reported, even if the time ran out too, so a loop around a sleep always stops.
package sleep

import (
	"context"
	"time"
)

// For reports whether ctx outlasted the wait.
func For(ctx context.Context, d time.Duration) bool { return OrErr(ctx, d) == nil }

// OrErr is For, with ctx's error in place of false.
func OrErr(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err()
}
