package e2e

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/image/imagetest"
	"agentenv/internal/e2b"
)

// fromImage starts a sandbox as the SDKs can.
func (s *server) fromImage(name string) box {
	s.t.Helper()
	return s.create(object{"metadata": object{"aenv.image": name}})
}

// convert returns an image once its conversion has ended, well or not.
func (s *server) convert(request object) (image storedImage) {
	s.t.Helper()
	for s.call("POST", "/images", request, &image); image.Status == "converting"; image = s.images(image.Image)[0] {
		time.Sleep(50 * time.Millisecond)
	}
	return image
}

// upload sends a file, and returns its hash.
func (s *server) upload(path string) string {
	s.t.Helper()
	data, err := os.ReadFile(path)
	must(s.t, err)
	hash := fmt.Sprintf("%x", sha256.Sum256(data))
	resp, _ := s.send("PUT", "/uploads/"+hash, string(data), "X-API-Key", s.Key)
	equal(s.t, resp.StatusCode, 204)
	return hash
}

func (i storedImage) reused() (reused []bool) {
	for _, layer := range i.Layers {
		reused = append(reused, layer.Reused)
	}
	return reused
}

func TestImageKeepsWhatItsLayersSay(t *testing.T) {
	s, registry := newServer(t), imagetest.StartRegistry(t)
	lower := imagetest.Debian(t).With(
		imagetest.Dir("app").Owner(1234, 99), imagetest.File("app/gone", "x"), imagetest.File("app/one", "linked").Owner(5, 6).Mode(0o4755),
		imagetest.Dir("app/old"), imagetest.File("app/old/hidden", "x"), imagetest.CharDevice("app/null", 1, 3),
		imagetest.File("app/marked", "").Xattr("user.e2b.note", "kept"),
	)
	app := lower.With(imagetest.Whiteout("app/gone"), imagetest.HardLink("app/two", "app/one"), imagetest.Opaque("app/old"), imagetest.File("app/old/new", "x"))
	app.Config = imagetest.Config{Env: []string{"PATH=/opt/tool:/usr/bin:/bin", "GREETING=a b=c"}, User: "1234:99", WorkingDir: "/app"}
	app.Compression = imagetest.Zstd
	arm := imagetest.Scratch()
	arm.Platform = "linux/arm64"
	name := registry.PushIndex(t, "app:v1", arm, app)[1].Ref

	// The request that begins the conversion gives up, and those after it share it.
	impatient, giveUp := context.WithCancel(t.Context())
	var creates errgroup.Group
	creates.Go(func() error {
		_, err := s.Create(impatient, object{"templateID": "base", "metadata": object{"aenv.image": name}})
		if !errors.Is(err, context.Canceled) {
			return fmt.Errorf("the abandoned create gave %w", err)
		}
		return nil
	})
	eventually(t, func() error {
		if len(s.images(name)) == 0 {
			return errors.New("no conversion has begun")
		}
		return nil
	})
	giveUp()
	var cold e2b.Sandbox
	creates.Go(func() error {
		return s.Call(t.Context(), "POST", "/sandboxes-cold", object{"image": name, "timeout": lifetime, "envVars": object{"MINE": "too"}}, &cold)
	})
	b := s.fromImage(name)
	must(t, creates.Wait())
	equal(t, len(s.list("")), 2)
	equal(t, s.convert(object{"image": name}).reused(), []bool{false, false, false})

	equal(t, b.run(`echo $(id -u):$(id -g) $PWD "$GREETING" ${PATH%%:*} $(ls . old) $(stat -c '%u:%g %a %h' two) $(stat -c '%F %t,%T' null)`),
		"1234:99 /app a b=c /opt/tool .: marked null old one two old: new 5:6 4755 2 character special file 1,3")
	_, stat := s.send("POST", "/filesystem.Filesystem/Stat", `{"path":"/app/marked"}`,
		"E2b-Sandbox-Id", b.ID, "E2b-Sandbox-Port", "49983", "X-Access-Token", b.AccessToken, "Content-Type", "application/json")
	equal(t, strings.Contains(strings.ReplaceAll(stat, " ", ""), `"note":"kept"`), true)
	const bootID = "cat /proc/sys/kernel/random/boot_id"
	mine, boot, _ := strings.Cut(box{cold, s}.run("echo $MINE; "+bootID), "\n")
	equal(t, mine, "too")
	equal(t, boot == b.run(bootID), false)

	// Its lower layers are known after a restart, however they are compressed or sent.
	b.run("echo written >new")
	box{cold, s}.kill()
	s.restart()
	layers := len(filesUnder(s.path("repo/layers")))
	archive := imagetest.DockerArchive(t, imagetest.Named{Name: "lower:1", Image: lower})
	loaded := s.convert(object{"image": "lower:1", "upload": s.upload(archive)})
	equal(t, []any{loaded.Error, loaded.reused()}, []any{"", []bool{true, true}})
	equal(t, len(filesUnder(s.path("repo/layers"))), layers+1) // what adapts it
	refused(t, s.try("POST", "/sandboxes-cold", object{"image": "lower:1", "diskSizeMB": 100}), 400, "came from an archive")
	s.call("DELETE", "/images?image="+name, nil, nil)
	equal(t, b.run("cat new two"), "written\nlinked")
}

func TestAnyImageRunsCommands(t *testing.T) {
	slowInLab(t)
	registry := imagetest.StartRegistry(t)
	s := newServer(t, "--registry-mirror", "docker.io="+registry.Host)
	for name, c := range map[string]struct {
		image imagetest.Image
		want  string
	}{
		"ubuntu":     {imagetest.UbuntuLike(t), "user /home/user"},
		"alpine":     {imagetest.AlpineLike(t), "user /home/user"},
		"distroless": {imagetest.DistrolessLike(), "nonroot /home/nonroot"},
		"bare":       {imagetest.Scratch(), "user /home/user"},
	} {
		registry.Push(t, "library/"+name, c.image)
		b := s.fromImage(name)
		equal(t, name+" "+b.run(`echo $(id -un) $PWD $(grep -c '^user:' /etc/passwd) $(grep -m1 -o localhost /etc/hosts | head -1)`), name+" "+c.want+" 1 localhost")
		if strings.HasPrefix(c.want, "user") {
			equal(t, b.run("touch ~/mine /tmp/mine && sudo id -u"), "0")
		}
		b.kill()
	}
}

func TestBadImagesLeaveNothing(t *testing.T) {
	slowInLab(t)
	s, registry := newServer(t), imagetest.StartPrivateRegistry(t, "reader", "s3cret")
	login := object{"type": "registry", "username": "reader", "password": "s3cret"}
	fails := func(request object, texts ...string) {
		t.Helper()
		request["fromImageRegistry"] = login
		image := s.convert(request)
		for _, text := range texts {
			if image.Status != "error" || !strings.Contains(image.Error, text) {
				t.Fatalf("got %+v, want an error with %q", image, text)
			}
		}
		eventually(t, func() error { return takeInventory(t, s).differs(s.idle) })
	}
	for name, damage := range map[string]func([]byte) []byte{
		"corrupt": func(blob []byte) []byte { blob[len(blob)/2]++; return blob },
		"cut":     func(blob []byte) []byte { return blob[:len(blob)/2] },
	} {
		built := registry.Push(t, name, imagetest.Scratch().With(imagetest.Random(name, 1<<20)))
		path := registry.BlobPath(built.Layers[1].Digest)
		blob, err := os.ReadFile(path)
		must(t, err)
		must(t, os.WriteFile(path, damage(blob), 0o600))
		fails(object{"image": built.Ref}, built.Layers[1].Digest)
	}
	big := registry.Push(t, "big", imagetest.Image{Layers: []imagetest.Layer{{imagetest.File("big", strings.Repeat("x", 63<<20))}}})
	fails(object{"image": big.Ref, "diskSizeMB": 64}, big.Layers[0].Digest, "diskSizeMB")
	fails(object{"image": registry.Host + "/nosuch"}, "nosuch")
	refused(t, s.try("POST", "/sandboxes-cold", object{"image": registry.Host + "/cut"}), 403, "cut")
}

func TestAMovedTag(t *testing.T) {
	slow(t)
	s, registry := newServer(t), imagetest.StartRegistry(t)
	version := func(text string) imagetest.Built {
		return registry.Push(t, "app", imagetest.Scratch().With(imagetest.File("version", text)))
	}
	build := func() buildStatus {
		return s.awaitBuild(s.startBuild("app", object{"fromImage": registry.Host + "/app"}), func(buildStatus) bool { return false })
	}
	name := version("one").Ref
	for _, size := range []int{16384, 100} {
		equal(t, s.convert(object{"image": name, "diskSizeMB": size}).Status, "ready")
	}

	// A create keeps to what is stored. A build follows the tag, and does not make do if that leads to a bad image.
	must(t, os.Remove(registry.BlobPath(version("two").Layers[1].Digest)))
	equal(t, build().Status, "error")
	equal(t, s.fromImage(name).run("cat /version"), "one")
	equal(t, s.images(name)[1].Status, "error")
	version("three")
	equal(t, build().Status, "ready")
	equal(t, s.create(object{"templateID": "app"}).run("cat /version"), "three")
	equal(t, s.create(object{"metadata": object{"aenv.image": name, "aenv.diskSizeMB": "100"}}).run("cat /version"), "three")
}
