package sandbox

import (
	"context"
	"time"

	"agentenv/sandbox/lineage"
	"agentenv/snapshot"
)

// View is a manager as one team sees it: another team's sandbox is ErrNotFound, just
// as one that never was. Its methods are the manager's, and it offers no way to the manager.
type View struct {
	m    *Manager
	team string
}

// Of returns a team's view.
func (m *Manager) Of(team string) View { return View{m, team} }

// own is id if that is the team's, and otherwise one that no sandbox has. No
// sandbox changes its team and no id is used again, so the answer stays true.
func (v View) own(id string) string {
	v.m.mu.Lock()
	defer v.m.mu.Unlock()
	if s := v.m.sandboxes[id]; s != nil && s.entered.Team == v.team {
		return id
	}
	return ""
}

// Create starts a sandbox that is the team's.
func (v View) Create(ctx context.Context, from *snapshot.Snapshot, ancestors lineage.Path, options Options, timeout time.Duration) (Info, error) {
	options.Team = v.team
	return v.m.Create(ctx, from, ancestors, options, timeout)
}

func (v View) Logs(ctx context.Context, id string) ([]Entry, error) {
	if v.own(id) == "" && !v.m.journal.wasOf(id, v.team) {
		return nil, ErrNotFound
	}
	return v.m.Logs(ctx, id)
}

func (v View) Fork(ctx context.Context, id string, count int, timeout time.Duration, request Request) ([]Started, error) {
	return v.m.Fork(ctx, v.own(id), count, timeout, request)
}

func (v View) Rollback(ctx context.Context, id string, to *snapshot.Snapshot, ancestors lineage.Path, timeout *time.Duration) (Info, error) {
	return v.m.Rollback(ctx, v.own(id), to, ancestors, timeout)
}

func (v View) Connect(id string, part Part, timeout time.Duration) (Info, bool, error) {
	return v.m.Connect(v.own(id), part, timeout)
}

func (v View) Snapshot(id string, part Part) (*snapshot.Snapshot, Record, error) {
	return v.m.Snapshot(v.own(id), part)
}

func (v View) WaitDurable(ctx context.Context, id string) error {
	return v.m.WaitDurable(ctx, v.own(id))
}

func (v View) SetEgress(id string, change func(*Egress)) error {
	return v.m.SetEgress(v.own(id), change)
}

func (v View) SetRetention(id string, d time.Duration) error { return v.m.SetRetention(v.own(id), d) }
func (v View) SetTimeout(id string, d time.Duration) error   { return v.m.SetTimeout(v.own(id), d) }
func (v View) Extend(id string, d time.Duration) error       { return v.m.Extend(v.own(id), d) }
func (v View) Get(id string) (Info, error)                   { return v.m.Get(v.own(id)) }
func (v View) Pause(id string, part Part) error              { return v.m.Pause(v.own(id), part) }
func (v View) Kill(id string) error                          { return v.m.Kill(v.own(id)) }
func (v View) Network(id string) (Network, error)            { return v.m.Network(v.own(id)) }
func (v View) Metrics(id string) ([]Sample, error)           { return v.m.Metrics(v.own(id)) }
func (v View) DefaultRates() Rates                           { return v.m.DefaultRates() }
