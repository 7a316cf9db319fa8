package image

import (
	"strings"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// An overlaybd layer has a tar's media type. Only these annotations tell it from one.
const (
	overlaybdPrefix = "containerd.io/snapshot/overlaybd/"

	annotationDigest       = overlaybdPrefix + "blob-digest"
	annotationSize         = overlaybdPrefix + "blob-size"
	annotationVersion      = overlaybdPrefix + "version"
	annotationFilesystem   = overlaybdPrefix + "blob-fs-type"
	annotationAcceleration = overlaybdPrefix + "acceleration-layer"

	overlaybdVersion = "0.1.0"
	filesystem       = "ext4"
)

// unsupported is the refusal of an image whose layers would pass for tars but for their annotations.
type unsupported struct{ error }

func (u unsupported) Unwrap() error { return u.error }

// isOverlaybd reports whether the layers make a disk, and refuses those that make one we cannot run.
func isOverlaybd(layers []oci.Descriptor) (bool, error) {
	var blocks, tars int
	for _, d := range layers {
		switch fs := d.Annotations[annotationFilesystem]; {
		case isAcceleration(d):
		case isTurbo(d):
			return false, unsupported{fail(ErrInvalid, "it is a turbo-OCI image, which aenv does not read: use the image that it was made from")}
		case isNydus(d):
			return false, unsupported{fail(ErrInvalid, "it is a Nydus image, which aenv does not read: use the image that it was made from")}
		case d.Annotations[annotationDigest] == "" || d.Annotations[annotationSize] == "":
			tars++
		case fs != "" && fs != filesystem:
			return false, unsupported{fail(ErrInvalid, "its overlaybd layers hold %q, and aenv runs only %s", clip(fs), filesystem)}
		default:
			blocks++
		}
	}
	if blocks > 0 && tars > 0 {
		return false, unsupported{fail(ErrInvalid, "it mixes overlaybd layers (%d) with tar layers (%d): convert it whole", blocks, tars)}
	}
	return blocks > 0, nil
}

// isAcceleration knows a layer that holds a trace to prefetch by, and nothing of the disk.
func isAcceleration(d oci.Descriptor) bool { return d.Annotations[annotationAcceleration] == "yes" }

// isTurbo knows a layer that has overlaybd's annotations but is only an index of another image's tar.
func isTurbo(d oci.Descriptor) bool {
	version := d.Annotations[annotationVersion]
	return d.Annotations[overlaybdPrefix+"turbo-oci/target-digest"] != "" || strings.Contains(version, "turbo") ||
		d.Annotations[overlaybdPrefix+"fastoci/target-digest"] != "" || strings.Contains(version, "fastoci")
}

// isNydus knows the index of another format that loads on demand, whose blobs also pass for tars.
func isNydus(d oci.Descriptor) bool {
	return d.Annotations["containerd.io/snapshot/nydus-bootstrap"] != ""
}
