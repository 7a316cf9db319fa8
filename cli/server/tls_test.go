package server

import (
	"bytes"
	"cmp"
	"encoding/pem"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"agentenv/internal/testenv"
)

func wildcard(t *testing.T) testenv.Certificate {
	return testenv.NewCertificate(t, time.Hour, "*.a.test")
}

// withTLS returns settings for a.test whose files hold cert and key.
func withTLS(t *testing.T, cert, key []byte) *settings {
	home := t.TempDir()
	s := &settings{home: home, listen: ":8443", domain: "a.test", tlsCert: filepath.Join(home, "cert"), tlsKey: filepath.Join(home, "key")}
	save(t, s.tlsCert, cert)
	save(t, s.tlsKey, key)
	return s
}

// save removes the file if data is nil.
func save(t *testing.T, path string, data []byte) {
	must(t, os.RemoveAll(path))
	if data != nil {
		must(t, os.WriteFile(path, data, 0o600))
	}
}

func captureLog(t *testing.T) *strings.Builder {
	log, before := new(strings.Builder), slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(log, nil)))
	t.Cleanup(func() { slog.SetDefault(before) })
	return log
}

func TestBadCertificatesAreNamed(t *testing.T) {
	good, other := wildcard(t), testenv.NewCertificate(t, time.Hour, "*.b.test")
	locked := pem.EncodeToMemory(&pem.Block{Type: "ENCRYPTED PRIVATE KEY", Bytes: []byte("x")})
	for want, files := range map[string][2][]byte{
		"tls-cert: open":       {nil, good.Key},
		"tls-key: open":        {good.Cert, nil},
		"any PEM data in cert": {good.Cert[:200], good.Key},
		"any PEM data in key":  {good.Cert, {}},
		"switched":             {good.Key, good.Cert},
		"does not match":       {good.Cert, other.Key},
		"passphrase":           {good.Cert, locked},
		`does not cover *.a.test: its names are ["*.b.test"]`: {other.Cert, other.Key},
	} {
		s := withTLS(t, files[0], files[1])
		if _, err := s.openCertificate(); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), s.home) {
			t.Errorf("got %v, want %q and a file's name", err, want)
		}
	}
}

func TestCertificatesAsEditorsSaveThem(t *testing.T) {
	cert := wildcard(t)
	both := bytes.ReplaceAll(append(cert.Key, cert.Cert...), []byte("\n"), []byte("\r\n"))
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes(both)
	must(t, err)
	for _, file := range [][]byte{both, append([]byte("\ufeff"), both...), utf16} {
		_, err := withTLS(t, file, file).openCertificate()
		must(t, err)
	}
}

func TestNamesUnderTLS(t *testing.T) {
	for _, c := range []struct {
		name, listen, domain string
		life                 time.Duration
		want, warning        string
	}{
		{name: "*.a.test", listen: ":8443", domain: "a.test", want: "https://api.a.test:8443 a.test:8443"},
		{name: "*.a.test", listen: ":443", domain: "a.test", want: "https://api.a.test a.test"},
		{name: "*.a.test", listen: ":8443", domain: "a.test:443", want: "https://api.a.test a.test"},
		{name: "*.a.test", listen: ":443", domain: "a.test:9", want: "https://api.a.test:9 a.test:9"},
		{name: "a.test", listen: ":443", domain: "a.test", want: "https://a.test a.test", warning: "does not cover *.a.test"},
		{name: "*.a.test", listen: ":443", domain: "a.test", life: -time.Hour, want: "https://api.a.test a.test", warning: "out of date"},
	} {
		log, files := captureLog(t), testenv.NewCertificate(t, cmp.Or(c.life, time.Hour), c.name)
		s := withTLS(t, files.Cert, files.Key)
		s.listen, s.domain = c.listen, c.domain
		cert, err := s.openCertificate()
		must(t, err)
		_, domain := s.names(s.listen, cert)
		url, err := s.findURL(false)
		must(t, err)
		if said := log.String(); url+" "+domain != c.want || !strings.Contains(said, c.warning) || (said == "") != (c.warning == "") {
			t.Errorf("%+v gives %s %s, and logs %q", c, url, domain, said)
		}
	}
}

func TestRenewalIsServedOnceItIsWhole(t *testing.T) {
	old, renewed, misnamed := wildcard(t), wildcard(t), testenv.NewCertificate(t, time.Hour, "*.b.test")
	log, s := captureLog(t), withTLS(t, old.Cert, old.Key)
	cert, err := s.openCertificate()
	must(t, err)
	for _, step := range []struct {
		cert, key, served []byte
		said              string
	}{
		{nil, old.Key, old.Cert, "no such file"},
		{renewed.Cert, old.Key, old.Cert, "does not match"},
		{renewed.Cert, renewed.Key, renewed.Cert, "renewed"},
		{misnamed.Cert, misnamed.Key, renewed.Cert, "does not cover api.a.test"},
	} {
		log.Reset()
		save(t, s.tlsCert, step.cert)
		save(t, s.tlsKey, step.key)
		want, _ := pem.Decode(step.served)
		for range 2 {
			if got, err := cert.get(nil); err != nil || !bytes.Equal(got.Leaf.Raw, want.Bytes) {
				t.Fatalf("at %q the wrong certificate is served: %v", step.said, err)
			}
		}
		if strings.Count(log.String(), step.said) != 1 {
			t.Errorf("want %q once in %q", step.said, log)
		}
	}
}
