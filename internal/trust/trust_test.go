package trust

import (
	"crypto/tls"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"agentenv/internal/testenv"
)

func secretOf(t *testing.T, letter string) *Secret {
	s, err := New(strings.Repeat(letter, MinLength))
	testenv.Must(t, err)
	return s
}

func TestLoad(t *testing.T) {
	path, text := filepath.Join(t.TempDir(), "secret"), strings.Repeat("a", MinLength)
	for _, saved := range []string{text, text + "\n", "\ufeff" + text + "\r\n"} {
		testenv.Must(t, os.WriteFile(path, []byte(saved), 0o600))
		// A cluster's key must be the same in every release.
		if s, err := Load(path); err != nil || s.OperatorKey() != "e2b_9306b5da0181d72227af9450f75325a285fbd787" {
			t.Errorf("%q gave %+v, %v", saved, s, err)
		}
	}
	testenv.Must(t, os.WriteFile(path, []byte("short"), 0o600))
	if _, err := Load(path); err == nil || !strings.Contains(err.Error(), "at least 32") {
		t.Errorf("a short secret gave %v", err)
	}
}

func TestOnlyMembersShakeHands(t *testing.T) {
	ours, theirs := secretOf(t, "a"), secretOf(t, "b")
	gullible := theirs.Client("node")
	gullible.VerifyConnection = nil
	for name, c := range map[string]struct {
		client *tls.Config
		admit  bool
	}{
		"a member":                    {secretOf(t, "a").Client("node"), true},
		"one that wants another node": {ours.Client("other"), false},
		"a stranger":                  {theirs.Client("node"), false},
		"one that trusts anyone":      {gullible, false},
		"one with no certificate":     {&tls.Config{ServerName: "node", InsecureSkipVerify: true}, false},
	} {
		l, err := tls.Listen("tcp", "127.0.0.1:0", ours.Server("node"))
		testenv.Must(t, err)
		conn, err := net.Dial("tcp", l.Addr().String())
		testenv.Must(t, err)
		go func() { _ = tls.Client(conn, c.client).Handshake() }()
		accepted, err := l.Accept()
		testenv.Must(t, err)
		if err := accepted.(*tls.Conn).Handshake(); (err == nil) != c.admit {
			t.Errorf("%s: %v", name, err)
		}
		conn.Close()
		accepted.Close()
		l.Close()
	}
}

func TestASealOpensOnlyAsItWasMade(t *testing.T) {
	s := secretOf(t, "a")
	sealed := s.Seal([]byte("token"), "one")
	if data, err := secretOf(t, "a").Open(sealed, "one"); err != nil || string(data) != "token" || strings.Contains(string(sealed), "token") {
		t.Errorf("%q opened as %q, %v", sealed, data, err)
	}
	_, otherLabel := s.Open(sealed, "two")
	_, otherSecret := secretOf(t, "b").Open(sealed, "one")
	_, cut := s.Open(sealed[:5], "one")
	if otherLabel == nil || otherSecret == nil || cut == nil {
		t.Error(otherLabel, otherSecret, cut)
	}
}
