package events

import (
	"encoding/json"
	"strconv"
	"strings"
	"testing"

	"agentenv/envd/api"
)

func TestTheLatestAreKeptInOrder(t *testing.T) {
	const added = 2*capacity + 7
	// JSON makes six bytes of each of the second text's.
	for text, all := range map[string]bool{"short": true, strings.Repeat("\x01", 100*maxText): false} {
		var l Log
		for i := range added {
			l.Add("info", strconv.Itoa(i), "text", text)
		}
		var events []api.Event
		body, err := json.Marshal(l.Latest())
		if err == nil {
			err = json.Unmarshal(body, &events)
		}
		if err != nil || len(body) > api.MaxEventsBytes || len(events) < 100 || all != (len(events) == capacity) {
			t.Fatalf("%d events in %d bytes, %v", len(events), len(body), err)
		}
		for i, event := range events {
			if want := strconv.Itoa(added - len(events) + i); event.Message != want {
				t.Fatalf("event %d is %s, want %s", i, event.Message, want)
			}
		}
	}
}
