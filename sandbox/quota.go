package sandbox

import (
	"agentenv/team"
	"agentenv/vmm"
)

// A team is charged for what an operation may leave it with before the operation begins,
// so no two can take the same room. Only what a user asks for is ever refused: a pause at a
// deadline, for memory or at shutdown goes ahead, even if that takes the team past its quota.

func runningLoad(shape vmm.Shape) load {
	return load{running: 1, cpus: shape.CPUs, memoryMB: shape.MemoryMB}
}

// allow looks only at what is to grow, so a team that is past one limit can still shed the rest.
func (a load) allow(quota team.Quota, more load) error {
	if len(quota) == 0 {
		return nil
	}
	has, wants := a.byResource(), more.byResource()
	for _, resource := range team.Resources {
		if wants[resource] > 0 {
			if err := quota.Allow(resource, has[resource], wants[resource]); err != nil {
				return err
			}
		}
	}
	return nil
}

// allowNew also refuses a team that expiry has left with too many paused sandboxes, or it could gain them without end.
func (a load) allowNew(quota team.Quota, more load) error {
	if err := a.allow(quota, more); err != nil {
		return err
	}
	return quota.Allow(team.Paused, a.paused, 0)
}

// reserveNew charges a team for count new sandboxes. Each is then admitted or refunded.
func (m *Manager) reserveNew(name string, shape vmm.Shape, count int) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	l, more := m.ledgerLocked(name), load{}.plus(runningLoad(shape), count)
	if err := l.total().allowNew(m.teams.Quota(name), more); err != nil {
		return err
	}
	l.used = l.used.plus(more, 1)
	return nil
}

func (m *Manager) refund(name string, shape vmm.Shape, count int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	l := m.ledgerLocked(name)
	l.used = l.used.plus(runningLoad(shape), -count)
}

// withRoom runs an operation that may leave a sandbox with that load, if its team has the room. It needs op.
func (m *Manager) withRoom(s *sandbox, to load, operation func() error) error {
	if err := m.reserve(s, to); err != nil {
		return err
	}
	defer m.enter(s) // for one that failed
	return operation()
}

func (m *Manager) reserve(s *sandbox, to load) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s.charged == to {
		return nil
	}
	l := m.ledgerLocked(s.record.Team)
	if err := l.total().allow(m.teams.Quota(s.record.Team), to); err != nil {
		return err
	}
	l.used, s.charged = l.used.plus(to, 1), s.charged.plus(to, 1)
	return nil
}

// Used is what counts against the team's quota, with the operations that are under way.
func (v View) Used() map[team.Resource]int { return v.used().byResource() }

// CheckRoom says early that a create would be refused, whatever its shape. It reserves nothing.
func (v View) CheckRoom() error { return v.used().allowNew(v.m.teams.Quota(v.team), load{running: 1}) }

func (v View) used() load {
	v.m.mu.Lock()
	defer v.m.mu.Unlock()
	return v.m.ledgerLocked(v.team).total()
}

// UsedHere is what each team counts for on this node.
func (m *Manager) UsedHere() map[string]map[team.Resource]int {
	m.mu.Lock()
	defer m.mu.Unlock()
	used := map[string]map[team.Resource]int{}
	for name, l := range m.ledgers {
		if l.used != (load{}) && name != team.Operator {
			used[name] = l.used.byResource()
		}
	}
	return used
}

// SetUsedElsewhere replaces what the teams count for on other nodes.
func (m *Manager) SetUsedElsewhere(used map[string]map[team.Resource]int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range m.ledgers {
		l.elsewhere = load{}
	}
	for name, there := range used {
		m.ledgerLocked(name).elsewhere = loadOf(there)
	}
}
