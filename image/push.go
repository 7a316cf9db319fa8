package image

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"

	"github.com/distribution/reference"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
)

// parallelPushes is how many layers of one image go at once.
const parallelPushes = 4

// Pushed describes an image that is now in a registry.
type Pushed struct {
	Image  string        `json:"image"`
	Digest string        `json:"digest"` // of its manifest
	Layers []PushedLayer `json:"layers"`
}

// PushedLayer is one of its blobs. Reused says that the registry had it already.
type PushedLayer struct {
	Digest string `json:"digest"`
	Size   int64  `json:"size"`
	Reused bool   `json:"reused"`
}

// CheckTarget reports why nothing could be pushed to ref, without asking anyone.
func CheckTarget(ref string, creds *Credentials) error {
	named, err := parseName(ref)
	if err != nil {
		return err
	}
	if _, pinned := named.(reference.Digested); pinned {
		return fail(ErrInvalid, "an image is pushed to a tag, and %s has a digest", named)
	}
	return creds.Check()
}

// Push stores an overlaybd image in the registry that ref names, never in a
// mirror. With nil creds it looks in Docker's credential files. The tag moves
// only once every layer is there.
func (r Registries) Push(ctx context.Context, ref string, creds *Credentials, config Config, layers []LayerFile) (Pushed, error) {
	if err := CheckTarget(ref, creds); err != nil {
		return Pushed{}, err
	}
	named, _ := parseName(ref) // checked above
	pushed := Pushed{Image: named.String()}
	t, err := r.target(ctx, named, creds, layers)
	if err == nil {
		pushed.Layers, err = t.putLayers(ctx, layers)
	}
	if err == nil {
		pushed.Digest, err = t.putImage(ctx, version(named), config, pushed.Layers)
	}
	if err != nil {
		return Pushed{}, fmt.Errorf("push %s: %w", named, err)
	}
	return pushed, nil
}

// target is a repository that is signed in to for writing.
type target struct {
	*repository
	registry string
}

func (r Registries) target(ctx context.Context, named reference.Named, creds *Credentials, layers []LayerFile) (target, error) {
	t := target{registry: registryName(reference.Domain(named))}
	at, mirrored, err := r.locate(named)
	if err != nil {
		return t, err
	}
	if mirrored {
		at = endpointOf(t.registry)
	}
	if t.repository, err = newRepository(ctx, at, named, creds); err != nil {
		return t, err
	}
	scopes := []string{t.name.Scope(transport.PushScope)}
	for _, l := range layers {
		if from := t.neighbour(l); from != "" {
			scopes = append(scopes, t.name.Repo(from).Scope(transport.PullScope))
		}
	}
	return t, t.connect(ctx, slices.Compact(scopes)...)
}

// neighbour is the repository of the same registry that has l, if there is one.
func (t target) neighbour(l LayerFile) string {
	named, err := parseName(l.Repository)
	if err != nil || registryName(reference.Domain(named)) != t.registry {
		return ""
	}
	return path.Join(t.at.prefix, reference.Path(named))
}

// options leave retries to us, who know how to word a failure.
func (t target) options(ctx context.Context) []remote.Option {
	return []remote.Option{
		remote.WithContext(ctx), remote.WithTransport(t.client.Transport),
		remote.WithRetryPredicate(func(error) bool { return false }),
	}
}

func (t target) putLayers(ctx context.Context, layers []LayerFile) ([]PushedLayer, error) {
	pushed := make([]PushedLayer, len(layers))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelPushes)
	for i, l := range layers {
		group.Go(func() (err error) {
			pushed[i], err = t.putLayer(ctx, l)
			return err
		})
	}
	return pushed, group.Wait()
}

func (t target) putLayer(ctx context.Context, l LayerFile) (PushedLayer, error) {
	blob, err := newOutgoing(ctx, l)
	if err != nil {
		return PushedLayer{}, err
	}
	for b := (backoff{peer: t.peer}); ; {
		if from := t.neighbour(l); from != "" {
			err = remote.WriteLayer(t.name, &remote.MountableLayer{Layer: blob, Reference: t.name.Repo(from).Digest(blob.digest.String())}, t.options(ctx)...)
		} else {
			err = remote.WriteLayer(t.name, blob, t.options(ctx)...)
		}
		if err == nil {
			return PushedLayer{Digest: blob.digest.String(), Size: blob.size, Reused: !blob.opened.Load()}, nil
		}
		if own := blob.failure.Load(); own != nil { // not the registry's fault
			return PushedLayer{}, *own
		}
		if err := b.wait(ctx, err); err != nil {
			return PushedLayer{}, err
		}
	}
}

// putImage stores the config and then the manifest, whose digest it returns.
func (t target) putImage(ctx context.Context, tag string, c Config, layers []PushedLayer) (string, error) {
	image := oci.Image{
		Platform: oci.Platform{OS: "linux", Architecture: "amd64"},
		Config:   oci.ImageConfig{User: c.User, WorkingDir: c.Workdir, Entrypoint: c.Entrypoint, Cmd: c.Cmd},
		RootFS:   oci.RootFS{Type: "layers"},
	}
	for _, name := range slices.Sorted(maps.Keys(c.Env)) {
		image.Config.Env = append(image.Config.Env, name+"="+c.Env[name])
	}
	m := oci.Manifest{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: oci.MediaTypeImageManifest}
	for _, l := range layers {
		image.RootFS.DiffIDs = append(image.RootFS.DiffIDs, digest.Digest(l.Digest))
		m.Layers = append(m.Layers, oci.Descriptor{
			MediaType: oci.MediaTypeImageLayer, Digest: digest.Digest(l.Digest), Size: l.Size,
			Annotations: map[string]string{
				annotationDigest: l.Digest, annotationSize: strconv.FormatInt(l.Size, 10),
				annotationVersion: overlaybdVersion, annotationFilesystem: filesystem,
			},
		})
	}
	config, err := json.Marshal(image)
	if err != nil {
		return "", err
	}
	m.Config = oci.Descriptor{MediaType: oci.MediaTypeImageConfig, Digest: digest.FromBytes(config), Size: int64(len(config))}
	data, err := json.Marshal(m)
	if err != nil {
		return "", err
	}
	return digest.FromBytes(data).String(), t.retry(ctx, func(ctx context.Context) error {
		if err := remote.WriteLayer(t.name, static.NewLayer(config, types.OCIConfigJSON), t.options(ctx)...); err != nil {
			return err
		}
		return remote.Put(t.name.Tag(tag), rawManifest(data), t.options(ctx)...)
	})
}

type rawManifest []byte

func (m rawManifest) RawManifest() ([]byte, error)      { return m, nil }
func (rawManifest) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }
