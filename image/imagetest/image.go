package imagetest

import (
	"bufio"
	"cmp"
	_ "crypto/sha256" // for digests
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// Image describes an image. Unless it says otherwise, it is for linux/amd64,
// with OCI's media types and gzip.
type Image struct {
	Config      Config
	Layers      []Layer
	Blobs       []Blob // above the layers
	Compression Compression
	Platform    string // such as "linux/arm64". "unknown/unknown" is an attestation
	DockerTypes bool
}

// Config has Env, User, WorkingDir, Entrypoint, Cmd and Labels, among others.
type Config = oci.ImageConfig

// With returns the image with one more layer on top.
func (i Image) With(entries ...Entry) Image {
	i.Layers = append(slices.Clip(i.Layers), entries)
	return i
}

// Compression is how a layer or an archive is stored.
type Compression int

// The zero value is the usual one.
const (
	Gzip Compression = iota
	Zstd
	Plain
)

func (c Compression) compress(w io.Writer, fill func(io.Writer) error) (err error) {
	var z io.WriteCloser
	switch c {
	case Gzip:
		z, err = gzip.NewWriterLevel(w, gzip.BestSpeed)
	case Zstd:
		z, err = zstd.NewWriter(w, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))
	case Plain:
		return fill(w)
	}
	if err != nil {
		return err
	}
	return errors.Join(fill(z), z.Close())
}

// Built is what an image came to.
type Built struct {
	Ref            string // its full name, once pushed
	ManifestDigest string
	ConfigDigest   string
	Layers         []BuiltLayer

	manifest oci.Descriptor
	blobs    []oci.Descriptor // the config, then the layers
}

// BuiltLayer is what a layer came to.
type BuiltLayer struct {
	Digest, DiffID string
	Size           int64 // stored
}

// layout is a directory with blobs where an OCI layout has them.
type layout struct {
	t   testing.TB
	dir string
}

func newLayout(t testing.TB) layout {
	l := layout{t, t.TempDir()}
	must(t, os.MkdirAll(filepath.Join(l.dir, "blobs/sha256"), 0o755))
	return l
}

func blobName(d digest.Digest) string { return "blobs/sha256/" + d.Encoded() }

func (l layout) path(d digest.Digest) string { return filepath.Join(l.dir, blobName(d)) }

func (l layout) add(kind types.MediaType, fill func(io.Writer) error) oci.Descriptor {
	file, err := os.Create(filepath.Join(l.dir, "blob"))
	must(l.t, err)
	defer file.Close()
	sum := digest.SHA256.Digester()
	w := bufio.NewWriterSize(io.MultiWriter(file, sum.Hash()), 1<<16)
	must(l.t, errors.Join(fill(w), w.Flush()))
	info, err := file.Stat()
	must(l.t, errors.Join(err, os.Rename(file.Name(), l.path(sum.Digest()))))
	return oci.Descriptor{MediaType: string(kind), Digest: sum.Digest(), Size: info.Size()}
}

func (l layout) addJSON(kind types.MediaType, v any) oci.Descriptor {
	return l.add(kind, func(w io.Writer) error { return json.NewEncoder(w).Encode(v) })
}

func (l layout) addImage(i Image) Built {
	manifestType, configType, layerType := i.mediaTypes()
	parts := append(strings.Split(cmp.Or(i.Platform, "linux/amd64"), "/"), "")
	config := oci.Image{
		Platform: oci.Platform{OS: parts[0], Architecture: parts[1], Variant: parts[2]},
		Config:   i.Config,
		RootFS:   oci.RootFS{Type: "layers", DiffIDs: []digest.Digest{}},
	}
	var b Built
	layers := []oci.Descriptor{}
	for _, layer := range i.Layers {
		diff := digest.SHA256.Digester()
		d := l.add(layerType, func(w io.Writer) error {
			return i.Compression.compress(w, func(w io.Writer) error { return layer.write(io.MultiWriter(w, diff.Hash())) })
		})
		layers = append(layers, d)
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, diff.Digest())
		b.Layers = append(b.Layers, BuiltLayer{d.Digest.String(), diff.Digest().String(), d.Size})
	}
	for _, blob := range i.Blobs {
		d := l.add(types.OCIUncompressedLayer, func(w io.Writer) error {
			_, err := w.Write(blob.Data)
			return err
		})
		d.Annotations = blob.Annotations
		layers, config.RootFS.DiffIDs = append(layers, d), append(config.RootFS.DiffIDs, d.Digest)
		b.Layers = append(b.Layers, BuiltLayer{d.Digest.String(), d.Digest.String(), d.Size})
	}
	b.blobs = append([]oci.Descriptor{l.addJSON(configType, config)}, layers...)
	b.manifest = l.addJSON(manifestType, oci.Manifest{Versioned: schema, MediaType: string(manifestType), Config: b.blobs[0], Layers: layers})
	b.manifest.Platform = &config.Platform
	b.ManifestDigest, b.ConfigDigest = b.manifest.Digest.String(), b.blobs[0].Digest.String()
	return b
}

var schema = specs.Versioned{SchemaVersion: 2}

func (i Image) mediaTypes() (manifest, config, layer types.MediaType) {
	if i.DockerTypes {
		return types.DockerManifestSchema2, types.DockerConfigJSON, types.DockerLayer
	}
	layers := map[Compression]types.MediaType{Gzip: types.OCILayer, Zstd: types.OCILayerZStd, Plain: types.OCIUncompressedLayer}
	return types.OCIManifestSchema1, types.OCIConfigJSON, layers[i.Compression]
}

// addIndex adds images for several platforms, and the index that lists them.
func (l layout) addIndex(images []Image) (oci.Descriptor, []Built) {
	kind := types.OCIImageIndex
	if images[0].DockerTypes {
		kind = types.DockerManifestList
	}
	index := oci.Index{Versioned: schema, MediaType: string(kind)}
	var built []Built
	for _, i := range images {
		b := l.addImage(i)
		built, index.Manifests = append(built, b), append(index.Manifests, b.manifest)
	}
	return l.addJSON(kind, index), built
}
