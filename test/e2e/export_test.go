package e2e

import (
	"bytes"
	"encoding/json"
	"io"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"agentenv/image"
	"agentenv/image/imagetest"
	"agentenv/layer"
	"agentenv/storage"
)

func (u cliUser) export(snapshot, ref string) (pushed image.Pushed) {
	u.t.Helper()
	must(u.t, json.Unmarshal([]byte(u.run("snapshot", "export", snapshot, ref)), &pushed))
	return pushed
}

// flatten downloads an overlaybd image into a sparse file.
func flatten(t *testing.T, ref string) string {
	img, err := image.Registries{}.Open(t.Context(), ref, nil)
	must(t, err)
	var layers []layer.Layer
	for _, each := range img.Layers {
		blob, err := each.Open(t.Context(), each.Size, nil)
		must(t, err)
		data, err := io.ReadAll(blob)
		must(t, err)
		must(t, blob.Close())
		l, err := layer.Open(bytes.NewReader(data), each.Size)
		must(t, err)
		layers = append(layers, l)
	}
	disk := layer.NewStack(storage.DiskSize, layers...)
	flat, err := os.Create(filepath.Join(t.TempDir(), "disk"))
	must(t, err)
	defer flat.Close()
	must(t, flat.Truncate(disk.Size()))
	for _, e := range disk.Extents() {
		if !e.Zero {
			_, err := io.Copy(io.NewOffsetWriter(flat, e.Offset), io.NewSectionReader(disk, e.Offset, e.Length))
			must(t, err)
		}
	}
	return flat.Name()
}

// fileInCleanImage fails if the filesystem needs any repair, which overlaybd's read-only device would not allow.
func fileInCleanImage(t *testing.T, ref, file string) string {
	t.Helper()
	disk := flatten(t, ref)
	ask := func(program string, args ...string) string {
		out, err := exec.CommandContext(t.Context(), "/sbin/"+program, append(args, disk)...).Output()
		if err != nil {
			t.Fatalf("%s: %v\n%s", program, err, out)
		}
		return string(out)
	}
	ask("e2fsck", "-fn")
	equal(t, regexp.MustCompile(`needs_recovery|orphan_present|First orphan`).FindString(ask("dumpe2fs", "-h")), "")
	return ask("debugfs", "-R", "cat "+file)
}

func TestExportedSnapshotStreams(t *testing.T) {
	slowInLab(t)
	s, registry := newServer(t), inFrontOf(t, imagetest.StartRegistry(t))
	b, name := s.create(object{"envVars": object{"GREETING": "a b=c"}}), registry.host+"/saved:v1"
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

func TestExportedFilesystemsAreClean(t *testing.T) {
	slow(t)
	s, registry := newServer(t), imagetest.StartRegistry(t)
	u, b := s.cliUser(t), s.create(nil)
	b.run(`echo never synced >note; (while :; do mkdir d; seq 9999 >d/f; mv d/f f; rmdir d; done) >/dev/null 2>&1 &`)
	b.run("seq 99999 >gone; exec 3<gone; rm gone; sleep 9999 >/dev/null 2>&1 &") // an orphan inode
	b.post("/snapshots", object{"name": "default/busy:v1"})
	b.post("/snapshots", object{"name": "disk", "memory": false})
	b.kill()
	plan := object{"fromTemplate": "disk", "startCmd": "sleep 999", "readyCmd": "true", "steps": []object{{"type": "RUN", "args": []string{"touch built"}}}}
	equal(t, s.awaitBuild(s.startBuild("built", plan), func(buildStatus) bool { return false }).Status, "ready")

	for i, snapshot := range []string{"default/busy:v1", "disk", "built"} {
		pushed := u.export(snapshot, registry.Host+"/saved")
		equal(t, pushed.Layers[0].Reused, i > 0)
		equal(t, fileInCleanImage(t, pushed.Image, "/home/user/note"), "never synced\n")
	}
}

func TestRefusedExportsLeaveNothing(t *testing.T) {
	slow(t)
	s, registry := newServer(t), imagetest.StartPrivateRegistry(t, "me", "s3cret")
	name := registry.Host + "/saved"
	for _, c := range []struct {
		snapshot string
		request  object
		status   int
		words    string
	}{
		{"base", object{}, 400, "image is required"},
		{"base", object{"image": registry.Host + "/Saved"}, 400, "lower case"},
		{"base", object{"image": name + "@sha256:" + strings.Repeat("0", 64)}, 400, "pushed to a tag"},
		{"nosuch", object{"image": name}, 404, "nosuch"},
		{"base", object{"image": name}, 403, "wants credentials"},
		{"base", object{"image": name, "registry": object{"type": "registry", "username": "me", "password": "wrong"}}, 403, "refused the credentials"},
	} {
		refused(t, s.try("POST", "/snapshots/"+c.snapshot+"/export", c.request), c.status, c.words)
	}
	s.cliUser(t).fails(1, "wants credentials", "snapshot", "export", "base", name)
}
