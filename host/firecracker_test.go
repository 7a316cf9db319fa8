package host

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

const archivePath = "/v1.16.1/firecracker-v1.16.1-x86_64.tgz"

// release is what a server publishes. A nil file is not found.
type release struct {
	archive, checksum []byte
	// halfway, if set, is called in place of sending the archive's second half.
	halfway func(*http.Request)
}

type releaseServer struct {
	*httptest.Server
	requests atomic.Int32
}

func serveRelease(t *testing.T, r release) *releaseServer {
	s := &releaseServer{}
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		s.requests.Add(1)
		body := map[string][]byte{archivePath: r.archive, archivePath + ".sha256.txt": r.checksum}[req.URL.Path]
		if body == nil {
			http.NotFound(w, req)
			return
		}
		w.Header().Set("Content-Length", fmt.Sprint(len(body)))
		if r.halfway == nil || req.URL.Path != archivePath {
			_, _ = w.Write(body)
			return
		}
		_, _ = w.Write(body[:len(body)/2])
		w.(http.Flusher).Flush()
		r.halfway(req)
	}))
	t.Cleanup(s.Close)
	return s
}

// releaseOf lays programs out as Firecracker's release does, each beside its debug file.
func releaseOf(t *testing.T, programs ...string) release {
	var out bytes.Buffer
	zipped := gzip.NewWriter(&out)
	w := tar.NewWriter(zipped)
	for _, program := range programs {
		for _, f := range [][2]string{{"", script(program + " v1.16.1")}, {".debug", "symbols"}} {
			name := "release-v1.16.1-x86_64/" + program + "-v1.16.1-x86_64" + f[0]
			err := w.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(f[1]))})
			if _, failed := io.WriteString(w, f[1]); err != nil || failed != nil {
				t.Fatal(err, failed)
			}
		}
	}
	if err := errors.Join(w.Close(), zipped.Close()); err != nil {
		t.Fatal(err)
	}
	return withChecksum(out.Bytes())
}

func withChecksum(archive []byte) release {
	return release{archive: archive, checksum: fmt.Appendf(nil, "%x  %s\n", sha256.Sum256(archive), filepath.Base(archivePath))}
}

func goodRelease(t *testing.T) release {
	return releaseOf(t, "firecracker", "jailer", "seccompiler-bin")
}

func downloadOptions(t *testing.T, s *releaseServer) Options {
	return Options{BinDir: t.TempDir(), FirecrackerURL: s.URL + "/", Progress: io.Discard}
}

func TestDownloadsAtOnceInstallOnce(t *testing.T) {
	server := serveRelease(t, goodRelease(t))
	o := downloadOptions(t, server)
	var setups sync.WaitGroup
	for range 3 {
		setups.Go(func() {
			if _, err := downloadFirecracker(t.Context(), o); err != nil {
				t.Error(err)
			}
		})
	}
	setups.Wait()
	t.Setenv("PATH", t.TempDir())
	path, err := FindFirecracker(o.BinDir)
	if err != nil {
		t.Fatal(err)
	}
	for _, program := range []string{"firecracker", "jailer"} {
		if text, err := os.ReadFile(filepath.Join(filepath.Dir(path), program)); string(text) != script(program+" v1.16.1") {
			t.Errorf("%s holds %q, %v", program, text, err)
		}
	}
	all, _ := filepath.Glob(o.BinDir + "/*/*")
	if len(all) != 2 || server.requests.Load() != 2 {
		t.Errorf("%d requests left %q", server.requests.Load(), all)
	}
}

func TestBadReleaseInstallsNothing(t *testing.T) {
	good := goodRelease(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	for _, c := range []struct {
		name, want string
		release    release
	}{
		{"wrong checksum", "but the release says", release{archive: good.archive, checksum: withChecksum(nil).checksum}},
		{"no checksum file", "sha256.txt: 404", release{archive: good.archive}},
		{"a page for a checksum", "holds no SHA-256", release{archive: good.archive, checksum: []byte("<html> </html>")}},
		{"another file's checksum", "holds no SHA-256", release{archive: good.archive, checksum: bytes.ReplaceAll(good.checksum, []byte("x86_64"), []byte("aarch64"))}},
		{"endless checksum", "more than", release{archive: good.archive, checksum: make([]byte, 1<<20)}},
		{"no archive", "tgz: 404", release{checksum: good.checksum}},
		{"transfer cut short", "unexpected EOF", release{good.archive, good.checksum, func(*http.Request) {}}},
		{"archive cut short", "unexpected EOF", withChecksum(good.archive[:len(good.archive)/2])},
		{"no firecracker", "holds no firecracker", releaseOf(t, "jailer")},
		{"no jailer", "holds no jailer", releaseOf(t, "firecracker")},
		{"interrupted", "context canceled", release{good.archive, good.checksum, func(r *http.Request) { cancel(); <-r.Context().Done() }}},
	} {
		o := downloadOptions(t, serveRelease(t, c.release))
		if _, err := downloadFirecracker(ctx, o); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", c.name, err, c.want)
		}
		if left, _ := os.ReadDir(o.BinDir); len(left) != 0 {
			t.Errorf("%s: left %v", c.name, left)
		}
	}
}
