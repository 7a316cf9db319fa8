// Package events remembers the latest things that envd did for a user.
//
// Invariants:
//   - The log is bounded in number, and each of its texts in length.
//   - Nothing runs in the background.
//
// Log.mu is the only lock.
package events

import (
	"encoding/json"
	"slices"
	"sync"
	"time"

	"agentenv/envd/api"
	"agentenv/internal/text"
)

const (
	capacity = 1000
	maxText  = 512
)

// Log is a ring of events. The zero Log is empty.
type Log struct {
	// OnFirstOwner, if set before the Log is used, is called when it first belongs to a sandbox.
	OnFirstOwner func()

	mu    sync.Mutex
	owner string
	// ring grows to capacity. From then on, oldest is the next to be replaced.
	ring   []api.Event
	oldest int
}

// Add records an event. fields are pairs of name and value.
func (l *Log) Add(level, message string, fields ...string) {
	event := api.Event{Time: time.Now().UTC(), Level: level, Message: text.Clip(message, maxText), Fields: map[string]string{}}
	for pair := range slices.Chunk(fields, 2) {
		event.Fields[pair[0]] = text.Clip(pair[1], maxText)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.ring) < capacity {
		l.ring = append(l.ring, event)
		return
	}
	l.ring[l.oldest], l.oldest = event, (l.oldest+1)%capacity
}

// BelongTo forgets the events if they are another sandbox's.
func (l *Log) BelongTo(sandboxID string) {
	l.mu.Lock()
	first := l.owner == ""
	if l.owner != sandboxID {
		l.owner, l.ring, l.oldest = sandboxID, nil, 0
	}
	l.mu.Unlock()
	if first && l.OnFirstOwner != nil {
		l.OnFirstOwner()
	}
}

// Latest returns as many events as fit a JSON array of api.MaxEventsBytes, oldest first.
func (l *Log) Latest() []json.RawMessage {
	l.mu.Lock()
	all := slices.Concat(l.ring[l.oldest:], l.ring[:l.oldest])
	l.mu.Unlock()
	latest, size := []json.RawMessage{}, len("[")
	for _, event := range slices.Backward(all) {
		data, err := json.Marshal(event)
		if err != nil { // a user has set the clock beyond the year 9999
			continue
		}
		if size += len(data) + len(","); size > api.MaxEventsBytes {
			break
		}
		latest = append(latest, data)
	}
	slices.Reverse(latest)
	return latest
}
