package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"agentenv/balloon"
	"agentenv/vmm"
	"agentenv/vmm/firecracker"
)

type reclaimSettings struct {
	after time.Duration
	swap  string
	ksm   bool
}

func (s *reclaimSettings) define(f *pflag.FlagSet) {
	f.DurationVar(&s.after, "reclaim-after", time.Minute, "`time` that a guest is idle before it gives up its caches, and less as memory runs short; 0 waits for a shortage")
	f.StringVar(&s.swap, "reclaim-swap", string(balloon.SwapCompressed), "`kind` of the host's swap that idle guests are paged out to: none, compressed or any")
	f.BoolVar(&s.ksm, "ksm", false, "let KSM merge guests' identical pages, by which one sandbox can learn of another's memory")
}

func (s *reclaimSettings) check() error {
	if s.after < 0 {
		return errors.New("reclaim-after must not be negative")
	}
	if !slices.Contains([]balloon.Swap{balloon.SwapNone, balloon.SwapCompressed, balloon.SwapAny}, balloon.Swap(s.swap)) {
		return fmt.Errorf("unknown reclaim-swap %q: choose none, compressed or any", s.swap)
	}
	return nil
}

// startReclaim comes before any VMM is started, since they inherit what it sets.
func (n *node) startReclaim(context.Context) error {
	if slices.ContainsFunc(n.drivers(), func(d vmm.Driver) bool { return d.Name() == firecracker.Name }) {
		if err := balloon.AvoidHugePages(); err != nil {
			return err
		}
	}
	if n.reclaim.ksm {
		if err := balloon.AllowMerging(); err != nil {
			return err
		}
		if on, _ := balloon.Merging(""); !on {
			slog.Warn("KSM is not running, so no page is merged: `aenv doctor` says how to start it")
		}
	}
	controller, err := balloon.Start(balloon.Config{
		Guests: n.reclaimable, Joined: n.runtime.Joined(), After: n.reclaim.after, Swap: balloon.Swap(n.reclaim.swap),
	})
	if err != nil {
		return err
	}
	n.teardown.Do(controller.Close)
	n.squeeze = controller.Squeeze
	return nil
}

func (n *node) reclaimable() (guests []balloon.Guest) {
	for _, m := range n.runtime.Machines() {
		if m.IsSandbox() { // the caches of a build's guest are what makes its template quick
			guests = append(guests, m)
		}
	}
	return guests
}
