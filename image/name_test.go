package image

import (
	"maps"
	"net/url"
	"strings"
	"testing"
)

func TestCanonical(t *testing.T) {
	pin := "@sha256:" + strings.Repeat("ab", 32)
	for ref, want := range map[string]string{
		"ubuntu":                      "docker.io/library/ubuntu:latest",
		"r":                           "docker.io/library/r:latest",
		"index.docker.io/ubuntu:24.4": "docker.io/library/ubuntu:24.4",
		"org/app:V1":                  "docker.io/org/app:V1",
		"localhost/app":               "localhost/app:latest",
		"[::1]:5000/a/b/c":            "[::1]:5000/a/b/c:latest",
		"ubuntu" + pin:                "docker.io/library/ubuntu" + pin,
		"ghcr.io/a/b:1" + pin:         "ghcr.io/a/b:1" + pin,
	} {
		if got, err := Canonical(ref); got != want || err != nil {
			t.Errorf("Canonical(%q) = %q, %v; want %q", ref, got, err, want)
		}
	}
	for ref, word := range map[string]string{
		"": "want", "a b": "want", "a:": "want", "a@sha256:12": "want", "a/../b": "want", strings.Repeat("x", 5000): "want",
		"Ubuntu": "lower case", "https://ghcr.io/a": "scheme",
		"me:s3cr3t@ghcr.io/a": "@ghcr.io/a", "me:s3cr3t@shark.example/a": "want", "me:s3cr3t@ghcr.io/a" + pin: "want",
	} {
		_, err := Canonical(ref)
		fails(t, err, ErrInvalid, word)
	}
}

func TestParseMirrors(t *testing.T) {
	got, err := ParseMirrors(" index.docker.io = 127.0.0.1:5000, GHCR.io=https://cache.example/ghcr,")
	if want := map[string]string{"docker.io": "127.0.0.1:5000", "ghcr.io": "https://cache.example/ghcr"}; err != nil || !maps.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
	for pairs, word := range map[string]string{
		"127.0.0.1:5000": "REGISTRY=MIRROR", "=a": "REGISTRY=MIRROR", "https://docker.io=a": "REGISTRY=MIRROR",
		"docker.io=ftp://a": "HOST", "docker.io=a:port": "HOST", "a.example=b,a.example=c": "two mirrors",
		"docker.io=me:s3cr3t@a": "docker login",
	} {
		_, err := ParseMirrors(pairs)
		fails(t, err, ErrInvalid, word)
	}
}

func TestWherePlainHTTPIsSpoken(t *testing.T) {
	for mirror, want := range map[string]endpoint{
		"localhost":                  {"http", "localhost", ""},
		"127.0.0.2:80/a/b/":          {"http", "127.0.0.2:80", "a/b"},
		"[::1]:5000":                 {"http", "[::1]:5000", ""},
		"https://localhost/v2":       {"https", "localhost", ""},
		"10.0.0.1:5000":              {"https", "10.0.0.1:5000", ""},
		"localhost.example":          {"https", "localhost.example", ""},
		"http://cache.example/v2/up": {"http", "cache.example", "up"},
		"docker.io":                  {"https", "registry-1.docker.io", ""},
	} {
		if got, err := parseMirror(mirror); got != want || err != nil {
			t.Errorf("%s is %v, %v; want %v", mirror, got, err, want)
		}
	}
	if endpointOf("localhost").allows(&url.URL{Scheme: "http", Host: "blobs.example"}) {
		t.Error("a local registry may send us to another machine in plain HTTP")
	}
}
