package sandbox

import (
	"cmp"
	"slices"

	"github.com/google/btree"

	"agentenv/team"
)

// ledger is one team's sandboxes, in order, and what they count for. Manager.mu guards it.
type ledger struct {
	byState   map[State]*btree.BTreeG[entry]
	byKey     map[string][]*sandbox // of the request that made them
	used      load
	elsewhere load // on the cluster's other nodes, a moment ago
}

// entry is a sandbox as it was last entered. Its record never changes, so a clone of a tree can be read with no lock.
type entry struct {
	Position
	record  *Record
	sandbox *sandbox
}

// Position is a sandbox's place in a list.
type Position struct {
	StartedAt int64 // in Unix nanoseconds
	ID        string
}

// Position is the record's.
func (r *Record) Position() Position { return Position{r.StartedAt.UnixNano(), r.ID} }

func (p Position) compare(q Position) int {
	return cmp.Or(cmp.Compare(p.StartedAt, q.StartedAt), cmp.Compare(p.ID, q.ID))
}

func (m *Manager) ledgerLocked(name string) *ledger {
	if l := m.ledgers[name]; l != nil {
		return l
	}
	l := &ledger{byState: map[State]*btree.BTreeG[entry]{}, byKey: map[string][]*sandbox{}}
	for _, state := range States {
		l.byState[state] = btree.NewG(32, func(a, b entry) bool { return a.compare(b.Position) < 0 })
	}
	if m.ledgers == nil {
		m.ledgers = map[string]*ledger{}
	}
	m.ledgers[name] = l
	return l
}

// enter makes the manager's maps and the team's ledger agree with a sandbox, which
// ends any reservation that it has. It needs op, and follows every change of a record.
func (m *Manager) enter(s *sandbox) {
	record := s.record
	m.mu.Lock()
	defer m.mu.Unlock()
	if s.removed && m.sandboxes[record.ID] != s { // it has left already, and its id may have come back
		return
	}
	l, key := m.ledgerLocked(record.Team), record.Request.Key
	if old := s.entered; old != nil {
		l.byState[old.State].Delete(entry{Position: old.Position()})
	} else if m.sandboxes[record.ID] = s; key != "" {
		l.byKey[key] = append(l.byKey[key], s)
	}
	l.used = l.used.plus(s.charged, -1)
	if !s.removed {
		s.entered, s.charged = &record, record.load()
		l.byState[record.State].ReplaceOrInsert(entry{record.Position(), &record, s})
		l.used = l.used.plus(s.charged, 1)
		return
	}
	s.charged = load{}
	delete(m.sandboxes, record.ID)
	if l.byKey[key] = slices.DeleteFunc(l.byKey[key], func(other *sandbox) bool { return other == s }); len(l.byKey[key]) == 0 {
		delete(l.byKey, key)
	}
}

// load is what counts against a quota.
type load struct{ running, cpus, memoryMB, paused int }

func (a load) plus(b load, times int) load {
	return load{a.running + times*b.running, a.cpus + times*b.cpus, a.memoryMB + times*b.memoryMB, a.paused + times*b.paused}
}

func (a load) byResource() map[team.Resource]int {
	return map[team.Resource]int{team.Running: a.running, team.CPUs: a.cpus, team.MemoryMB: a.memoryMB, team.Paused: a.paused}
}

func loadOf(used map[team.Resource]int) load {
	return load{used[team.Running], used[team.CPUs], used[team.MemoryMB], used[team.Paused]}
}

func (l *ledger) total() load { return l.used.plus(l.elsewhere, 1) }

// load counts a suspended sandbox as running, so that the next start has room to resume it.
func (r *Record) load() load {
	switch {
	case r.State == Running || r.Suspended:
		return runningLoad(r.Shape)
	case r.Snapshot != "": // even if it is lost, its pause is kept
		return load{paused: 1}
	}
	return load{}
}
