package machine

import (
	"encoding/json"
	"io"
	"strings"
	"testing"

	"agentenv/envd/api"
)

func TestEventsFromAHostileGuest(t *testing.T) {
	const ok, limit = "HTTP/1.1 200 OK\r\n\r\n", 2 * api.MaxEventsBytes
	for _, c := range []struct{ name, reply, failure string }{
		{"honest", ok + `[{"message":"a"},{"message":"b"}]`, ""},
		{"an older envd", "HTTP/1.1 404 Not Found\r\n\r\n", "status 404"},
		{"not HTTP", "hello\r\n", "malformed"},
		{"not an array", ok + `{}`, "not an array"},
		{"cut off", ok + `[{"message":"a"}`, "EOF"},
		{"too long", ok + `[{"message":"` + strings.Repeat("x", limit) + `"}]`, "EOF"},
		{"too many", ok + `[` + strings.Repeat("{},", maxEvents) + `{}]`, "more than"},
	} {
		var events []api.Event
		conn := struct {
			io.Reader
			io.Writer
		}{strings.NewReader(c.reply), io.Discard}
		err := exchange(conn, "", limit, func(d *json.Decoder) (err error) {
			events, err = decodeEvents(d)
			return err
		})
		if c.failure == "" && (err != nil || len(events) != 2) || c.failure != "" && (err == nil || !strings.Contains(err.Error(), c.failure)) {
			t.Errorf("%s: got %d events and %v, want the error %q", c.name, len(events), err, c.failure)
		}
	}
}
