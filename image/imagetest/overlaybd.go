package imagetest

import (
	"maps"
	"strconv"

	"github.com/opencontainers/go-digest"
)

const overlaybdPrefix = "containerd.io/snapshot/overlaybd/"

// Blob is a layer that is stored as it is given.
type Blob struct {
	Data        []byte
	Annotations map[string]string
}

// Overlaybd annotates a layer file as overlaybd's converter does.
func Overlaybd(file []byte) Blob {
	return Blob{Data: file}.
		With("blob-digest", digest.FromBytes(file).String()).With("blob-size", strconv.Itoa(len(file))).With("version", "0.1.0")
}

// With adds one of overlaybd's annotations, named without their prefix.
func (b Blob) With(name, value string) Blob {
	annotations := map[string]string{}
	maps.Copy(annotations, b.Annotations)
	annotations[overlaybdPrefix+name] = value
	return Blob{b.Data, annotations}
}

// Disk is an image of overlaybd layers, lowest first.
func Disk(layers ...Blob) Image { return Image{Blobs: layers} }
