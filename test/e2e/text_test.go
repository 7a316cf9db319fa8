package e2e

import (
	"encoding/hex"
	"fmt"
	"net/url"
	"strings"
	"syscall"
	"testing"
	"unicode"
	"unicode/utf8"
)

// awkward would forge a line or a header, drive a terminal, leave a directory or run a command, if it were ever more than text.
const awkward = "a\r\nForged: 1\n\x1b[2J\x07\u009b31m\u202e\t'\"\\ ../../up; $(touch /tmp/ran) `touch /tmp/ran` %s %0a é"

func wantInert(t *testing.T, where, text string) {
	t.Helper()
	obeyed := func(r rune) bool { return r != '\n' && unicode.In(r, unicode.Cc, unicode.Bidi_Control) }
	if !utf8.ValidString(text) || strings.ContainsFunc(text, obeyed) || strings.Contains(text, "\nForged") || !strings.Contains(text, "Forged") {
		t.Errorf("%s has %q", where, text)
	}
}

func TestUsersTextStaysText(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	metadata := map[string]string{awkward + "\x00": awkward + "\x00"}
	b := s.create(object{"metadata": metadata, "envVars": object{"A": awkward}})
	var described struct{ Metadata map[string]string }
	s.call("GET", b.Path(), nil, &described)
	equal(t, described.Metadata, metadata)
	got := b.run(`printf %s "$A" | od -An -v -tx1 | tr -d ' \n'; test ! -e /tmp/ran; : '` + strings.ReplaceAll(awkward, "'", "") + "'")
	equal(t, got, hex.EncodeToString([]byte(awkward)))

	// Where a name has a form it is refused, and the refusal is JSON with no header of the user's.
	key, escaped := []string{"X-API-Key", s.Key}, url.PathEscape(awkward+"\x00\xff")
	for _, path := range []string{"/sandboxes/", "/templates/", "/snapshots/", "/storage/nodes/", "/keys/", "/images?image=", "/templates/a/files/", "/uploads/"} {
		for _, method := range []string{"GET", "PUT", "DELETE"} {
			resp, reply := s.send(method, path+escaped, "", key...)
			if resp.StatusCode/100 != 4 || resp.Header.Get("Forged") != "" || !utf8.ValidString(reply) {
				t.Errorf("%s %s: got %d %v %q", method, path, resp.StatusCode, resp.Header, reply)
			}
		}
	}
	refused(t, s.try("POST", b.Path()+"/snapshots", object{"name": awkward}), 400, "invalid template name")
	refused(t, s.try("POST", "/v3/templates", object{"name": "a", "tags": []string{awkward}}), 400, "the tag")
	refused(t, s.try("POST", "/keys", object{"team": awkward}), 400, "invalid name")
	refused(t, s.try("POST", "/sandboxes", object{"templateID": "base", "network": object{"maskRequestHost": awkward}}), 400, "maskRequestHost")

	// A name that is also a route's is still a name.
	b.post("/snapshots", object{"name": "tags"})
	s.operate("template", "rm", "tags")
	refused(t, s.try("GET", "/snapshots/tags", nil), 404, "not found")

	s.call("POST", "/keys", object{"team": "red", "name": awkward}, nil)
	for _, args := range [][]string{{"ls", "-o", "json"}, {"logs", b.ID, "-o", "table"}, {"logs", b.ID, "-o", "json"}, {"key", "ls", "-o", "table"}} {
		wantInert(t, fmt.Sprint("the output of ", args), s.operate(args...))
	}
	said, err := s.command("download", b.ID, "/nosuch/"+strings.NewReplacer("\n", "", "/", "").Replace(awkward), t.TempDir()).CombinedOutput()
	equal(t, err != nil, true)
	wantInert(t, "an error", string(said))

	// What a guest last wrote to its console is in the cause of its loss.
	b.run(`printf %s "$A" | sudo tee /dev/console >/dev/null`)
	must(t, syscall.Kill(vmms(t)[0].pid, syscall.SIGKILL))
	b.awaitStatus(410)
	said, _ = s.command("pause", b.ID).CombinedOutput()
	wantInert(t, "the cause", string(said))
	wantInert(t, "the server's log", s.read("server.log"))
}
