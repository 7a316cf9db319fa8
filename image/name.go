package image

import (
	_ "crypto/sha256" // a digest is valid only if its hash is linked in
	_ "crypto/sha512"
	"strings"

	"github.com/distribution/reference"
)

const dockerHub = "docker.io"

// Canonical gives an image's full name: "ubuntu" is
// "docker.io/library/ubuntu:latest". A digest is kept.
func Canonical(ref string) (string, error) {
	named, err := parseName(ref)
	if err != nil {
		return "", err
	}
	return named.String(), nil
}

func parseName(ref string) (reference.Named, error) {
	named, err := reference.ParseNormalizedNamed(ref)
	if err == nil {
		return reference.TagNameOnly(named), nil
	}
	why := "want [HOST/]NAME[:TAG][@sha256:DIGEST]"
	switch at := strings.LastIndex(ref, "@"); {
	case at >= 0 && (!strings.HasPrefix(ref[at:], "@sha") || strings.Count(ref, "@") > 1 || strings.Contains(ref[at:], "/")):
		ref = "…" + ref[at:] // what came before may be a password
	case strings.Contains(ref, "://"):
		why = "leave out the scheme"
	case strings.Contains(err.Error(), "lowercase"):
		why = "it must be in lower case"
	}
	return nil, fail(ErrInvalid, "%q is not an image name: %s", clip(ref), why)
}

// version is what a registry is asked for: the digest if there is one, or else the tag.
func version(named reference.Named) string {
	if pinned, ok := named.(reference.Digested); ok {
		return pinned.Digest().String()
	}
	return named.(reference.Tagged).Tag()
}
