package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"

	"agentenv/image/imagetest"
	"agentenv/internal/testenv"
)

func TestPull(t *testing.T) {
	r := imagetest.StartRegistry(t)
	for name, form := range map[string]imagetest.Image{
		"gzip": {}, "zstd": {Compression: imagetest.Zstd}, "plain": {Compression: imagetest.Plain},
		"docker": {DockerTypes: true}, "mislabelled": {DockerTypes: true, Compression: imagetest.Zstd},
	} {
		t.Run(name, func(t *testing.T) {
			form.Config, form.Layers = app.Config, app.Layers
			built := r.Push(t, "app:"+name, form)
			img := holds(t, app)(pull(t, built.Ref, nil))
			want := Config{map[string]string{"A": "b=c", "EMPTY": ""}, "7:8", "/srv", []string{"run"}, []string{"-v", "é"}}
			if img.Digest != built.ConfigDigest || !reflect.DeepEqual(img.Config, want) {
				t.Errorf("got %s with %+v", img.Digest, img.Config)
			}
			for i, l := range img.Layers {
				if got := (imagetest.BuiltLayer{Digest: l.Digest, DiffID: l.DiffID, Size: l.Size}); got != built.Layers[i] {
					t.Errorf("layer %+v, want %+v", got, built.Layers[i])
				}
			}
			holds(t, app)(pull(t, r.Host+"/app:no-such-tag@"+built.ManifestDigest, nil))
		})
	}
	t.Run("no layers", func(t *testing.T) {
		holds(t, imagetest.Image{})(pull(t, r.Push(t, "empty", imagetest.Image{}).Ref, nil))
	})
	t.Run("no layer is fetched until it is opened", func(t *testing.T) {
		built := r.Push(t, "lazy", forPlatform("linux/amd64"))
		must(t, os.Remove(r.BlobPath(built.Layers[0].Digest)))
		img, err := pull(t, built.Ref, nil)
		must(t, err)
		_, err = readLayer(t, img.Layers[0], 1<<20)
		fails(t, err, ErrNotFound, "layer "+built.Layers[0].Digest)
	})
	t.Run("unknown", func(t *testing.T) {
		for _, name := range []string{"/nothing:latest", "/app:nothing"} {
			_, err := pull(t, r.Host+name, nil)
			fails(t, err, ErrNotFound, "image "+r.Host+name, "not found")
		}
	})
	t.Run("mirror", func(t *testing.T) {
		r.Push(t, "hub/library/app", app)
		mirror := front(t, r, func(w http.ResponseWriter, req *http.Request, next http.Handler) {
			if req.Header.Get("Authorization") != "" {
				t.Error("the mirror got the registry's credentials")
			}
			next.ServeHTTP(w, req)
		})
		mirrored := Registries{Mirrors: map[string]string{"docker.io": mirror + "/hub"}}
		dockerConfig(t, fmt.Sprintf(`{"auths": {"https://index.docker.io/v1/": {"auth": %q}}}`, basic("me", secret)))
		holds(t, app)(mirrored.Open(t.Context(), "app", login))
		holds(t, app)(mirrored.Open(t.Context(), "app", nil))
		_, err := mirrored.Open(t.Context(), "other", nil)
		fails(t, err, ErrNotFound, "docker.io/library/other:latest", mirror)
	})
}

func TestPlatforms(t *testing.T) {
	r := imagetest.StartRegistry(t)
	for _, docker := range []bool{false, true} {
		push := func(platforms ...string) string {
			var images []imagetest.Image
			for _, p := range platforms {
				i := forPlatform(p)
				i.DockerTypes = docker
				images = append(images, i)
			}
			return r.PushIndex(t, "multi", images...)[0].Ref
		}
		holds(t, forPlatform("linux/amd64"))(pull(t, push("unknown/unknown", "windows/amd64", "linux/amd64/v3", "linux/amd64"), nil))
		holds(t, forPlatform("linux/amd64/v2"))(pull(t, push("linux/amd64/v3", "linux/amd64/v2"), nil))
		_, err := pull(t, push("linux/arm64", "unknown/unknown", "linux/arm/v7"), nil)
		fails(t, err, ErrNotFound, "built for linux/arm/v7, linux/arm64, not linux/amd64")
	}
	_, err := pull(t, r.Push(t, "arm", forPlatform("linux/arm64")).Ref, nil)
	fails(t, err, ErrNotFound, "built for linux/arm64")
}

func TestDamagedLayers(t *testing.T) {
	r := imagetest.StartRegistry(t)
	for name, compression := range map[string]imagetest.Compression{"gzip": imagetest.Gzip, "zstd": imagetest.Zstd, "plain": imagetest.Plain} {
		t.Run(name, func(t *testing.T) {
			built := r.Push(t, name, imagetest.Image{Layers: app.Layers[:1], Compression: compression})
			img, err := pull(t, built.Ref, nil)
			must(t, err)
			layer, size := img.Layers[0], int64(len(app.Layers[0].Tar(t)))
			_, err = readLayer(t, layer, size)
			must(t, err)
			got, err := readLayer(t, layer, size-1)
			fails(t, err, ErrInvalid, layer.Digest, "too large")
			if int64(len(got)) >= size {
				t.Errorf("got %d bytes, over the limit", len(got))
			}

			other := layer
			other.DiffID = built.ConfigDigest
			_, err = readLayer(t, other, size)
			fails(t, err, ErrInvalid, layer.Digest, "diff id")
			other = layer
			other.stored = layer.stored.Algorithm().FromString("other")
			_, err = readLayer(t, other, size)
			fails(t, err, ErrInvalid, layer.Digest, "does not match its digest")

			whole, err := os.ReadFile(r.BlobPath(layer.Digest))
			must(t, err)
			for word, change := range map[string]func([]byte) []byte{
				"corrupt": flipMiddle, "cut off after": cutInHalf, "longer than": func(b []byte) []byte { return append(b, 0) },
			} {
				edit(t, r.BlobPath(layer.Digest), change)
				_, err = readLayer(t, layer, 1<<30)
				fails(t, err, ErrInvalid, layer.Digest, word)
				must(t, os.WriteFile(r.BlobPath(layer.Digest), whole, 0o600))
			}
		})
	}
}

func TestBadManifests(t *testing.T) {
	r := imagetest.StartRegistry(t)
	built := r.Push(t, "app", app)
	var manifest atomic.Value
	host := front(t, r, func(w http.ResponseWriter, req *http.Request, next http.Handler) {
		if strings.Contains(req.URL.Path, "/manifests/") {
			_, _ = io.WriteString(w, manifest.Load().(string))
		} else {
			next.ServeHTTP(w, req)
		}
	})
	config := `{"config": {"digest": "` + built.ConfigDigest + `"`
	for word, body := range map[string]string{
		"malformed":             "<html>",
		"lists no image":        "{}",
		"schema 1":              `{"schemaVersion": 1}`,
		"manifest is too large": strings.Repeat(" ", maxManifest+1),
		"more than 16 MiB":      config + `, "size": 99999999}}`,
		"not a container image": config + `, "mediaType": "application/vnd.cncf.helm.config.v1+json"}}`,
		"lists 0 layers":        config + `}}`,
		"not a digest":          config + `}, "layers": [{"digest": "sha256:../../x"}]}`,
		"encrypted":             config + `}, "layers": [{"digest": "` + built.ConfigDigest + `", "mediaType": "tar+encrypted"}]}`,
		"does not match":        `{"manifests": [{"digest": "` + built.ManifestDigest + `"}]}`,
	} {
		manifest.Store(body)
		_, err := pull(t, host+"/app", nil)
		fails(t, err, ErrInvalid, host+"/app", word)
	}
	manifest.Store("{}")
	_, err := pull(t, host+"/app@"+built.ManifestDigest, nil)
	fails(t, err, ErrInvalid, "does not match")

	edit(t, r.BlobPath(built.ConfigDigest), flipMiddle)
	_, err = pull(t, built.Ref, nil)
	fails(t, err, ErrInvalid, "config "+built.ConfigDigest, "corrupt")
}

func TestReadAhead(t *testing.T) {
	const ahead = chunksAhead * chunkSize
	big := imagetest.Image{}.With(imagetest.Random("big", 3*ahead))
	img, err := pull(t, imagetest.StartRegistry(t).Push(t, "big", big).Ref, nil)
	must(t, err)
	var done atomic.Int64
	start := func(ctx context.Context) io.ReadCloser {
		done.Store(0)
		r, err := img.Layers[0].Open(ctx, 1<<30, done.Store)
		must(t, err)
		testenv.Eventually(t, func() error {
			if done.Load() < ahead {
				return errors.New("it waits for the reader")
			}
			return nil
		})
		return r
	}

	ctx, cancel := context.WithCancel(t.Context())
	r := start(ctx)
	cancel()
	n, err := io.Copy(io.Discard, r)
	if !errors.Is(err, context.Canceled) || n > ahead {
		t.Errorf("after a cancel: %d bytes, %v", n, err)
	}
	must(t, r.Close())
	must(t, start(t.Context()).Close())

	r = start(t.Context())
	defer r.Close()
	if _, err = io.Copy(io.Discard, r); err != nil || done.Load() != img.Layers[0].Size {
		t.Errorf("progress ended at %d of %d: %v", done.Load(), img.Layers[0].Size, err)
	}
}

// BenchmarkLayer shows that the memory allocated does not follow a layer's size.
func BenchmarkLayer(b *testing.B) {
	r := imagetest.StartRegistry(b)
	for name, compression := range map[string]imagetest.Compression{"gzip": imagetest.Gzip, "zstd": imagetest.Zstd} {
		for _, size := range []int64{32 << 20, 512 << 20} {
			b.Run(fmt.Sprintf("%s/%dMiB", name, size>>20), func(b *testing.B) {
				built := r.Push(b, "big", imagetest.Image{Compression: compression}.With(imagetest.Random("big", size)))
				img, err := Registries{}.Open(b.Context(), built.Ref, nil)
				if err != nil {
					b.Fatal(err)
				}
				b.SetBytes(size)
				b.ReportAllocs()
				for b.Loop() {
					tar, err := img.Layers[0].Open(b.Context(), 2*size, nil)
					if err == nil {
						_, err = io.Copy(io.Discard, tar)
						tar.Close()
					}
					if err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
