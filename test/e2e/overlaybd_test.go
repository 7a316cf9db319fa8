package e2e

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"agentenv/image/imagetest"
	"agentenv/internal/testenv"
	"agentenv/layer"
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

// registryFront is a proxy that counts the bytes that a registry serves, and can spoil its blobs.
type registryFront struct {
	host   string
	served atomic.Int64
	fault  atomic.Pointer[blobFault]
}

type blobFault func(w http.ResponseWriter, req *http.Request, registry http.Handler)

func inFrontOf(t *testing.T, r *imagetest.Registry) *registryFront {
	f := new(registryFront)
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: r.Host})
	proxy.ErrorLog = log.New(io.Discard, "", 0) // readers hang up
	proxy.ModifyResponse = func(resp *http.Response) error {
		if resp.Request.Method == http.MethodGet {
			f.served.Add(max(resp.ContentLength, 0))
		}
		return nil
	}
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if fault := f.fault.Load(); fault != nil && req.Header.Get("Range") != "" {
			(*fault)(w, req, proxy)
		} else {
			proxy.ServeHTTP(w, req)
		}
	}))
	t.Cleanup(front.Close)
	f.host = front.Listener.Addr().String()
	return f
}

// during has fault answer every request for a range while fn runs.
func (f *registryFront) during(fault blobFault, fn func()) {
	f.fault.Store(&fault)
	defer f.fault.Store(nil)
	fn()
}

func answers(status int) blobFault {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { w.WriteHeader(status) }
}

func hangsUp(http.ResponseWriter, *http.Request, http.Handler) { panic(http.ErrAbortHandler) }

func ignoresRanges(w http.ResponseWriter, req *http.Request, registry http.Handler) {
	req.Header.Del("Range")
	registry.ServeHTTP(w, req)
}

// rewrites changes the body of an answer, and leaves its headers as they were.
func rewrites(change func(body []byte)) blobFault {
	return func(w http.ResponseWriter, req *http.Request, registry http.Handler) {
		answer := httptest.NewRecorder()
		registry.ServeHTTP(answer, req)
		change(answer.Body.Bytes())
		maps.Copy(w.Header(), answer.Header())
		w.WriteHeader(answer.Code)
		_, _ = answer.Body.WriteTo(w)
	}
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

// dockerLogin writes Docker's credentials for a registry into dir.
func dockerLogin(t *testing.T, dir string, r *imagetest.Registry) {
	must(t, os.MkdirAll(dir, 0o700))
	login := fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, r.Host, base64.StdEncoding.EncodeToString([]byte(r.Username+":"+r.Password)))
	must(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(login), 0o600))
}

// holdsNoPassword looks through all that a server has stored or logged, but for layers and its cache of them.
func holdsNoPassword(t *testing.T, r *imagetest.Registry, dirs ...string) {
	t.Helper()
	encoded := base64.StdEncoding.EncodeToString([]byte(r.Username + ":" + r.Password))
	grep := exec.Command("grep", append([]string{"-rlF", "-e", r.Password, "-e", encoded, "--exclude-dir=run", "--exclude-dir=layers", "--exclude-dir=cache"}, dirs...)...)
	if found, _ := grep.CombinedOutput(); grep.ProcessState.ExitCode() == 0 || len(found) > 0 {
		t.Fatalf("looking for the password gave %s", found)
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
	s, registry := newServer(t), imagetest.StartRegistry(t)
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
		equal(t, fileInCleanImage(t, pushed.Image, "/built"), "built\n")
		equal(t, s.fromImage(pushed.Image).run(look), want)
	}
}

func TestOverlaybdThatCannotStreamIsCopied(t *testing.T) {
	slow(t)
	s, registry := newServer(t), imagetest.StartPrivateRegistry(t, "me", "s3cret-word")
	u, name := s.cliUser(t), registry.Host+"/base"
	dockerLogin(t, filepath.Join(u.home, ".docker"), registry)
	pushed := u.export("base", name)
	u.run("pull", name)
	equal(t, s.images(name)[0].streamed(), make([]bool, len(pushed.Layers)))
	for _, layer := range pushed.Layers {
		must(t, os.Remove(registry.BlobPath(layer.Digest)))
	}
	s.restartWithoutCache()
	equal(t, s.fromImage(name).run("python3 -c 'print(6 * 7)'"), "42")
	holdsNoPassword(t, registry, s.home)

	hello, open := upstreamLayer(t, "hello-world.obd"), imagetest.StartRegistry(t)
	front := inFrontOf(t, open)
	streams := func(want bool, request object) {
		t.Helper()
		stored := s.convert(request)
		equal(t, []any{stored.Error, stored.streamed()}, []any{"", []bool{want}})
		b := s.fromImage(stored.Image)
		equal(t, b.run("/hello | grep Hello"), "Hello from Docker!")
		b.kill()
	}
	name = front.host + "/hello"
	open.Push(t, "hello", imagetest.Disk(hello))
	streams(true, object{"image": name})
	archive := imagetest.DockerArchive(t, imagetest.Named{Name: name + ":latest", Image: imagetest.Disk(hello)})
	streams(false, object{"image": name, "upload": s.upload(archive)})

	open.Push(t, "whole", imagetest.Disk(hello))
	front.during(ignoresRanges, func() { streams(false, object{"image": front.host + "/whole"}) })

	streams(false, object{"image": open.Push(t, "unchecked", imagetest.Disk(withoutChecksums(t, hello))).Ref})
}

// withoutChecksums is the layer as overlaybd-commit leaves it when it is not told to compress.
func withoutChecksums(t *testing.T, blob imagetest.Blob) imagetest.Blob {
	index, err := layer.ReadIndex(bytes.NewReader(blob.Data), int64(len(blob.Data)))
	must(t, err)
	plain := make([]byte, index.Length())
	for at := 0; at < len(plain); at += layer.ChunkSize {
		must(t, index.Decode(plain[at:min(at+layer.ChunkSize, len(plain))], int64(at/layer.ChunkSize), blob.Data, 0))
	}
	return imagetest.Overlaybd(plain)
}

func (s *server) restartWithoutCache() {
	s.t.Helper()
	s.stop()
	must(s.t, os.RemoveAll(s.path("cache")))
	s.start()
}

func TestBadOverlaybdImagesLeaveNothing(t *testing.T) {
	slow(t)
	hello := upstreamLayer(t, "hello-world.obd")
	s, registry := newServer(t), imagetest.StartRegistry(t)
	damaged := func(at int) imagetest.Blob {
		data := bytes.Clone(hello.Data)
		data[at]++
		return imagetest.Overlaybd(data)
	}
	var zeros bytes.Buffer
	must(t, layer.Pack(t.Context(), &zeros, layer.NewStack(1<<30)))
	const inTable = 642560 - 4096
	for i, c := range []struct {
		layers []imagetest.Blob
		words  string
	}{
		{[]imagetest.Blob{hello.With("version", "0.1.0-turbo.ociv1")}, "turbo-OCI"},
		{[]imagetest.Blob{{Data: hello.Data}}, "lost the annotations"},
		{[]imagetest.Blob{imagetest.Overlaybd(bytes.Repeat([]byte("junk"), 4096))}, "no LSMT"},
		{[]imagetest.Blob{imagetest.Overlaybd(zeros.Bytes())}, "no ext4"},
		{[]imagetest.Blob{damaged(inTable)}, "ZFile table"},
		{[]imagetest.Blob{damaged(inTable), hello}, "ZFile table"},
		{slices.Repeat([]imagetest.Blob{imagetest.Overlaybd([]byte("x"))}, 256), "at most 255"},
	} {
		ref := registry.Push(t, fmt.Sprint("bad", i), imagetest.Disk(c.layers...)).Ref
		refused(t, s.try("POST", "/sandboxes-cold", object{"image": ref}), 400, c.words)
		eventually(t, func() error { return takeInventory(t, s).differs(s.idle) })
	}
}

func TestAFaultyRegistryGivesErrorsAndNoWrongBytes(t *testing.T) {
	slow(t)
	if testenv.InLab() {
		t.Skip("there a read fails a page at a time, which takes many minutes")
	}
	s := newServer(t, "--repo-timeout", "8s")
	front := inFrontOf(t, imagetest.StartRegistry(t))
	faults := []blobFault{
		hangsUp, answers(http.StatusNotFound), answers(http.StatusUnauthorized),
		rewrites(func(body []byte) { clear(body) }),
		rewrites(func(body []byte) {
			for i := 0; i < len(body); i += 4000 {
				body[i] ^= 1
			}
		}),
	}
	b, name := s.create(nil), front.host+"/files"
	// Unsynced, only the pages read below would be on the snapshot's disk, and so in one chunk.
	b.run(fmt.Sprintf("for i in $(seq 0 %d); do head -c 4M /dev/urandom >$i; done; sync", len(faults)))
	// It reads from the middle, which no read of another file has brought in, and only
	// one page, since Firecracker's guests ask for each in turn and wait for it to fail.
	read := func(file int) string {
		return b.run(fmt.Sprintf("if dd if=%d of=/dev/shm/part bs=4K skip=700 count=1 iflag=direct status=none; then cksum </dev/shm/part; fi 2>&1", file))
	}
	var want []string
	for i := range len(faults) + 1 {
		want = append(want, read(i))
	}
	s.cliUser(t).export(b.snapshot(), name)
	b.kill()

	b = s.fromImage(name)
	b.run("ls -l; cat /bin/bash /bin/dd /bin/cksum /lib/*/libc.so.6 | cksum; dd if=nosuch; true") // all that a read needs but its data
	for i, fault := range faults {
		front.during(fault, func() { equal(t, read(i), fmt.Sprintf("dd: error reading '%d': Input/output error", i)) })
		equal(t, read(i), want[i])
	}
	front.during(ignoresRanges, func() { equal(t, read(len(faults)), want[len(faults)]) })

	// A pause needs no registry, and waits for it to come back.
	b.run("rm /dev/shm/part")
	b.remember("mine", 1)
	front.during(answers(http.StatusNotFound), func() {
		b.pause()
		b.awaitDurable()
		s.restartWithoutCache()
		refused(t, s.try("POST", b.Path()+"/connect", object{"timeout": lifetime}), 500, "not found at "+front.host)
		equal(t, b.info().State, "paused")
		equal(t, s.create(nil).run("echo others run"), "others run")
	})
	b.resume()
	b.recall("mine")
}

func TestAnotherServerRestoresWhatStandsOnAStreamedImage(t *testing.T) {
	slow(t)
	docker := t.TempDir()
	t.Setenv("DOCKER_CONFIG", docker) // the servers' own credentials
	f := newPosixFleet(t, t.TempDir())
	first, registry := f.first(), imagetest.StartPrivateRegistry(t, "me", "s3cret-word")
	dockerLogin(t, docker, registry)
	u, name := first.cliUser(t), registry.Host+"/saved"
	b := first.create(nil)
	want := b.run("head -c 8M /dev/urandom >unread; cksum unread")
	exported := b.snapshot()
	u.export(exported, name)
	b.kill()
	first.call("DELETE", "/templates/"+url.PathEscape(exported), nil, nil)

	u.run("pull", name)
	equal(t, slices.Contains(first.images(name)[0].streamed(), false), false)
	b = first.fromImage(name)
	b.remember("mine", 1)
	kept := f.publish(b, nil)
	b.kill()
	first.call("DELETE", "/images?image="+url.QueryEscape(name), nil, nil)
	u.run("gc")
	u.run("df")
	verified := u.try("", "verify", kept.name)
	equal(t, []any{verified.status, strings.Contains(verified.stderr, "1 also stream")}, []any{0, true})

	second := f.another()
	second.collect()
	b = second.from(kept.name)
	b.recall("mine")
	equal(t, b.run("cksum unread"), want)
	holdsNoPassword(t, registry, f.dir, first.home, second.home)
}
