package sandbox

import (
	"slices"
	"time"

	"github.com/google/btree"
)

// Query chooses from a team's sandboxes, which are listed newest first.
type Query struct {
	States []State
	// Match, if it is set, must not change what it is given.
	Match func(*Record) bool

	OldestFirst bool
	// After, if it is set, is the last of the page before.
	After *Position
	// Limit is zero for all.
	Limit int
}

// trees is the team's sandboxes of those states at one moment, so that one that changes state
// is not seen twice or missed. A clone costs no copy.
func (v View) trees(states []State) (trees []*btree.BTreeG[entry]) {
	v.m.mu.Lock()
	defer v.m.mu.Unlock()
	for state, tree := range v.m.ledgerLocked(v.team).byState {
		if slices.Contains(states, state) {
			trees = append(trees, tree.Clone())
		}
	}
	return trees
}

// List describes the sandboxes that q chooses. It visits none before the page, and of each state at most a page that match.
func (v View) List(q Query) []Info {
	var found []entry
	for _, tree := range v.trees(q.States) {
		found = append(found, q.first(tree)...)
	}
	slices.SortFunc(found, func(a, b entry) int {
		if q.OldestFirst {
			return a.compare(b.Position)
		}
		return b.compare(a.Position)
	})
	if q.Limit > 0 {
		found = found[:min(q.Limit, len(found))]
	}
	infos := make([]Info, len(found))
	for i, e := range found {
		infos[i] = Info{Record: *e.record, Durable: e.sandbox.durable()}
	}
	return infos
}

func (q Query) first(tree *btree.BTreeG[entry]) (found []entry) {
	visit := func(e entry) bool {
		if (q.After == nil || e.Position != *q.After) && (q.Match == nil || q.Match(e.record)) {
			found = append(found, e)
		}
		return q.Limit == 0 || len(found) < q.Limit
	}
	switch {
	case q.After == nil && q.OldestFirst:
		tree.Ascend(visit)
	case q.After == nil:
		tree.Descend(visit)
	case q.OldestFirst:
		tree.AscendGreaterOrEqual(entry{Position: *q.After}, visit)
	default:
		tree.DescendLessOrEqual(entry{Position: *q.After}, visit)
	}
	return found
}

// CountRunning counts the running sandboxes that match, or with nil all of them.
func (v View) CountRunning(match func(*Record) bool) int {
	running := v.trees([]State{Running})[0]
	if match == nil {
		return running.Len()
	}
	return len(Query{Match: match}.first(running))
}

// MadeBy describes the sandboxes, lost ones too, that calls with key have made since a time.
func (v View) MadeBy(key string, since time.Time) (made []Info) {
	v.m.mu.Lock()
	keyed := slices.Clone(v.m.ledgerLocked(v.team).byKey[key])
	v.m.mu.Unlock()
	for _, s := range keyed {
		if info, _ := s.info(); info.Request.Time.After(since) { // its state says if it is lost
			made = append(made, info)
		}
	}
	return made
}

// running is every team's sandboxes that are on record as running.
func (m *Manager) running() (running []*sandbox) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range m.ledgers {
		l.byState[Running].Ascend(func(e entry) bool {
			running = append(running, e.sandbox)
			return true
		})
	}
	return running
}

// Count is the number of every team's sandboxes in each state.
func (m *Manager) Count() map[State]int {
	m.mu.Lock()
	defer m.mu.Unlock()
	counts := map[State]int{}
	for _, l := range m.ledgers {
		for state, tree := range l.byState {
			counts[state] += tree.Len()
		}
	}
	return counts
}

// HasPause reports whether one of the team's sandboxes keeps that snapshot as its pause.
func (v View) HasPause(snapshotID string) bool {
	for _, tree := range v.trees(States) {
		if len(Query{Limit: 1, Match: func(r *Record) bool { return r.Snapshot == snapshotID || r.Fallback == snapshotID }}.first(tree)) > 0 {
			return true
		}
	}
	return false
}
