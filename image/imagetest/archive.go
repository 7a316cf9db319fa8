package imagetest

import (
	"archive/tar"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// Named is an image in an archive. Name may be empty.
type Named struct {
	Name  string
	Image Image
}

// saved is an entry of docker save's manifest.json.
type saved struct {
	Config           string
	RepoTags, Layers []string
}

func (n Named) tags() []string {
	if n.Name == "" {
		return nil
	}
	return []string{n.Name}
}

// Layout writes an OCI layout, and returns its directory.
func Layout(t testing.TB, images ...Named) string {
	l := newLayout(t)
	l.list(images)
	return l.dir
}

// IndexLayout writes an OCI layout with one name for several platforms, and returns its directory.
func IndexLayout(t testing.TB, name string, images ...Image) string {
	l := newLayout(t)
	index, _ := l.addIndex(images)
	l.writeIndex([]oci.Descriptor{withName(index, name)})
	return l.dir
}

func (l layout) list(images []Named) (built []Built) {
	var entries []oci.Descriptor
	for _, n := range images {
		b := l.addImage(n.Image)
		built, entries = append(built, b), append(entries, withName(b.manifest, n.Name))
	}
	l.writeIndex(entries)
	return built
}

func withName(d oci.Descriptor, name string) oci.Descriptor {
	if name != "" {
		d.Annotations = map[string]string{oci.AnnotationRefName: name}
	}
	return d
}

func (l layout) writeIndex(entries []oci.Descriptor) {
	l.writeJSON(oci.ImageLayoutFile, oci.ImageLayout{Version: oci.ImageLayoutVersion})
	l.writeJSON(oci.ImageIndexFile, oci.Index{Versioned: schema, MediaType: oci.MediaTypeImageIndex, Manifests: entries})
}

func (l layout) writeJSON(name string, v any) {
	data, err := json.Marshal(v)
	must(l.t, errors.Join(err, os.WriteFile(filepath.Join(l.dir, name), data, 0o644)))
}

// DockerArchive writes a tar in the form of `docker save` since Docker 25, and returns its path.
func DockerArchive(t testing.TB, images ...Named) string {
	l := newLayout(t)
	var list []saved
	for i, b := range l.list(images) {
		s := saved{Config: blobName(b.blobs[0].Digest), RepoTags: images[i].tags()}
		for _, layer := range b.blobs[1:] {
			s.Layers = append(s.Layers, blobName(layer.Digest))
		}
		list = append(list, s)
	}
	l.writeJSON("manifest.json", list)
	return Tar(t, l.dir)
}

// OldDockerArchive writes a tar in the form of `docker save` before Docker 25,
// and returns its path. Its layers are plain, and a repeated one is a link.
func OldDockerArchive(t testing.TB, images ...Named) string {
	blobs, out := newLayout(t), layout{t, t.TempDir()}
	var list []saved
	written := map[digest.Digest]string{}
	for i, n := range images {
		n.Image.Compression = Plain
		b := blobs.addImage(n.Image)
		s := saved{Config: b.blobs[0].Digest.Encoded() + ".json", RepoTags: n.tags()}
		must(t, os.Rename(blobs.path(b.blobs[0].Digest), filepath.Join(out.dir, s.Config)))
		for j, layer := range b.blobs[1:] {
			name := digest.FromString(fmt.Sprint(i, j)).Encoded() + "/layer.tar" // Docker's ids are not of the content either
			path := filepath.Join(out.dir, name)
			must(t, os.Mkdir(filepath.Dir(path), 0o755))
			if first, ok := written[layer.Digest]; ok {
				must(t, os.Symlink("../"+first, path))
			} else {
				must(t, os.Rename(blobs.path(layer.Digest), path))
				written[layer.Digest] = name
			}
			s.Layers = append(s.Layers, name)
		}
		list = append(list, s)
	}
	out.writeJSON("manifest.json", list)
	return Tar(t, out.dir)
}

// Tar writes a plain tar of a directory, and returns its path.
func Tar(t testing.TB, dir string) string {
	return writeFile(t, "image.tar", func(w io.Writer) error {
		out := tar.NewWriter(w)
		return errors.Join(out.AddFS(os.DirFS(dir)), out.Close())
	})
}

// Compress writes a compressed copy of a file, and returns its path.
func Compress(t testing.TB, path string, c Compression) string {
	file, err := os.Open(path)
	must(t, err)
	defer file.Close()
	return writeFile(t, filepath.Base(path), func(w io.Writer) error {
		return c.compress(w, func(w io.Writer) error {
			_, err := io.Copy(w, file)
			return err
		})
	})
}

func writeFile(t testing.TB, name string, fill func(io.Writer) error) string {
	file, err := os.Create(filepath.Join(t.TempDir(), name))
	must(t, err)
	must(t, errors.Join(fill(file), file.Close()))
	return file.Name()
}
