package image

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"
	"strings"

	"github.com/distribution/reference"
	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/types"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// Registries says where images are fetched from. The zero value asks the
// registry in each name.
type Registries struct {
	// Mirrors maps a registry to the host that is asked in its place, as
	// ParseMirrors gives them. The registry itself is then never asked.
	Mirrors map[string]string
}

// Open fetches an image's manifest and config, and none of its layers. With nil
// creds it looks in Docker's credential files. A mirror gets only what those
// files hold for the mirror's own host.
func (r Registries) Open(ctx context.Context, ref string, creds *Credentials) (*Image, error) {
	named, err := parseName(ref)
	if err != nil {
		return nil, err
	}
	img, err := r.open(ctx, named, creds)
	if err != nil {
		return nil, fmt.Errorf("image %s: %w", named, err)
	}
	img.Repository = named.Name()
	return img, nil
}

// locate says where an image is fetched from, and whether that is another host
// than its registry. A registry is its own mirror to allow plain HTTP.
func (r Registries) locate(named reference.Named) (at endpoint, mirrored bool, err error) {
	registry := registryName(reference.Domain(named))
	mirror, ok := r.Mirrors[registry]
	if !ok {
		return endpointOf(registry), false, nil
	}
	if at, err = parseMirror(mirror); err != nil {
		return at, false, fmt.Errorf("its mirror: %w", err)
	}
	return at, registryName(at.host) != registry, nil
}

func (r Registries) open(ctx context.Context, named reference.Named, creds *Credentials) (*Image, error) {
	if err := creds.Check(); err != nil {
		return nil, err
	}
	at, mirrored, err := r.locate(named)
	if err != nil {
		return nil, err
	}
	if mirrored {
		creds = nil
	}
	repo, err := newRepository(ctx, at, named, creds)
	if err == nil {
		err = repo.connect(ctx, repo.name.Scope(transport.PullScope))
	}
	if err != nil {
		return nil, err
	}
	data, err := repo.fetchManifest(ctx, version(named))
	if pinned, ok := named.(reference.Digested); ok && err == nil {
		err = verify(data, pinned.Digest())
	}
	if err != nil {
		return nil, err
	}
	return resolve(ctx, repo, data)
}

// repository is a store in a registry. It never changes once connected.
type repository struct {
	peer
	at     endpoint
	name   name.Repository
	auth   authn.Authenticator
	url    string
	client *http.Client
}

// newRepository asks the registry nothing. With nil creds it looks in Docker's credential files.
func newRepository(ctx context.Context, at endpoint, named reference.Named, creds *Credentials) (*repository, error) {
	registry, err := name.NewRegistry(at.host)
	if err != nil {
		return nil, fail(ErrInvalid, "%q is not a registry's host", at.host)
	}
	if creds == nil {
		if creds, err = storedCredentials(ctx, registryName(at.host)); err != nil {
			return nil, err
		}
	}
	auth, err := creds.authenticator(ctx)
	if err != nil {
		return nil, err
	}
	repoPath := path.Join(at.prefix, reference.Path(named))
	return &repository{
		peer: peer{host: at.host, anonymous: auth == authn.Anonymous},
		at:   at, name: registry.Repo(repoPath), auth: auth,
		url: at.scheme + "://" + at.host + "/v2/" + repoPath,
	}, nil
}

func (r *repository) connect(ctx context.Context, scopes ...string) error {
	err := r.retry(ctx, func(ctx context.Context) error { return r.signIn(ctx, scopes...) })
	r.reached = true
	return err
}

// signIn learns how the registry wants to be authenticated to, and does so.
func (r *repository) signIn(ctx context.Context, scopes ...string) error {
	signed, err := transport.NewWithContext(ctx, r.name.Registry, r.auth, guarded{r.at}, scopes)
	r.client = &http.Client{Transport: signed}
	return err
}

var manifestTypes = strings.Join([]string{
	string(types.OCIImageIndex), string(types.OCIManifestSchema1),
	string(types.DockerManifestList), string(types.DockerManifestSchema2),
}, ", ")

func (r *repository) manifest(ctx context.Context, d oci.Descriptor) ([]byte, error) {
	return r.fetchManifest(ctx, d.Digest.String())
}

func (r *repository) fetchManifest(ctx context.Context, version string) (data []byte, _ error) {
	err := r.retry(ctx, func(ctx context.Context) error {
		resp, err := r.get(ctx, r.url+"/manifests/"+version, http.Header{"Accept": {manifestTypes}})
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if data, err = readAll(resp.Body, maxManifest); errors.Is(err, ErrInvalid) {
			return fail(ErrInvalid, "the manifest is %v", err)
		}
		return err
	})
	return data, err
}

// get returns only a response with content.
func (r *repository) get(ctx context.Context, url string, header http.Header) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, fail(ErrInvalid, "%s is not a URL", r.url)
	}
	req.Header = header
	resp, err := r.client.Do(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode != http.StatusOK && resp.StatusCode != http.StatusPartialContent {
		resp.Body.Close()
		return nil, statusOf(resp)
	}
	return resp, nil
}
