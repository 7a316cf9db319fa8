package image

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"agentenv/internal/text"
)

const (
	dockerList = "manifest.json"
	ociList    = "index.json"
)

// catalog is an archive's lists of its images. Old versions of Docker write the
// first, OCI tools the second, and Docker 25 and later both.
type catalog struct {
	saved []savedImage
	index []oci.Descriptor
}

// savedImage names its parts by their paths in the archive.
type savedImage struct {
	Config           string
	RepoTags, Layers []string
}

func (c *catalog) read(name string, r io.Reader) error {
	data, err := readAll(r, maxManifest)
	if err != nil && !errors.Is(err, ErrInvalid) {
		err = damaged(err)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	data = []byte(text.Decode(data))
	if name == dockerList {
		err = json.Unmarshal(data, &c.saved)
	} else {
		var index manifest
		err = json.Unmarshal(data, &index)
		c.index = slices.DeleteFunc(index.Manifests, isAttachment)
	}
	if err != nil {
		return fail(ErrInvalid, "%s is malformed: %s", name, clip(err.Error()))
	}
	return nil
}

func (c *catalog) check() error {
	if len(c.saved) == 0 && len(c.index) == 0 {
		return fail(ErrInvalid, "no %s or %s lists an image: the archive is cut off, or is not from docker save or an OCI layout", dockerList, ociList)
	}
	return nil
}

func (c *catalog) names() []string {
	var names []string
	add := func(name string) {
		if name != "" && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	for _, saved := range c.saved {
		for _, name := range saved.RepoTags {
			add(name)
		}
	}
	if len(names) == 0 {
		for _, d := range c.index {
			add(layoutName(d))
		}
	}
	return names
}

func layoutName(d oci.Descriptor) string {
	return cmp.Or(d.Annotations["io.containerd.image.name"], d.Annotations[oci.AnnotationRefName])
}

// find goes by Docker's list first, as docker load does. That has one platform
// of each image, and the index may have more. Only the index has annotations.
func (a *archive) find(ctx context.Context, name string) (*Image, error) {
	if len(a.saved) == 0 {
		return a.findInIndex(ctx, name)
	}
	img, err := a.findSaved(ctx, name)
	if len(a.index) == 0 || err != nil && !errors.Is(err, ErrNotFound) {
		return img, err
	}
	switch indexed, why := a.findInIndex(ctx, name); {
	case errors.As(why, new(unsupported)):
		return nil, why
	case why == nil && (img == nil || indexed.Digest == img.Digest && indexed.Overlaybd):
		return indexed, nil
	}
	return img, err
}

func (a *archive) findSaved(ctx context.Context, name string) (*Image, error) {
	found := filter(a.saved, func(s savedImage) bool {
		return slices.ContainsFunc(s.RepoTags, func(tag string) bool { return sameName(tag, name) })
	})
	if len(found) > 0 {
		return a.openSaved(ctx, found[0])
	}
	if allSame(a.saved, func(s savedImage) string { return s.Config }) {
		return a.openSaved(ctx, a.saved[0])
	}
	return nil, a.noSuchName()
}

func (a *archive) openSaved(ctx context.Context, saved savedImage) (*Image, error) {
	config, err := readObject(ctx, a.member(saved.Config), maxConfig)
	if want := digestInName(saved.Config); err == nil && want != "" {
		err = verify(config, want)
	}
	if err != nil {
		return nil, fmt.Errorf("config %s: %w", clip(saved.Config), err)
	}
	layers := make([]Layer, len(saved.Layers))
	for i, name := range saved.Layers {
		m, ok := a.lookup(name)
		if !ok {
			return nil, fmt.Errorf("layer %s: %w", clip(name), errMissing)
		}
		layers[i] = Layer{Size: m.size, open: a.member(name)}
		if strings.HasPrefix(name, "blobs/sha256/") { // elsewhere, tools differ on what a name is the hash of
			layers[i].stored = digestInName(name)
			layers[i].Digest = layers[i].stored.String()
		}
	}
	return assemble(config, layers)
}

// digestInName is empty if the file is not named after a SHA-256.
func digestInName(name string) digest.Digest {
	hex := strings.TrimPrefix(strings.TrimSuffix(path.Base(name), ".json"), "sha256:")
	if d := digest.NewDigestFromEncoded(digest.SHA256, hex); d.Validate() == nil {
		return d
	}
	return ""
}

func (a *archive) findInIndex(ctx context.Context, name string) (*Image, error) {
	found := filter(a.index, func(d oci.Descriptor) bool { return sameName(layoutName(d), name) })
	if named, err := parseName(name); len(found) == 0 && err == nil {
		found = filter(a.index, func(d oci.Descriptor) bool {
			return layoutName(d) == version(named) || d.Digest.String() == version(named)
		})
	}
	if len(found) == 0 && isOneImage(a.index) {
		found = a.index
	}
	if len(found) == 0 {
		return nil, a.noSuchName()
	}
	chosen, err := choosePlatform(found)
	if err != nil {
		return nil, err
	}
	data, err := readManifest(ctx, a, chosen)
	if err != nil {
		return nil, err
	}
	return resolve(ctx, a, data)
}

// isOneImage is true of one manifest with many names, and of one name with many platforms.
func isOneImage(entries []oci.Descriptor) bool {
	if allSame(entries, func(d oci.Descriptor) string { return d.Digest.String() }) {
		return true
	}
	platforms := map[string]bool{}
	for _, d := range entries {
		if d.Platform != nil {
			platforms[platformName(*d.Platform)] = true
		}
	}
	return len(platforms) == len(entries) && allSame(entries, layoutName)
}

func (c *catalog) noSuchName() error {
	names := c.names()
	if len(names) == 0 {
		return fail(ErrNotFound, "the archive holds several images, and none has a name")
	}
	return fail(ErrNotFound, "the archive holds several images: name one of %s", clip(strings.Join(names, ", ")))
}

func sameName(a, b string) bool {
	fullA, errA := Canonical(a)
	fullB, errB := Canonical(b)
	return a != "" && a == b || errA == nil && errB == nil && fullA == fullB
}

func filter[T any](all []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(v T) bool { return !keep(v) })
}

func allSame[T any](all []T, key func(T) string) bool {
	return !slices.ContainsFunc(all, func(v T) bool { return key(v) != key(all[0]) })
}
