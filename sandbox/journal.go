package sandbox

import (
	"container/list"
	"slices"
	"sync"
	"time"

	"agentenv/envd/api"
)

const (
	// The host's events and the guest's are bounded apart, so that a guest
	// cannot push out the record of what was done to it.
	maxHostBytes    = 64 << 10
	maxGuestBytes   = api.MaxEventsBytes
	maxJournalBytes = 64 << 20
	// logRetention is how long a log outlives its sandbox.
	logRetention = time.Hour
)

// journal holds the sandboxes' logs in memory. When it is full, the log that
// was used longest ago goes. Its zero value is ready, and mu is a leaf lock.
type journal struct {
	mu    sync.Mutex
	logs  map[string]*eventLog
	byUse list.List // of *eventLog, stalest first
	ended list.List // of *eventLog, in the order that they ended
	bytes int
}

type eventLog struct {
	id          string
	host, guest events
	endedAt     time.Time
	use, end    *list.Element
}

// events are the latest from one source, oldest first.
type events struct {
	list  []api.Event
	bytes int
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

func (e *events) add(limit int, more ...api.Event) {
	for _, event := range more {
		e.list, e.bytes = append(e.list, event), e.bytes+weight(event)
		for e.bytes > limit {
			e.bytes -= weight(e.list[0])
			e.list[0], e.list = api.Event{}, e.list[1:]
		}
	}
}

// add logs one of the host's events.
func (j *journal) add(id string, event api.Event) {
	j.change(id, func(l *eventLog) { l.host.add(maxHostBytes, event) })
}

// addGuest takes a guest's latest events, oldest first. Those held from before
// the first of them stay, since the guest may have forgotten them.
func (j *journal) addGuest(id string, latest []api.Event) {
	if len(latest) == 0 {
		return
	}
	j.change(id, func(l *eventLog) {
		earlier := slices.DeleteFunc(l.guest.list, func(e api.Event) bool { return !e.Time.Before(latest[0].Time) })
		l.guest = events{}
		l.guest.add(maxGuestBytes, append(earlier, latest...)...)
	})
}

// end starts the time for which a log outlives its sandbox.
func (j *journal) end(id string) {
	j.change(id, func(l *eventLog) { l.endedAt, l.end = time.Now(), j.ended.PushBack(l) })
}

func (j *journal) change(id string, change func(*eventLog)) {
	j.mu.Lock()
	defer j.mu.Unlock()
	l := j.logs[id]
	if l == nil {
		if j.logs == nil {
			j.logs = map[string]*eventLog{}
		}
		l = &eventLog{id: id}
		j.logs[id], l.use = l, j.byUse.PushBack(l)
	}
	j.byUse.MoveToBack(l.use)
	j.bytes -= l.host.bytes + l.guest.bytes
	change(l)
	j.bytes += l.host.bytes + l.guest.bytes
	j.trim()
}

// read returns copies of a log's two parts, and whether there is such a log.
func (j *journal) read(id string) (host, guest []api.Event, ok bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.trim()
	l := j.logs[id]
	if l == nil {
		return nil, nil, false
	}
	j.byUse.MoveToBack(l.use)
	return slices.Clone(l.host.list), slices.Clone(l.guest.list), true
}

// trim drops the logs that are past their time, and then makes room, at the
// cost of ended logs before any other.
func (j *journal) trim() {
	for j.ended.Len() > 0 {
		l := j.ended.Front().Value.(*eventLog)
		if j.bytes <= maxJournalBytes && time.Since(l.endedAt) < logRetention {
			break
		}
		j.drop(l)
	}
	for j.bytes > maxJournalBytes {
		j.drop(j.byUse.Front().Value.(*eventLog))
	}
}

func (j *journal) drop(l *eventLog) {
	delete(j.logs, l.id)
	j.byUse.Remove(l.use)
	if l.end != nil {
		j.ended.Remove(l.end)
	}
	j.bytes -= l.host.bytes + l.guest.bytes
}
