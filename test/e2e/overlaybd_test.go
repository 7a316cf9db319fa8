package e2e

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"agentenv/image"
	"agentenv/image/imagetest"
)

// upstreamLayer is a layer that overlaybd's own tools wrote. They are not part of this repository.
func upstreamLayer(t *testing.T, name string) imagetest.Blob {
	file, err := os.ReadFile(filepath.Join(root, "../shared/overlaybd", name))
	if errors.Is(err, fs.ErrNotExist) {
		t.Skipf("the upstream layer %s is not present", name)
	}
	must(t, err)
	if strings.HasSuffix(name, ".tar.gz") {
		unzipped, err := gzip.NewReader(bytes.NewReader(file))
		must(t, err)
		members := tar.NewReader(unzipped)
		_, err = members.Next()
		must(t, err)
		file, err = io.ReadAll(members)
		must(t, err)
	}
	return imagetest.Overlaybd(file)
}

// meteredRegistry is a registry behind a proxy that counts the bytes that it serves.
type meteredRegistry struct {
	host   string
	served atomic.Int64
}

func meter(t *testing.T, r *imagetest.Registry) *meteredRegistry {
	m := new(meteredRegistry)
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: r.Host})
	proxy.ModifyResponse = func(resp *http.Response) error {
		if resp.Request.Method == http.MethodGet {
			m.served.Add(max(resp.ContentLength, 0))
		}
		return nil
	}
	front := httptest.NewServer(proxy)
	t.Cleanup(front.Close)
	m.host = front.Listener.Addr().String()
	return m
}

func (i storedImage) streamed() (streamed []bool) {
	for _, layer := range i.Layers {
		streamed = append(streamed, layer.Streamed)
	}
	return streamed
}

func (s *server) cliUser(t *testing.T) cliUser {
	u := cliUser{t, t.TempDir()}
	u.run("auth", s.URL, "--api-key", s.Key)
	return u
}

func (u cliUser) export(snapshot, ref string) (pushed image.Pushed) {
	u.t.Helper()
	must(u.t, json.Unmarshal([]byte(u.run("snapshot", "export", snapshot, ref)), &pushed))
	return pushed
}

func TestExportedSnapshotStreams(t *testing.T) {
	slowInLab(t)
	registry := meter(t, imagetest.StartRegistry(t))
	s, name := newServer(t), registry.host+"/saved:v1"
	b := s.create(object{"envVars": object{"GREETING": "a b=c"}})
	const look = `echo $(id -un) $PWD "$GREETING" $(sha256sum <data) $(cat note) $(grep -c '^user:' /etc/passwd)`
	want := b.run("head -c 1M /dev/urandom >data; echo never synced >note; " + look)
	snapshot := b.snapshot()
	pushed := s.cliUser(t).export(snapshot, name)
	b.kill()
	s.call("DELETE", "/templates/"+url.PathEscape(snapshot), nil, nil)
	eventually(t, func() error { return takeInventory(t, s).differs(s.idle) })

	equal(t, s.fromImage(name).run(look), want)
	var size int64
	for i, layer := range s.images(name)[0].Layers {
		equal(t, []any{layer.Digest, layer.Streamed}, []any{pushed.Layers[i].Digest, true})
		size += layer.Size
	}
	served := registry.served.Load()
	if t.Logf("%d of the image's %d bytes were fetched", served, size); served < 1<<20 || served > size/4 {
		t.Error("that is not a small part of it")
	}
}

func TestUpstreamsImageRuns(t *testing.T) {
	slowInLab(t)
	hello := upstreamLayer(t, "hello-world.obd")
	registry := imagetest.StartRegistry(t)
	s := newServer(t, "--registry-mirror", "docker.io="+registry.Host)
	registry.Push(t, "library/hello-world", imagetest.Disk(hello))
	b := s.fromImage("hello-world")
	equal(t, b.run("/hello | grep Hello; sha256sum </hello; echo mine >~/file; cat ~/file"),
		"Hello from Docker!\nd3f7d10e296e5c626ea78539cb38cd8dffd043bea3627da35ce3b20c0ac68014  -\nmine")
	stored := s.convert(object{"image": "hello-world"})
	equal(t, []any{stored.DiskSizeMB, stored.streamed()}, []any{64 << 10, []bool{true}})
	refused(t, s.try("POST", "/sandboxes-cold", object{"image": "hello-world", "diskSizeMB": 100}), 400, "diskSizeMB must be 65536")
}

func TestBuildingOnAStreamedImage(t *testing.T) {
	slow(t)
	empty := upstreamLayer(t, "ext4_64.tar.gz")
	registry := imagetest.StartRegistry(t)
	s := newServer(t)
	u, name := s.cliUser(t), registry.Push(t, "empty", imagetest.Disk(empty)).Ref
	u.run("pull", name, "--name", "pulled")
	plan := object{"fromImage": name, "steps": []object{
		{"type": "RUN", "args": []string{"echo built >/built", "root"}},
		{"type": "ENV", "args": []string{"A", "b"}}, {"type": "USER", "args": []string{"root"}}, {"type": "WORKDIR", "args": []string{"/srv"}},
	}}
	equal(t, s.awaitBuild(s.startBuild("app", plan), func(buildStatus) bool { return false }).Status, "ready")
	s.restart()
	const look, want = "echo $(id -un) $PWD $A $(cat /built)", "root /srv b built"
	b := s.create(object{"templateID": "app"})
	b.pause()
	b.resume()
	equal(t, b.run(look), want)

	// The image's own layer is mounted in its registry, and carried to another.
	for host, reused := range map[string]bool{registry.Host: true, imagetest.StartRegistry(t).Host: false} {
		pushed := u.export("app", host+"/app")
		equal(t, pushed.Layers[0].Reused, reused)
		equal(t, s.fromImage(pushed.Image).run(look), want)
	}
}

func TestOverlaybdThatCannotStreamIsCopied(t *testing.T) {
	slow(t)
	registry := imagetest.StartPrivateRegistry(t, "me", "s3cret")
	s, name := newServer(t), registry.Host+"/base"
	u := s.cliUser(t)
	u.fails(1, "wants credentials", "snapshot", "export", "base", name)
	u.fails(1, "nosuch", "snapshot", "export", "nosuch", name)
	must(t, os.Mkdir(filepath.Join(u.home, ".docker"), 0o700))
	login := fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, registry.Host, base64.StdEncoding.EncodeToString([]byte("me:s3cret")))
	must(t, os.WriteFile(filepath.Join(u.home, ".docker/config.json"), []byte(login), 0o600))
	pushed := u.export("base", name)
	u.run("pull", name)
	equal(t, s.images(name)[0].streamed(), make([]bool, len(pushed.Layers)))
	for _, layer := range pushed.Layers {
		must(t, os.Remove(registry.BlobPath(layer.Digest)))
	}
	equal(t, s.fromImage(name).run("python3 -c 'print(6 * 7)'"), "42")

	archive := imagetest.DockerArchive(t, imagetest.Named{Name: "hello:1", Image: imagetest.Disk(upstreamLayer(t, "hello-world.obd"))})
	equal(t, s.convert(object{"image": "hello:1", "upload": s.upload(archive)}).streamed(), []bool{false})
	equal(t, s.fromImage("hello:1").run("/hello | grep Hello"), "Hello from Docker!")
}
