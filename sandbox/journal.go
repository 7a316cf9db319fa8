package sandbox

import (
	"container/list"
	"slices"
	"sync"
	"time"

	"agentenv/envd/api"
)

const (
	// The bounds on one sandbox's events.
	maxHostBytes  = 64 << 10
	maxGuestBytes = api.MaxEventsBytes
	// maxShelfBytes bounds all of the host's events, and all of the guests'.
	maxShelfBytes = 32 << 20
	// logRetention is how long a log outlives its sandbox.
	logRetention = time.Hour
)

// journal holds the sandboxes' logs in memory. The host's events and the guests'
// are kept apart, so that no guest can push out the record of what was done to
// it or to another. The zero value is ready.
type journal struct{ host, guest shelf }

// add logs one of the host's events.
func (j *journal) add(id string, event api.Event) {
	j.host.change(id, func(l *eventLog) { l.add(maxHostBytes, event) })
}

// addGuest takes a guest's latest events, oldest first. Those held from other
// moments stay, since the guest may have forgotten them or been rolled back.
func (j *journal) addGuest(id string, latest []api.Event) {
	if len(latest) == 0 {
		return
	}
	j.guest.change(id, func(l *eventLog) {
		all := append(slices.DeleteFunc(l.events, func(e api.Event) bool {
			_, repeated := slices.BinarySearchFunc(latest, e, byTime)
			return repeated
		}), latest...)
		slices.SortStableFunc(all, byTime)
		l.events, l.bytes = nil, 0
		l.add(maxGuestBytes, all...)
	})
}

func byTime(a, b api.Event) int { return a.Time.Compare(b.Time) }

// own says whose a log is, for when its sandbox has gone.
func (j *journal) own(id, team string) {
	j.host.change(id, func(l *eventLog) { l.team = &team })
}

// wasOf reports whether own gave a log, which is still kept, to that team.
func (j *journal) wasOf(id, team string) bool {
	j.host.mu.Lock()
	defer j.host.mu.Unlock()
	l := j.host.logs[id]
	return l != nil && l.team != nil && *l.team == team
}

// end starts the time for which a log outlives its sandbox.
func (j *journal) end(id string) {
	j.host.end(id)
	j.guest.end(id)
}

// reopen undoes end, for a sandbox that has come back from another node.
func (j *journal) reopen(id string) {
	j.host.reopen(id)
	j.guest.reopen(id)
}

// eventLog is one sandbox's latest events from one source.
type eventLog struct {
	id       string
	team     *string     // once its sandbox has gone
	events   []api.Event // oldest first
	bytes    int
	endedAt  time.Time
	use, end *list.Element
}

func (l *eventLog) add(limit int, more ...api.Event) {
	for _, event := range more {
		l.events, l.bytes = append(l.events, event), l.bytes+weight(event)
		for l.bytes > limit {
			l.bytes -= weight(l.events[0])
			l.events[0], l.events = api.Event{}, l.events[1:]
		}
	}
}

// weight estimates the memory that an event holds.
func weight(e api.Event) int {
	const perEvent, perMap, perField = 128, 320, 64
	n := perEvent + len(e.Level) + len(e.Message)
	if e.Fields != nil {
		n += perMap
	}
	for name, value := range e.Fields {
		n += perField + len(name) + len(value)
	}
	return n
}

// shelf is the logs from one source. No other lock is taken under mu.
type shelf struct {
	mu    sync.Mutex
	logs  map[string]*eventLog
	byUse list.List // of *eventLog, stalest first
	ended list.List // of *eventLog, in the order that they ended
	bytes int
}

func (s *shelf) change(id string, change func(*eventLog)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.logs[id]
	if l == nil {
		if s.logs == nil {
			s.logs = map[string]*eventLog{}
		}
		l = &eventLog{id: id}
		s.logs[id], l.use = l, s.byUse.PushBack(l)
	}
	s.byUse.MoveToBack(l.use)
	s.bytes -= l.bytes
	change(l)
	s.bytes += l.bytes
	s.trim()
}

func (s *shelf) end(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l := s.logs[id]; l != nil {
		s.reopenLocked(l)
		l.endedAt, l.end = time.Now(), s.ended.PushBack(l)
	}
	s.trim()
}

func (s *shelf) reopen(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reopenLocked(s.logs[id])
}

func (s *shelf) reopenLocked(l *eventLog) {
	if l != nil && l.end != nil {
		s.ended.Remove(l.end)
		l.end = nil
	}
}

// read returns a copy of a log.
func (s *shelf) read(id string) []api.Event {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trim()
	l := s.logs[id]
	if l == nil {
		return nil
	}
	s.byUse.MoveToBack(l.use)
	return slices.Clone(l.events)
}

// trim drops the logs that are past their time. If room is needed, ended logs
// go first, and then those that were used longest ago.
func (s *shelf) trim() {
	for s.ended.Len() > 0 {
		l := s.ended.Front().Value.(*eventLog)
		if s.bytes <= maxShelfBytes && time.Since(l.endedAt) < logRetention {
			break
		}
		s.drop(l)
	}
	for s.bytes > maxShelfBytes {
		s.drop(s.byUse.Front().Value.(*eventLog))
	}
}

func (s *shelf) drop(l *eventLog) {
	delete(s.logs, l.id)
	s.byUse.Remove(l.use)
	if l.end != nil {
		s.ended.Remove(l.end)
	}
	s.bytes -= l.bytes
}
