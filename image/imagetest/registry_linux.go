package imagetest

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/crypto/bcrypt"
)

// Registry is a docker-registry process on a loopback port of the test's network
// namespace, so a server that the test starts reaches it too.
type Registry struct {
	Host               string // 127.0.0.1:PORT
	Username, Password string // empty if it is open to all

	dir string
}

// StartRegistry starts a registry that is open to all. It stops when the test ends.
func StartRegistry(t testing.TB) *Registry { return StartPrivateRegistry(t, "", "") }

// StartPrivateRegistry starts a registry that wants basic authentication.
func StartPrivateRegistry(t testing.TB, username, password string) *Registry {
	t.Helper()
	r := &Registry{Username: username, Password: password, dir: t.TempDir()}
	var log string
	for range 3 { // another process may take the port first
		free, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		r.Host = free.Addr().String()
		must(t, free.Close())
		if log = r.start(t); log == "" {
			return r
		}
	}
	t.Fatalf("docker-registry did not start (`scripts/tools.sh test` installs it): %s", log)
	return nil
}

func (r *Registry) writeConfig(t testing.TB) string {
	config := fmt.Sprintf(`version: 0.1
log: {level: info, accesslog: {disabled: true}}
storage: {filesystem: {rootdirectory: %q}, maintenance: {uploadpurging: {enabled: false}}}
http: {addr: %q, secret: test}
`, r.dir, r.Host)
	if r.Username != "" {
		hash, err := bcrypt.GenerateFromPassword([]byte(r.Password), bcrypt.MinCost)
		must(t, err)
		users := filepath.Join(r.dir, "htpasswd")
		must(t, os.WriteFile(users, fmt.Appendf(nil, "%s:%s\n", r.Username, hash), 0o600))
		config += fmt.Sprintf("auth: {htpasswd: {realm: test, path: %q}}\n", users)
	}
	path := filepath.Join(r.dir, "config.yml")
	must(t, os.WriteFile(path, []byte(config), 0o600))
	return path
}

// start returns why the registry did not start, or nothing.
func (r *Registry) start(t testing.TB) string {
	log, err := os.Create(filepath.Join(r.dir, "log"))
	must(t, err)
	defer log.Close()
	cmd := exec.Command("docker-registry", "serve", r.writeConfig(t))
	cmd.Env, cmd.Stdout, cmd.Stderr = []string{}, log, log // it reads settings from REGISTRY_*
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started, exited := make(chan error), make(chan struct{})
	go func() {
		runtime.LockOSThread() // the signal comes when the starting thread ends
		defer runtime.UnlockOSThread()
		defer close(exited)
		started <- cmd.Start()
		_ = cmd.Wait()
	}()
	if err := <-started; err != nil {
		return err.Error()
	}
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // fails only if it has gone
		<-exited
	})
	for deadline := time.After(2 * time.Minute); ; {
		said, _ := os.ReadFile(log.Name())
		if bytes.Contains(said, []byte("listening on "+r.Host)) {
			return ""
		}
		select {
		case <-time.After(20 * time.Millisecond):
		case <-exited:
			said, _ = os.ReadFile(log.Name())
			return "it exited: " + string(said)
		case <-deadline:
			t.Fatalf("docker-registry does not listen: %s", said)
		}
	}
}

// Push stores an image under a name such as "app", "app:v1" or "library/ubuntu:24.04".
func (r *Registry) Push(t testing.TB, name string, image Image) Built {
	t.Helper()
	l := newLayout(t)
	defer os.RemoveAll(l.dir)
	repo, tag := splitName(name)
	b := l.addImage(image)
	r.pushImage(l, repo, tag, b)
	b.Ref = r.Host + "/" + repo + ":" + tag
	return b
}

// PushIndex stores one name for the images of several platforms.
func (r *Registry) PushIndex(t testing.TB, name string, images ...Image) []Built {
	t.Helper()
	l := newLayout(t)
	defer os.RemoveAll(l.dir)
	repo, tag := splitName(name)
	index, built := l.addIndex(images)
	for i, b := range built {
		r.pushImage(l, repo, b.ManifestDigest, b)
		built[i].Ref = r.Host + "/" + repo + ":" + tag
	}
	r.send(l, http.MethodPut, r.url(repo, "manifests/"+tag), &index)
	return built
}

// BlobPath is the file in which the registry keeps a blob, for a test to damage.
func (r *Registry) BlobPath(blob string) string {
	hex := digest.Digest(blob).Encoded()
	return filepath.Join(r.dir, "docker/registry/v2/blobs/sha256", hex[:2], hex, "data")
}

func splitName(name string) (repo, tag string) {
	if repo, tag, ok := strings.Cut(name, ":"); ok {
		return repo, tag
	}
	return name, "latest"
}

func (r *Registry) url(repo, object string) string {
	return "http://" + r.Host + "/v2/" + repo + "/" + object
}

func (r *Registry) pushImage(l layout, repo, version string, b Built) {
	for _, blob := range b.blobs {
		upload := r.send(l, http.MethodPost, r.url(repo, "blobs/uploads/"), nil)
		blob.MediaType = "application/octet-stream"
		r.send(l, http.MethodPut, upload+"&digest="+blob.Digest.String(), &blob)
	}
	r.send(l, http.MethodPut, r.url(repo, "manifests/"+version), &b.manifest)
}

// send returns the answer's Location.
func (r *Registry) send(l layout, method, url string, body *oci.Descriptor) string {
	req, err := http.NewRequest(method, url, nil)
	must(l.t, err)
	req.Close = true // leaves no descriptor for a test to count
	if body != nil {
		req.Body, err = os.Open(l.path(body.Digest))
		must(l.t, err)
		req.ContentLength = body.Size
		req.Header.Set("Content-Type", body.MediaType)
	}
	if r.Username != "" {
		req.SetBasicAuth(r.Username, r.Password)
	}
	resp, err := http.DefaultClient.Do(req)
	must(l.t, err)
	defer resp.Body.Close()
	if resp.StatusCode >= 300 {
		said, _ := io.ReadAll(resp.Body)
		l.t.Fatalf("%s %s: %s: %s", method, url, resp.Status, said)
	}
	return resp.Header.Get("Location")
}
