package image

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/image/imagetest"
)

type named = imagetest.Named

var archiveForms = map[string]func(testing.TB, ...named) string{
	"docker": imagetest.DockerArchive,
	"old":    imagetest.OldDockerArchive,
	"layout": func(t testing.TB, images ...named) string { return imagetest.Tar(t, imagetest.Layout(t, images...)) },
}

// load checks that nothing is left in the scratch directory, even while the image is open.
func load(t *testing.T, path, name string) (*Image, error) {
	scratch := t.TempDir()
	img, err := OpenArchive(t.Context(), path, name, scratch)
	if left, _ := os.ReadDir(scratch); len(left) > 0 {
		t.Errorf("left %v", left)
	}
	return img, err
}

func hasNames(t *testing.T, path string, want ...string) {
	t.Helper()
	if got, err := ArchiveNames(path); err != nil || !slices.Equal(got, want) {
		t.Errorf("names are %q, %v; want %q", got, err, want)
	}
}

func TestArchives(t *testing.T) {
	derived := app.With(imagetest.File("more", "")).With(app.Layers[1]...)
	for form, write := range archiveForms {
		t.Run(form, func(t *testing.T) {
			plain := write(t, named{Name: "app:1", Image: app}, named{Name: "ghcr.io/a/b:latest", Image: derived})
			for _, path := range []string{plain, imagetest.Compress(t, plain, imagetest.Gzip), imagetest.Compress(t, plain, imagetest.Zstd)} {
				hasNames(t, path, "app:1", "ghcr.io/a/b:latest")
				if img := holds(t, app)(load(t, path, "docker.io/library/app:1")); img.Config.Workdir != "/srv" {
					t.Errorf("config is %+v", img.Config)
				}
				holds(t, derived)(load(t, path, "ghcr.io/a/b"))
				for _, name := range []string{"", "app"} {
					_, err := load(t, path, name)
					fails(t, err, ErrNotFound, "app:1, ghcr.io/a/b:latest")
				}
			}
			holds(t, app)(load(t, write(t, named{Name: "a:1", Image: app}, named{Name: "a:2", Image: app}), "other"))
			nameless := write(t, named{})
			hasNames(t, nameless)
			holds(t, imagetest.Image{})(load(t, nameless, ""))
			_, err := load(t, write(t, named{Image: app}, named{Image: derived}), "app")
			fails(t, err, ErrNotFound, "none has a name")
			_, err = load(t, write(t, named{Image: forPlatform("linux/arm64")}), "app")
			fails(t, err, ErrNotFound, "linux/arm64")
		})
	}
}

func TestLayouts(t *testing.T) {
	amd, arm := forPlatform("linux/amd64"), forPlatform("linux/arm64")
	tags := imagetest.Layout(t, named{Name: "v1", Image: app}, named{Name: "v2", Image: amd})
	hasNames(t, tags, "v1", "v2")
	holds(t, amd)(load(t, imagetest.Tar(t, tags), "app:v2"))
	holds(t, amd)(load(t, imagetest.Tar(t, imagetest.IndexLayout(t, "app", arm, amd)), ""))
	holds(t, amd)(load(t, imagetest.Tar(t, imagetest.Layout(t, named{Image: arm}, named{Image: amd})), ""))
	// Docker on an ARM machine lists only that platform in manifest.json.
	holds(t, amd)(load(t, imagetest.DockerArchive(t, named{Name: "app", Image: arm}, named{Name: "app", Image: amd}), "app"))
	_, err := ArchiveNames(t.TempDir())
	fails(t, err, ErrInvalid, "index.json")
}

func TestDamagedArchives(t *testing.T) {
	for form, write := range archiveForms {
		t.Run(form, func(t *testing.T) {
			path := write(t, named{Image: app})
			edit(t, path, flipMiddle)
			img, err := load(t, path, "app")
			must(t, err)
			defer img.Close()
			_, err = readLayer(t, img.Layers[0], 1<<30)
			fails(t, err, ErrInvalid, "layer "+img.Layers[0].Digest, "corrupt")

			member := strings.TrimPrefix(img.Layers[0].Digest, "sha256:")
			if form == "old" {
				member = "/layer.tar"
			}
			for _, compression := range []imagetest.Compression{imagetest.Plain, imagetest.Gzip, imagetest.Zstd} {
				cut := imagetest.Compress(t, path, compression)
				edit(t, cut, cutInHalf)
				_, err = load(t, cut, "app")
				fails(t, err, ErrInvalid, "image app", member, "cut off")
			}

			edit(t, path, func(b []byte) []byte { return []byte(strings.Replace(string(b), `"/srv"`, `"/opt"`, 1)) })
			_, err = load(t, path, "app")
			fails(t, err, ErrInvalid, "config", "corrupt")
		})
	}
}

func TestWhatIsNoImageArchive(t *testing.T) {
	list := imagetest.File("./manifest.json", `[{"Config": "config", "Layers": ["a"]}]`)
	for word, content := range map[string][]byte{
		"cut off":                    nil,
		"not a tar":                  []byte(strings.Repeat("FROM ubuntu\n", 100)),
		"not from docker save":       imagetest.Scratch().Layers[0].Tar(t),
		"manifest.json is malformed": imagetest.Layer{imagetest.File("manifest.json", "{}")}.Tar(t),
		"index.json: too large":      imagetest.Layer{imagetest.Random("index.json", maxManifest+1)}.Tar(t),
		"config config: missing":     imagetest.Layer{list, imagetest.Symlink("config", "/etc/passwd")}.Tar(t),
		"layer a: missing":           imagetest.Layer{list, imagetest.File("config", "{}"), imagetest.Symlink("a", "a")}.Tar(t),
	} {
		path := filepath.Join(t.TempDir(), "file")
		must(t, os.WriteFile(path, content, 0o600))
		_, err := load(t, path, "app")
		fails(t, err, ErrInvalid, word)
	}
	_, err := load(t, filepath.Join(t.TempDir(), "absent"), "app")
	fails(t, err, ErrNotFound, "no such archive")
}

func TestExpandingAnArchiveIsBounded(t *testing.T) {
	path, scratch := imagetest.Compress(t, imagetest.DockerArchive(t, named{Image: app}), imagetest.Gzip), t.TempDir()
	must(t, unix.Mount("tmpfs", scratch, "tmpfs", 0, "size=2m"))
	defer func() { must(t, unix.Unmount(scratch, 0)) }() // fails if a file is still open
	_, err := OpenArchive(t.Context(), path, "app", scratch)
	fails(t, err, ErrInvalid, "too large", "free disk space")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err = OpenArchive(ctx, path, "app", scratch); !errors.Is(err, context.Canceled) {
		t.Errorf("after a cancel: %v", err)
	}
}
