package build

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"agentenv/snapshot"
)

// State is how far a build has come.
type State string

// The states.
const (
	Waiting  State = "waiting"
	Building State = "building"
	Ready    State = "ready"
	Failed   State = "error"
)

// The stages of a build besides its steps, which go by their numbers from 1.
const (
	stageBase     = "base"
	stageFinalize = "finalize"
)

// Bounds on a build's log. Past maxLogBytes, only the output that explains a failure is kept.
const (
	maxLogBytes  = 4 << 20
	maxLineBytes = 4 << 10
	lineOverhead = 100
	tailLines    = 20
)

// Entry is a line of a build's log.
type Entry struct {
	Time    time.Time `json:"timestamp"`
	Level   string    `json:"level"`
	Message string    `json:"message"`
	Step    string    `json:"step,omitempty"`
}

// Failure is why a build failed.
type Failure struct {
	Message string  `json:"message"`
	Step    string  `json:"step,omitempty"`
	Tail    []Entry `json:"logEntries,omitempty"` // the end of that step's output
}

// Build is one attempt at a template. Its exported fields never change.
type Build struct {
	Order
	ID        string
	CreatedAt time.Time

	ctx    context.Context
	cancel context.CancelCauseFunc
	expiry *time.Timer // guarded by Service.mu
	naming sync.Mutex  // held while it is put in the catalog

	mu       sync.Mutex
	state    State
	stage    string
	log      []Entry // only appended to
	logBytes int
	tail     []Entry
	failure  *Failure
	kept     *snapshot.Snapshot   // the steps that have succeeded
	sources  []*snapshot.Snapshot // what it copied from, which may have no name to keep its steps cached
}

// Status returns the state, the log so far, and the failure if there was one.
// The caller must change neither.
func (b *Build) Status() (State, []Entry, *Failure) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.state, slices.Clip(b.log), b.failure
}

func (b *Build) begin() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.state != Waiting {
		return false
	}
	b.state = Building
	return true
}

func (b *Build) end(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err == nil {
		b.state = Ready
		return
	}
	if b.logBytes > maxLogBytes {
		b.log = append(b.log, b.tail...)
	}
	b.state, b.failure = Failed, &Failure{Message: err.Error(), Step: b.stage, Tail: b.tail}
	b.log = append(b.log, Entry{b.tick(), "error", "Build failed: " + err.Error(), b.stage})
}

// keep holds disk, which may be nil, in place of what was kept.
func (b *Build) keep(disk *snapshot.Snapshot) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.kept.Release()
	if b.kept = nil; disk != nil && b.ctx.Err() == nil {
		b.kept = disk.Hold()
	}
}

// keepSource holds disk until release.
func (b *Build) keepSource(disk *snapshot.Snapshot) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() == nil {
		b.sources = append(b.sources, disk.Hold())
	}
}

// release lets go of all that a cancelled build holds.
func (b *Build) release() {
	b.keep(nil)
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, disk := range b.sources {
		disk.Release()
	}
	b.sources = nil
}

func (b *Build) enter(stage string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stage, b.tail = stage, nil
}

func (b *Build) logf(level, format string, args ...any) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.log = append(b.log, Entry{b.tick(), level, clip(fmt.Sprintf(format, args...)), b.stage})
}

// tick is the time of a new entry. No two share a millisecond, so that a cursor can tell them apart.
func (b *Build) tick() time.Time {
	now := time.Now().UTC()
	if n := len(b.log); n > 0 && now.UnixMilli() <= b.log[n-1].Time.UnixMilli() {
		return b.log[n-1].Time.Add(time.Millisecond)
	}
	return now
}

func clip(text string) string {
	if len(text) > maxLineBytes {
		text = text[:maxLineBytes] + "…"
	}
	return strings.ToValidUTF8(text, "\uFFFD")
}

func (b *Build) logOutput(line []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	entry := Entry{b.tick(), "info", clip(string(line)), b.stage}
	b.tail = append(b.tail[max(0, len(b.tail)+1-tailLines):], entry)
	if b.logBytes > maxLogBytes {
		return
	}
	b.log = append(b.log, entry)
	if b.logBytes += len(entry.Message) + lineOverhead; b.logBytes > maxLogBytes {
		b.log = append(b.log, Entry{b.tick(), "warn", "The log is full: further output is left out", b.stage})
	}
}

// lines cuts one stream of output into log entries.
type lines struct {
	emit    func([]byte)
	partial []byte
}

func (l *lines) write(data []byte) {
	for len(data) > 0 {
		end := bytes.IndexAny(data, "\r\n")
		if end < 0 {
			end = len(data)
		}
		l.partial = append(l.partial, data[:min(end, max(0, maxLineBytes+1-len(l.partial)))]...)
		if end == len(data) {
			return
		}
		l.flush()
		data = data[end+1:]
	}
}

func (l *lines) flush() {
	if len(l.partial) > 0 {
		l.emit(l.partial)
		l.partial = l.partial[:0]
	}
}
