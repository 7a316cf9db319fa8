package client

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"agentenv/internal/e2b"
)

const (
	// lease is how long a sandbox is sure to live on after a command has let go of it.
	lease seconds = 60
	// tidyWait bounds what a command still does once it has failed or been interrupted.
	tidyWait = 30 * time.Second
)

// awake is the states in which a sandbox can be entered.
const awake = "running,paused"

// enter resumes a sandbox if it is paused, and keeps it from expiring until leave is called.
func (c caller) enter(id string) (guest e2b.Envd, leave func(), err error) {
	var s sandbox
	if err := c.onSandbox(http.MethodGet, id, "", nil, &s); err != nil {
		return guest, nil, err
	}
	lifetime := lease
	if s.State == "paused" {
		lifetime = defaultLifetime
	}
	if err := c.onSandbox(http.MethodPost, id, "/connect", map[string]seconds{"timeout": lifetime}, &s); err != nil {
		return guest, nil, err
	}
	guest = c.Envd(s.Sandbox)
	guest.URL = cmp.Or(c.sandboxURL, guest.URL)
	// A command may take its time over a signal, so only leave ends the renewals.
	c.ctx, leave = context.WithCancel(context.WithoutCancel(c.ctx))
	go c.renew(id, time.Tick(time.Duration(lease)*time.Second/4))
	return guest, leave, nil
}

// renew never shortens a sandbox's life, nor wakes one that somebody has paused.
func (c caller) renew(id string, ticks <-chan time.Time) {
	for {
		select {
		case <-ticks:
			// The next try may work, and if the sandbox has gone then the command finds out.
			_ = c.onSandbox(http.MethodPost, id, "/refreshes", map[string]seconds{"duration": lease}, nil)
		case <-c.ctx.Done():
			return
		}
	}
}

// afterwards is the context for tidying up.
func (c caller) afterwards() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(c.ctx), tidyWait)
}
