package image

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	maxManifest = 4 << 20 // as much as registries accept
	maxConfig   = 16 << 20
	maxNesting  = 4 // of indexes in indexes

	platform = "linux/amd64"
)

// store finds objects by digest. Its callers have validated the descriptor.
type store interface {
	manifest(context.Context, oci.Descriptor) ([]byte, error)
	blob(oci.Descriptor) opener
}

// manifest is an index or an image's manifest, in OCI's form or Docker's. Its
// fields tell which, since a media type is optional.
type manifest struct {
	SchemaVersion int
	Manifests     []oci.Descriptor
	Config        *oci.Descriptor
	Layers        []oci.Descriptor
}

// resolve follows a manifest, through any indexes, to its image.
func resolve(ctx context.Context, s store, data []byte) (*Image, error) {
	for range maxNesting {
		var m manifest
		switch err := json.Unmarshal(data, &m); {
		case err != nil:
			return nil, fail(ErrInvalid, "its manifest is malformed: %s", clip(err.Error()))
		case m.SchemaVersion == 1:
			return nil, fail(ErrInvalid, "it is in Docker's retired schema 1: push it again with a current tool")
		case m.Config != nil:
			return m.image(ctx, s)
		}
		chosen, err := choosePlatform(m.Manifests)
		if err == nil {
			data, err = readManifest(ctx, s, chosen)
		}
		if err != nil {
			return nil, err
		}
	}
	return nil, fail(ErrInvalid, "its indexes are nested too deeply")
}

func readManifest(ctx context.Context, s store, d oci.Descriptor) ([]byte, error) {
	if err := validate(d); err != nil {
		return nil, err
	}
	data, err := s.manifest(ctx, d)
	if err == nil {
		err = verify(data, d.Digest)
	}
	if err != nil {
		return nil, fmt.Errorf("manifest %s: %w", d.Digest, err)
	}
	return data, nil
}

// choosePlatform prefers plain amd64 to a variant that needs a newer processor,
// and that to an entry that does not say.
func choosePlatform(entries []oci.Descriptor) (oci.Descriptor, error) {
	var variants, unstated []oci.Descriptor
	var others []string
	for _, d := range entries {
		switch p := d.Platform; {
		case isAttachment(d):
		case p == nil:
			unstated = append(unstated, d)
		case !runs(*p):
			others = append(others, platformName(*p))
		case p.Variant == "" || p.Variant == "v1":
			return d, nil
		default:
			variants = append(variants, d)
		}
	}
	slices.SortStableFunc(variants, func(a, b oci.Descriptor) int { return strings.Compare(a.Platform.Variant, b.Platform.Variant) })
	if rest := append(variants, unstated...); len(rest) > 0 {
		return rest[0], nil
	}
	if len(others) == 0 {
		return oci.Descriptor{}, fail(ErrInvalid, "its manifest lists no image")
	}
	return oci.Descriptor{}, wrongPlatform(others...)
}

// isAttachment tells attestations and signatures from the images beside them.
func isAttachment(d oci.Descriptor) bool {
	return d.Annotations["vnd.docker.reference.type"] != "" || d.Annotations["io.containerd.manifest.subject"] != "" ||
		d.Platform != nil && d.Platform.OS == "unknown"
}

func runs(p oci.Platform) bool {
	return slices.Contains([]string{"", "linux"}, p.OS) && slices.Contains([]string{"", "amd64", "x86_64"}, p.Architecture)
}

func platformName(p oci.Platform) string { return path.Join(p.OS, p.Architecture, p.Variant) }

func wrongPlatform(names ...string) error {
	slices.Sort(names)
	return fail(ErrNotFound, "it is built for %s, not %s", clip(strings.Join(slices.Compact(names), ", ")), platform)
}

func (m *manifest) image(ctx context.Context, s store) (*Image, error) {
	switch kind := types.MediaType(m.Config.MediaType); kind {
	case types.OCIConfigJSON, types.DockerConfigJSON, "application/octet-stream", "":
	default:
		return nil, fail(ErrInvalid, "it is not a container image, but %q", clip(string(kind)))
	}
	if err := validate(*m.Config); err != nil {
		return nil, err
	}
	overlaybd, err := isOverlaybd(m.Layers)
	if err != nil {
		return nil, err
	}
	layers := make([]Layer, len(m.Layers))
	for i, d := range m.Layers {
		if err := validate(d); err != nil {
			return nil, err
		}
		if strings.HasSuffix(d.MediaType, "+encrypted") {
			return nil, fail(ErrInvalid, "layer %s is encrypted", d.Digest)
		}
		layers[i] = Layer{Digest: d.Digest.String(), Size: d.Size, stored: d.Digest, open: s.blob(d)}
	}
	if m.Config.Size > maxConfig {
		return nil, fmt.Errorf("config %s: %w", m.Config.Digest, tooLarge(maxConfig))
	}
	config, err := readObject(ctx, s.blob(*m.Config), maxConfig)
	if err == nil {
		err = verify(config, m.Config.Digest)
	}
	if err != nil {
		return nil, fmt.Errorf("config %s: %w", m.Config.Digest, err)
	}
	img, err := assemble(config, layers)
	if err != nil {
		return nil, err
	}
	img.Overlaybd, img.Layers = overlaybd, nil
	for i, d := range m.Layers {
		if !isAcceleration(d) {
			img.Layers = append(img.Layers, layers[i])
		}
	}
	return img, nil
}

// assemble joins a config to the layers that it describes.
func assemble(config []byte, layers []Layer) (*Image, error) {
	var file struct {
		oci.Platform
		Config struct {
			Env, Entrypoint, Cmd []string
			User, WorkingDir     string
		}
		RootFS oci.RootFS
	}
	if err := json.Unmarshal(config, &file); err != nil {
		return nil, fail(ErrInvalid, "its config is malformed: %s", clip(err.Error()))
	}
	if !runs(file.Platform) {
		return nil, wrongPlatform(platformName(file.Platform))
	}
	if len(file.RootFS.DiffIDs) != len(layers) {
		return nil, fail(ErrInvalid, "its manifest lists %d layers and its config %d", len(layers), len(file.RootFS.DiffIDs))
	}
	for i, id := range file.RootFS.DiffIDs {
		if err := validate(oci.Descriptor{Digest: id}); err != nil {
			return nil, err
		}
		layers[i].DiffID = id.String()
		if layers[i].Digest == "" {
			layers[i].Digest = id.String()
		}
	}
	c := file.Config
	return &Image{
		Digest: digest.FromBytes(config).String(),
		Config: Config{Env: environment(c.Env), User: c.User, Workdir: c.WorkingDir, Entrypoint: c.Entrypoint, Cmd: c.Cmd},
		Layers: layers,
	}, nil
}

// environment leaves out a name with no "=", which to Docker is not set.
func environment(pairs []string) map[string]string {
	env := make(map[string]string, len(pairs))
	for _, pair := range pairs {
		if name, value, ok := strings.Cut(pair, "="); ok && name != "" {
			env[name] = value
		}
	}
	return env
}

// validate makes a descriptor safe to put in a URL, a path and an error.
func validate(d oci.Descriptor) error {
	if d.Digest.Validate() != nil {
		return fail(ErrInvalid, "%q is not a digest", clip(d.Digest.String()))
	}
	if d.Size < 0 {
		return fail(ErrInvalid, "%s has a negative size", d.Digest)
	}
	return nil
}

var errMismatch = fail(ErrInvalid, "corrupt: the content does not match its digest")

func verify(data []byte, want digest.Digest) error {
	if want.Algorithm().FromBytes(data) != want {
		return errMismatch
	}
	return nil
}

func readObject(ctx context.Context, open opener, limit int64) ([]byte, error) {
	r, err := open(ctx)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return readAll(r, limit)
}

func readAll(r io.Reader, limit int64) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, limit+1))
	if int64(len(data)) > limit {
		return nil, tooLarge(limit)
	}
	return data, err
}

func tooLarge(limit int64) error {
	if limit >= 1<<20 {
		return fail(ErrInvalid, "too large: it holds more than %d MiB", limit>>20)
	}
	return fail(ErrInvalid, "too large: it holds more than %d bytes", limit)
}
