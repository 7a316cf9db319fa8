package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"agentenv/image"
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
	archive, err := os.Create(filepath.Join(t.TempDir(), "image.tar"))
	must(t, err)
	defer archive.Close()
	// scripts/docker-root.sh makes it.
	if err := image.Wrap(archive, "docker-root", filepath.Join(testenv.GuestDir(t), "../docker-root.tar")); err != nil {
		t.Fatalf("run `make test-full`: %v", err)
	}

	s := newServer(t)
	equal(t, s.convert(object{"image": "docker-root", "upload": s.upload(archive.Name())}).Error, "")
	b := s.create(object{"metadata": object{"aenv.image": "docker-root", "aenv.memoryMB": "1024"}})
	equal(t, b.run(dockerScript), "overlay2 2\nhello\nhello\n67108864")
}
