package sandbox

import (
	"context"
	"log/slog"
	"strings"
	"time"

	"agentenv/envd/api"
	"agentenv/internal/text"
)

// note adds to a sandbox's log. fields are names and values in turn.
func (m *Manager) note(id string, level slog.Level, message string, fields ...string) {
	event := api.Event{Time: time.Now().UTC(), Level: strings.ToLower(level.String()), Message: message}
	if len(fields) > 0 {
		event.Fields = map[string]string{}
	}
	for i := 0; i+1 < len(fields); i += 2 {
		event.Fields[fields[i]] = text.Clip(fields[i+1], maxHostBytes/8) // or a cause with a console in it would fill the log
	}
	m.journal.add(id, event)
}

// announce is note for what belongs in the server's log too.
func (m *Manager) announce(id string, level slog.Level, message string, fields ...string) {
	m.note(id, level, message, fields...)
	attrs := []slog.Attr{slog.String("sandbox", id)}
	for i := 0; i+1 < len(fields); i += 2 {
		attrs = append(attrs, slog.String(fields[i], fields[i+1]))
	}
	slog.LogAttrs(context.Background(), level, message, attrs...)
}

func (r *Record) deadline() string { return r.EndAt.Format(time.RFC3339) }

// noteFork tells a source and its children of each other.
func (m *Manager) noteFork(source string, children []Started) {
	var ids []string
	for _, child := range children {
		if child.Err == nil {
			ids = append(ids, child.ID)
			m.note(child.ID, slog.LevelInfo, "sandbox is a fork", "parent", source)
		}
	}
	if len(ids) > 0 {
		m.note(source, slog.LevelInfo, "sandbox forked", "children", strings.Join(ids, ","))
	}
}

// noteReloaded starts the log of a sandbox that an earlier run of the server left.
func (m *Manager) noteReloaded(r Record) {
	fields := []string{"state", string(r.State)}
	if r.State == Lost {
		fields = append(fields, "cause", r.Cause)
	}
	m.note(r.ID, slog.LevelInfo, "server restarted", fields...)
}
