package run

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"agentenv/internal/sleep"
)

const aptLockPoll = time.Second

// WhenAptIsFree calls apt until it no longer fails for a lock that another
// package manager holds, as one often does just after a machine's first boot.
// apt's own DPkg::Lock::Timeout does not cover the locks of its lists and cache.
func WhenAptIsFree(ctx context.Context, progress io.Writer, apt func() error) error {
	for first := true; ; first = false {
		err := apt()
		if err == nil || !strings.Contains(err.Error(), "Could not get lock") {
			return err
		}
		if first {
			fmt.Fprintln(progress, "Waiting for another package manager to finish")
		}
		if !sleep.For(ctx, aptLockPoll) {
			return ctx.Err()
		}
	}
}

// AptUpdate refreshes the host's package lists.
func AptUpdate(ctx context.Context, progress io.Writer) error {
	fmt.Fprintln(progress, "Updating the host's package lists")
	return WhenAptIsFree(ctx, progress, func() error {
		return Cmd{}.Run(ctx, "apt-get", "-q", "update")
	})
}
