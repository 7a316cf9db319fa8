package session

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"

	"agentenv/internal/testenv"
)

var must = testenv.Must

// surroundings is all that Find looks at.
type surroundings struct {
	flags, variables string
	file, address    string
}

func (s surroundings) command(t *testing.T) *cobra.Command {
	home := t.TempDir()
	for _, pair := range strings.Fields("E2B_API_URL= E2B_API_KEY= E2B_SANDBOX_URL= XDG_CONFIG_HOME= " + s.variables) {
		name, value, _ := strings.Cut(pair, "=")
		t.Setenv(name, value)
	}
	t.Setenv("HOME", home)
	t.Setenv("AENV_HOME", home)
	stored, err := filePath()
	must(t, err)
	for path, content := range map[string]string{stored: s.file, home + "/run/address": s.address, home + "/api-key": "local\r\n"} {
		if content != "" {
			must(t, os.MkdirAll(filepath.Dir(path), 0o700))
			must(t, os.WriteFile(path, []byte(content), 0o600))
		}
	}
	cmd := new(cobra.Command)
	AddFlags(cmd)
	must(t, cmd.ParseFlags(strings.Fields(s.flags)))
	return cmd
}

func TestFind(t *testing.T) {
	const (
		file      = "url = 'http://file.test/'\r\napi_key = 'stored'\r\n"
		variables = "E2B_API_URL=http://env.test E2B_API_KEY=exported E2B_SANDBOX_URL=http://proxy.test"
		address   = "http://127.0.0.1:81"
	)
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(file)
	must(t, err)
	for name, c := range map[string]struct {
		surroundings
		want string // URL, key and sandbox URL, or part of the error
	}{
		"flags first":        {surroundings{"--api-url http://flag.test --api-key typed", variables, "broken", address}, "http://flag.test typed ;"},
		"then variables":     {surroundings{"", variables, "broken", address}, "http://env.test exported http://proxy.test;"},
		"then the file":      {surroundings{"", "", file, address}, "http://file.test stored ;"},
		"then the home":      {surroundings{"", "", "", address}, address + " local ;"},
		"then nothing":       {surroundings{"", "E2B_API_KEY=exported", "", ""}, "no server is known"},
		"a key alone":        {surroundings{"--api-key typed", variables, file, ""}, "http://env.test typed http://proxy.test;"},
		"a known URL alone":  {surroundings{"--api-url http://file.test", variables, file, ""}, "http://file.test stored ;"},
		"a new URL alone":    {surroundings{"--api-url http://new.test", variables, file, address}, "no key is known for http://new.test"},
		"a stray proxy":      {surroundings{"", "E2B_SANDBOX_URL=http://proxy.test", file, ""}, "http://file.test stored ;"},
		"no scheme":          {surroundings{"", "E2B_API_URL=localhost:8000", file, ""}, `E2B_API_URL: "localhost:8000" is not a URL`},
		"a BOM":              {surroundings{file: "\ufeff" + file}, "http://file.test stored ;"},
		"UTF-16":             {surroundings{file: wide}, "http://file.test stored ;"},
		"bad syntax":         {surroundings{file: "\ufeff# mine\r\n\r\nurl = http://x\r\n"}, "credentials.toml:3: "},
		"an unknown key":     {surroundings{file: file + "\r\nkey = 'x'\r\n"}, `credentials.toml:4: the file holds url and api_key, not "key"`},
		"a table":            {surroundings{file: "\n[server]\n" + file}, `credentials.toml:2: the file holds url and api_key, not "server"`},
		"a number":           {surroundings{file: "url = 'http://x.test'\napi_key = 7"}, "credentials.toml:2: api_key must be in quotes"},
		"a bad stored URL":   {surroundings{file: "\nurl = 'x.test'"}, `credentials.toml:2: "x.test" is not a URL`},
		"a newer file":       {surroundings{file: "servers = []\nversion = 2"}, "credentials.toml: it has format version 2"},
		"a stored key alone": {surroundings{file: "api_key = 'x'", address: address}, "no url"},
	} {
		t.Run(name, func(t *testing.T) {
			s, err := Find(c.command(t))
			got := s.URL + " " + s.Key + " " + s.SandboxURL + ";"
			if err != nil {
				got = err.Error()
			}
			if !strings.Contains(got, c.want) {
				t.Fatalf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestStoreIsPrivate(t *testing.T) {
	cmd := surroundings{file: "broken"}.command(t)
	path, err := filePath()
	must(t, err)
	must(t, os.Chmod(path, 0o644))
	_, err = Store(Server{URL: "http://x.test", Key: `a"b\`})
	must(t, err)
	info, err := os.Stat(path)
	must(t, err)
	if s, err := Find(cmd); err != nil || s.Key != `a"b\` || info.Mode() != 0o600 {
		t.Fatalf("got %+v, %v, in a file of mode %v", s, err, info.Mode())
	}
}

func TestStoreKeepsANewerFile(t *testing.T) {
	const newer = "version = 2\n"
	surroundings{file: newer}.command(t)
	_, refusal := Store(Server{URL: "http://x.test", Key: "k"})
	path, err := filePath()
	must(t, err)
	if data, _ := os.ReadFile(path); refusal == nil || !strings.Contains(refusal.Error(), "upgrade aenv") || string(data) != newer {
		t.Fatalf("got %v, and the file holds %q", refusal, data)
	}
}

func TestASecretGivenAsAURLIsNotRepeated(t *testing.T) {
	for _, address := range []string{"http://me:s3cret@x.test", "me:s3cret@x.test", "e2b_s3cret"} {
		if _, err := ParseURL(address); err == nil || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%s: got %v", address, err)
		}
	}
}

func TestNoRedirectIsFollowed(t *testing.T) {
	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the key went elsewhere") }))
	defer elsewhere.Close()
	server := httptest.NewServer(http.RedirectHandler(elsewhere.URL, http.StatusTemporaryRedirect))
	defer server.Close()
	if err := (Server{URL: server.URL, Key: "k"}).Client().Call(t.Context(), "GET", "/", nil, nil); err == nil {
		t.Fatal("a redirect passed for a success")
	}
}

func TestPrint(t *testing.T) {
	for flags, want := range map[string]string{"": "[]\n", "-o json": "[]\n", "-o table": "A              B\n\\x1b[2J\\té\\n   c\n"} {
		var out strings.Builder
		cmd := surroundings{flags: flags}.command(t)
		cmd.SetOut(&out)
		must(t, Print(cmd, []string(nil), []string{"A", "B"}, [][]string{{"\x1b[2J\té\n", "c"}}))
		if out.String() != want {
			t.Errorf("with %q got %q, want %q", flags, out.String(), want)
		}
	}
}

func TestNothingPrintedDrivesATerminal(t *testing.T) {
	const text = "é\x00\x1b\x7f\u009b\u2028\u202e\u2066👩\u200d🚀"
	if got, want := Printable(text+"\xff"), `é\x00\x1b\x7f\u009b\u2028\u202e\u2066`+"👩\u200d🚀\ufffd"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	raw, err := json.Marshal(text) // as the server sends it
	must(t, err)
	var out strings.Builder
	must(t, WriteJSON(&out, json.RawMessage(raw), ""))
	var back string
	must(t, json.Unmarshal([]byte(out.String()), &back))
	if want := `"é\u0000\u001b\u007f\u009b\u2028\u202e\u2066` + "👩\u200d🚀\"\n"; out.String() != want || back != text {
		t.Errorf("got %q, want %q", out.String(), want)
	}
}
