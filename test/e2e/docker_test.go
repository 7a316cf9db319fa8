package e2e

import (
	"archive/tar"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"agentenv/internal/testenv"
)

// dockerScript serves a page from one container, and fetches it from another and from the sandbox.
// It starts containerd itself, as dockerd would give that less time than an emulated guest may need.
const dockerScript = `set -e
	start() {
		sudo $1 >$1.log 2>&1 &
		until grep -qs "$2" $1.log; do [ -d /proc/$! ] || { tail $1.log >&2; exit 1; }; sleep 1; done
	}
	start containerd 'successfully booted'
	start dockerd 'API listen'
	sudo docker info --format '{{.Driver}} {{.CgroupVersion}}'
	tar -cC /bin busybox | sudo docker import - tiny >&2
	sudo docker run -d --name web -p 8080:80 tiny /busybox sh -c 'echo hello >index.html; exec /busybox httpd -f' >&2
	for try in $(seq 60); do busybox wget -qO- 169.254.0.21:8080 && break; sleep 1; done
	sudo docker run --rm --memory 64m --link web tiny /busybox sh -c '/busybox wget -qO- web; /busybox cat /sys/fs/cgroup/memory.max'`

func TestDockerRunsInASandbox(t *testing.T) {
	slow(t)
	if testenv.InLab() {
		t.Skip("it takes minutes with one level of emulation, and the VMM plays no part")
	}
	// scripts/docker-root.sh makes it.
	layer, err := os.Open(filepath.Join(testenv.GuestDir(t), "../docker-root.tar"))
	if err != nil {
		t.Fatalf("run `make test-full`: %v", err)
	}
	defer layer.Close()

	s := newServer(t)
	equal(t, s.convert(object{"image": "docker-root", "upload": s.upload(saveAsImage(t, layer))}).Error, "")
	b := s.create(object{"metadata": object{"aenv.image": "docker-root", "aenv.memoryMB": "1024"}})
	equal(t, b.run(dockerScript), "overlay2 2\nhello\nhello\n67108864")
}

// saveAsImage writes what `docker save` would of an image with one layer, and returns its path.
func saveAsImage(t *testing.T, layer *os.File) string {
	sum := sha256.New()
	size, err := io.Copy(sum, layer)
	must(t, err)
	hash := fmt.Sprintf("%x", sum.Sum(nil))
	text := func(text string) *io.SectionReader {
		return io.NewSectionReader(strings.NewReader(text), 0, int64(len(text)))
	}
	files := map[string]*io.SectionReader{
		"manifest.json": text(`[{"Config":"config.json","RepoTags":["docker-root:latest"],"Layers":["layer.tar"]}]`),
		"config.json":   text(`{"os":"linux","architecture":"amd64","rootfs":{"type":"layers","diff_ids":["sha256:` + hash + `"]}}`),
		"layer.tar":     io.NewSectionReader(layer, 0, size),
	}
	archive, err := os.Create(filepath.Join(t.TempDir(), "image.tar"))
	must(t, err)
	defer archive.Close()
	w := tar.NewWriter(archive)
	for name, file := range files {
		must(t, w.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: file.Size()}))
		_, err := io.Copy(w, file)
		must(t, err)
	}
	must(t, w.Close())
	return archive.Name()
}
