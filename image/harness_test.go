package image

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"agentenv/image/imagetest"
	"agentenv/internal/isolate"
	"agentenv/internal/testenv"
)

var must = testenv.Must

func TestMain(m *testing.M) {
	patience.first = time.Millisecond
	os.Setenv("DOCKER_CONFIG", os.DevNull) // not the logins of whoever runs the tests
	isolate.Main(m)
}

// app has a layer of several chunks under a small one.
var app = imagetest.Image{
	Config: imagetest.Config{
		Env:  []string{"A=first", "A=b=c", "EMPTY=", "UNSET"},
		User: "7:8", WorkingDir: "/srv", Entrypoint: []string{"run"}, Cmd: []string{"-v", "é"},
	},
	Layers: []imagetest.Layer{{imagetest.Dir("srv"), imagetest.Random("srv/data", 1<<20+17)}, {imagetest.Whiteout("srv/data")}},
}

func forPlatform(platform string) imagetest.Image {
	return imagetest.Image{Platform: platform}.With(imagetest.File("platform", platform))
}

func readLayer(t *testing.T, l Layer, limit int64) ([]byte, error) {
	r, err := l.Open(t.Context(), limit, nil)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(r)
}

// holds returns a check, of what an Open returned, that it has want's layers.
func holds(t *testing.T, want imagetest.Image) func(*Image, error) *Image {
	return func(img *Image, err error) *Image {
		t.Helper()
		must(t, err)
		t.Cleanup(func() { must(t, img.Close()) })
		if len(img.Layers) != len(want.Layers) {
			t.Fatalf("%d layers, want %d", len(img.Layers), len(want.Layers))
		}
		for i, l := range img.Layers {
			got, err := readLayer(t, l, 1<<30)
			must(t, err)
			if !bytes.Equal(got, want.Layers[i].Tar(t)) {
				t.Fatalf("layer %d differs", i)
			}
		}
		return img
	}
}

// secret is every password in these tests.
const secret = "s3cr3t:é"

var login = &Credentials{Type: "registry", Username: "me", Password: secret}

// fails checks an error's kind, which is nil for none of the three, and its words.
func fails(t *testing.T, err, kind error, words ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error, want one about %q", words)
	}
	t.Log(err)
	for _, k := range []error{ErrNotFound, ErrDenied, ErrInvalid, io.EOF} {
		if is := errors.Is(err, k); is != errors.Is(kind, k) {
			t.Errorf("errors.Is(%q, %q) = %v", err, k, is)
		}
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q lacks %q", err, word)
		}
	}
	if text := err.Error(); strings.Contains(text, "s3cr3t") || strings.Contains(text, "\n") || len(text) > 400 {
		t.Errorf("%q is long, or holds a secret", text)
	}
}

type middleware func(w http.ResponseWriter, r *http.Request, registry http.Handler)

func (m middleware) before(r *imagetest.Registry) http.Handler {
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: r.Host})
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) { m(w, req, proxy) })
}

// front puts a proxy before a registry, and returns its host.
func front(t *testing.T, r *imagetest.Registry, m middleware) string { return serve(t, m.before(r)) }

func serve(t *testing.T, h http.Handler) string {
	s := httptest.NewServer(h)
	t.Cleanup(s.Close)
	return s.Listener.Addr().String()
}

func pull(t *testing.T, ref string, creds *Credentials) (*Image, error) {
	return Registries{}.Open(t.Context(), ref, creds)
}

func edit(t *testing.T, path string, change func([]byte) []byte) {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	must(t, os.WriteFile(path, change(data), 0o600))
}

func flipMiddle(data []byte) []byte {
	data[len(data)/2] ^= 1
	return data
}

func cutInHalf(data []byte) []byte { return data[:len(data)/2] }
