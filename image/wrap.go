package image

import (
	"archive/tar"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"strings"
)

// Wrap writes what `docker save` would of an image whose only layer is the plain tar at path.
func Wrap(w io.Writer, name, path string) error {
	layer, err := os.Open(path)
	if err != nil {
		return err
	}
	defer layer.Close()
	sum := sha256.New()
	size, err := io.Copy(sum, layer)
	if err != nil {
		return err
	}
	manifest := fmt.Sprintf(`[{"Config":"config.json","RepoTags":["%s:latest"],"Layers":["layer.tar"]}]`, name)
	config := fmt.Sprintf(`{"os":"linux","architecture":"amd64","rootfs":{"type":"layers","diff_ids":["sha256:%x"]}}`, sum.Sum(nil))
	archive := tar.NewWriter(w)
	for _, file := range []struct {
		name string
		size int64
		io.ReaderAt
	}{
		{"manifest.json", int64(len(manifest)), strings.NewReader(manifest)},
		{"config.json", int64(len(config)), strings.NewReader(config)},
		{"layer.tar", size, layer},
	} {
		if err := archive.WriteHeader(&tar.Header{Name: file.name, Mode: 0o644, Size: file.size}); err != nil {
			return err
		}
		if _, err := io.CopyBuffer(archive, io.NewSectionReader(file, 0, file.size), make([]byte, 1<<20)); err != nil {
			return err
		}
	}
	return archive.Close()
}
