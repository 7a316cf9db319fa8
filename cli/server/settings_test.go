package server

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"
	"golang.org/x/text/encoding/unicode"

	"agentenv/internal/testenv"
)

var must = testenv.Must

func load(t *testing.T, file string, env map[string]string, args ...string) (*settings, error) {
	home := t.TempDir()
	must(t, os.WriteFile(filepath.Join(home, "aenv.toml"), []byte(file), 0o600))
	s, flags := new(settings), pflag.NewFlagSet("", pflag.ContinueOnError)
	s.define(flags)
	must(t, flags.Parse(append(args, "--home", home)))
	return s, s.load(flags, func(name string) (string, bool) { value, ok := env[name]; return value, ok })
}

func TestFlagBeatsVariableBeatsFile(t *testing.T) {
	s, err := load(t, "base_cpus = 3\nbase_memory_mb = 300\nauto_pause = false\ndns = ['192.0.2.1', '[::1]:54']",
		map[string]string{"AENV_BASE_CPUS": "4", "AENV_BASE_MEMORY_MB": "400", "AENV_VMM": ""}, "--base-cpus", "5")
	must(t, err)
	if got := fmt.Sprintln(s.base, s.autoPause, s.resolvers, s.vmm); got != "{5 400} false [192.0.2.1:53 [::1]:54] auto\n" {
		t.Fatal(got)
	}
}

func TestFilesAsEditorsSaveThem(t *testing.T) {
	const text = "# réglages\r\nlisten = \"127.0.0.1:9\"\r\nbase-cpus = '3'"
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	must(t, err)
	for _, file := range []string{text, "\ufeff" + text, utf16} {
		if s, err := load(t, file, nil); err != nil || s.listen != "127.0.0.1:9" || s.base.CPUs != 3 {
			t.Errorf("%q gives %+v, %v", file, s, err)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for file, want := range map[string]string{
		"\nlisten = 127.0.0.1:80":       "line 2",
		"lisen = 'x'":                   `"lisen" is not a setting`,
		"home = '/'":                    `"home" is not a setting`,
		"[server]\nlisten = ':1'":       `"server" is not a setting`,
		"base_cpus = 'two'":             `"two" will not do for base-cpus`,
		"base_cpus = 0":                 "base-cpus must be",
		"request_rate = -1":             "request-rate must be",
		"listen = '8000'":               "HOST:PORT",
		"log_format = 'xml'":            "text or json",
		"vmm = 'xen'":                   "vmm must be",
		"dns = ['a.example']":           "dns must hold",
		"domain = 'http://a.example'":   "no scheme",
		"p2p = true":                    "set etcd",
		"p2p_listen = '8002'":           "HOST:PORT",
		"p2p_timeout = '0s'":            "p2p-timeout must be",
		"tls_key = 'k'":                 "set together",
		"tls_cert = 'c'\ntls_key = 'k'": "needs domain",
	} {
		if _, err := load(t, file, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, want %q", file, err, want)
		}
	}
	if _, err := load(t, "", map[string]string{"AENV_AUTO_PAUSE": "maybe"}); err == nil || !strings.Contains(err.Error(), "AENV_AUTO_PAUSE") {
		t.Errorf("a bad variable gives %v", err)
	}
}

func TestEveryoneGetsTheSameKey(t *testing.T) {
	home, keys := t.TempDir(), make([]string, 8)
	var askers errgroup.Group
	for i := range keys {
		askers.Go(func() (err error) { keys[i], err = loadKey(home); return err })
	}
	must(t, askers.Wait())
	if files, _ := os.ReadDir(home); len(files) != 1 || len(keys[0]) != 44 || strings.Join(keys, "") != strings.Repeat(keys[0], len(keys)) {
		t.Fatalf("keys %v, files %v", keys, files)
	}
	must(t, os.WriteFile(filepath.Join(home, "api-key"), []byte("\n"), 0o600))
	if key, err := loadKey(home); err == nil {
		t.Fatalf("an empty file gives the key %q", key)
	}
}

func TestEverySettingIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/configuration.md")
	must(t, err)
	Commands()[0].PersistentFlags().VisitAll(func(f *pflag.Flag) {
		if !strings.Contains(string(page), "| `"+f.Name+"` |") {
			t.Errorf("%s is not in the table", f.Name)
		}
	})
}
