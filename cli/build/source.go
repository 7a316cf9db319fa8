package build

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"agentenv/cli/build/bundle"
	"agentenv/image"
)

// source is an image, in a registry unless it has a path.
type source struct {
	name string // canonical
	path string
}

// A file that happens to be called ubuntu must not stand in for the image.
var looksLikePath = regexp.MustCompile(`^[./]|^[^:]*\.(tar|tgz|tar\.\w+)$`)

// findSource takes the name of an image, or a path that starts at dir. An archive's
// image is called as, which may be empty if the archive has one image, with a name.
func findSource(text, dir, as string) (s source, err error) {
	path := text
	if !filepath.IsAbs(path) {
		path = filepath.Join(dir, path)
	}
	if _, err := os.Stat(filepath.Join(path, "oci-layout")); err != nil && !looksLikePath.MatchString(text) {
		if as != "" {
			return s, fmt.Errorf("--as names the image of an archive, and %s is not a path: start one with ./", text)
		}
		s.name, err = image.Canonical(text)
		return s, err
	}
	if info, err := os.Stat(path); err != nil {
		return s, err
	} else if !info.IsDir() && !info.Mode().IsRegular() {
		return s, fmt.Errorf("%s is not a file: an archive is read more than once, so save it first", path)
	}
	names, err := image.ArchiveNames(path)
	switch {
	case err != nil:
		return s, err
	case as != "":
	case len(names) == 0 || len(names) == 1 && !strings.ContainsAny(names[0], ":/"): // a layout may give only a tag
		return s, fmt.Errorf("%s does not name its image: pull it with --as IMAGE", path)
	case len(names) > 1:
		return s, fmt.Errorf("%s holds %s: pull one with --as IMAGE", path, strings.Join(names, ", "))
	default:
		as = names[0]
	}
	s.path = path
	s.name, err = image.Canonical(as)
	return s, err
}

// parcel hashes an archive, or the tar that a layout would make.
func (s source) parcel(ctx context.Context) (p parcel, err error) {
	p.label = s.path
	info, err := os.Stat(s.path)
	if err != nil {
		return p, err
	}
	if info.IsDir() {
		layout, err := bundle.Open(s.path)
		if err != nil {
			return p, err
		}
		files, err := layout.Select(ctx, bundle.Selection{Sources: []string{"."}})
		if err != nil {
			return p, err
		}
		return parcel{p.label, files.Hash, files.Size, files.WriteTar}, nil
	}
	if p.hash, err = copyFile(ctx, io.Discard, s.path); err != nil {
		return p, err
	}
	p.size, p.write = info.Size(), func(ctx context.Context, w, progress io.Writer) error {
		hash, err := copyFile(ctx, io.MultiWriter(w, progress), s.path)
		if err == nil && hash != p.hash {
			err = fmt.Errorf("%s: %w", s.path, bundle.ErrChanged)
		}
		return err
	}
	return p, nil
}

// copyFile returns the hash of what it copied.
func copyFile(ctx context.Context, w io.Writer, path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	defer context.AfterFunc(ctx, func() { f.Close() })()
	sum := sha256.New()
	_, err = io.Copy(io.MultiWriter(sum, w), f)
	return hex.EncodeToString(sum.Sum(nil)), err
}
