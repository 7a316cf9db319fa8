package sandbox

import (
	"errors"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"agentenv/envd/api"
)

func at(second int64, message string) api.Event {
	return api.Event{Time: time.Unix(second, 0), Level: "info", Message: message}
}

func wantLog(t *testing.T, m *Manager, id string, want ...string) {
	t.Helper()
	entries, err := m.Logs(t.Context(), id)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Message)
	}
	if !slices.Equal(got, want) || errors.Is(err, ErrNotFound) != (len(want) == 0) {
		t.Fatalf("the log of %s is %.40q, %v; want %q", id, got, err, want)
	}
}

func TestLogMergesAndKeepsWhatAGuestForgot(t *testing.T) {
	var m Manager
	m.journal.add("a", at(1, "created"))
	m.journal.add("a", at(4, "paused"))
	m.journal.addGuest("a", []api.Event{at(2, "one"), at(3, "two")})
	m.journal.addGuest("a", []api.Event{at(3, "two"), at(5, "three")})
	m.journal.addGuest("a", nil)
	wantLog(t, &m, "a", "created", "one", "two", "paused", "three")
}

func TestLogKeepsAnEpisodeThatWasRolledBack(t *testing.T) {
	var m Manager
	m.journal.add("a", at(1, "created"))
	m.journal.addGuest("a", []api.Event{at(2, "saved"), at(2, "saved too"), at(3, "abandoned")})
	m.journal.add("a", at(4, "rolled back"))
	m.journal.addGuest("a", []api.Event{at(2, "saved"), at(2, "saved too")})
	wantLog(t, &m, "a", "created", "saved", "saved too", "abandoned", "rolled back")
	for range 2 {
		m.journal.addGuest("a", []api.Event{at(2, "saved"), at(2, "saved too"), at(5, "anew")})
		wantLog(t, &m, "a", "created", "saved", "saved too", "abandoned", "rolled back", "anew")
	}
}

func TestLogOutlivesItsSandboxForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m Manager
		m.journal.add("live", at(1, "created"))
		m.journal.add("dead", at(2, "killed"))
		m.journal.addGuest("dead", []api.Event{at(1, "ran")})
		m.journal.end("dead")
		time.Sleep(logRetention - time.Second)
		wantLog(t, &m, "dead", "ran", "killed")
		time.Sleep(time.Second)
		wantLog(t, &m, "dead")
		wantLog(t, &m, "live", "created")
		if m.journal.guest.bytes != 0 {
			t.Errorf("%d bytes of the guest's events are left", m.journal.guest.bytes)
		}
	})
}

func TestOneLogKeepsItsLatest(t *testing.T) {
	var m Manager
	const count = 1000
	for i := range count {
		m.note("a", slog.LevelError, strconv.Itoa(i), "cause", strings.Repeat("é", maxHostBytes))
	}
	kept := m.journal.host.read("a")
	if len(kept) < 2 || kept[len(kept)-1].Message != strconv.Itoa(count-1) || m.journal.host.bytes > maxHostBytes {
		t.Fatalf("kept %d events in %d bytes", len(kept), m.journal.host.bytes)
	}
}

func TestGuestsCannotPushOutTheHostsEvents(t *testing.T) {
	var m Manager
	m.journal.add("quiet", at(1, "created"))
	large := strings.Repeat("x", maxGuestBytes/3)
	for i := range 100 {
		m.journal.addGuest(strconv.Itoa(i), []api.Event{at(1, large), at(2, large), at(3, large), at(4, large)})
	}
	wantLog(t, &m, "quiet", "created")
	if kept := m.journal.guest.read("99"); len(kept) != 2 || m.journal.guest.bytes > maxShelfBytes {
		t.Fatalf("one guest has %d events, and all have %d bytes", len(kept), m.journal.guest.bytes)
	}
}

func TestEndedLogsGoFirstAndThenTheStalest(t *testing.T) {
	var s shelf
	put := func(id string) {
		s.change(id, func(l *eventLog) { l.events, l.bytes = []api.Event{{}}, maxShelfBytes/3 })
	}
	put("read")
	put("stale")
	put("ended")
	s.end("ended")
	s.read("read")
	for _, step := range [][2]string{{"fourth", "ended"}, {"fifth", "stale"}} {
		if put(step[0]); len(s.logs) != 3 || s.logs[step[1]] != nil {
			t.Fatalf("the %s log should push out the %s one, and left %v", step[0], step[1], s.logs)
		}
	}
}

func TestTidy(t *testing.T) {
	odd := at(1, "odd")
	odd.Level = "fatal"
	got := tidy([]api.Event{at(2, "later"), {Message: "timeless"}, at(1<<40, "too late for JSON"), odd})
	if len(got) != 2 || got[0].Message != "odd" || got[0].Level != "info" || got[1].Message != "later" {
		t.Fatalf("got %v", got)
	}
}
