// Package image reads container images from registries and archives, and pushes
// overlaybd images. It hands out each layer as a stream, and never unpacks one.
//
// Invariants:
//   - Whatever has a digest is checked against it. A layer's stream ends in
//     io.EOF only if it was whole, so act on its bytes for good only after that.
//     The exception is a range of a Blob, which its reader must check.
//   - Memory does not grow with the size of a layer or an archive.
//   - A registry's credentials go to that registry and to the token service
//     that it names, and into no error.
package image

import (
	"context"
	"errors"
	"fmt"
	"io"

	"agentenv/internal/text"
)

// The kinds of failure that are the caller's to mend. Match them with errors.Is.
var (
	// ErrNotFound means that there is no such image, tag or platform.
	ErrNotFound = errors.New("image not found")
	// ErrDenied means that credentials are missing or were refused.
	ErrDenied = errors.New("access to the image denied")
	// ErrInvalid means a bad name, or content that is corrupt, cut off or too large.
	ErrInvalid = errors.New("invalid image")
	// ErrRegistry means that a registry could not be reached, or went on failing.
	ErrRegistry = errors.New("the registry failed")
)

// Image is an image for linux/amd64.
type Image struct {
	Digest string // of the config, which Docker shows as the image's ID
	Config Config
	Layers []Layer // lowest first
	// Overlaybd says that the layers are those of an ext4 disk, and not tars of files.
	Overlaybd bool
	// Repository is its name with no tag or digest. It is empty for an archive's.
	Repository string

	source io.Closer
}

// Config is what an image says about the processes that run in it.
type Config struct {
	Env             map[string]string
	User, Workdir   string
	Entrypoint, Cmd []string
}

// Close releases the image's source. Close its layers' streams first.
func (i *Image) Close() error {
	if i.source == nil {
		return nil
	}
	return i.source.Close()
}

// opener streams one stored object.
type opener func(context.Context) (io.ReadCloser, error)

// failure is an error of one of those kinds, whose words it does not repeat.
type failure struct {
	kind error
	text string
}

func (f *failure) Error() string { return f.text }
func (f *failure) Unwrap() error { return f.kind }

func fail(kind error, format string, args ...any) error {
	return &failure{kind, fmt.Sprintf(format, args...)}
}

// clip keeps someone else's text from swamping an error.
func clip(s string) string { return text.Shorten(s, 200) }
