package cache

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"testing"

	"agentenv/layer"
)

// upstreamLayer reads a layer that overlaybd's own tools wrote. They are not part of this repository.
func upstreamLayer(t *testing.T, name string) []byte {
	file, err := os.ReadFile("../../../shared/overlaybd/" + name)
	if errors.Is(err, fs.ErrNotExist) {
		t.Skipf("the upstream layer %s is not present", name)
	}
	must(t, err)
	if !strings.HasSuffix(name, ".tar.gz") {
		return file
	}
	unzipped, err := gzip.NewReader(bytes.NewReader(file))
	must(t, err)
	archive := tar.NewReader(unzipped)
	_, err = archive.Next()
	must(t, err)
	file, err = io.ReadAll(archive)
	must(t, err)
	return file
}

func TestUpstreamLayers(t *testing.T) {
	for name, want := range map[string]struct{ firstMiB, mapped string }{
		"hello-world.obd": {
			"f1812ab378ea5eefc2eb8fab2a7a46f66d97d3ddc25144d0d7e937946373a166",
			"638252d7723b6261f654bf3d28bfacbd24cded56ef7d273d67c2bed2c7c96d2e",
		},
		"ext4_64.tar.gz": {
			"7afc8295bdfac4e6189e2a10850384e91391d02e0e6d4931e1f7f09f9d54420b",
			"2dad44d0102924bae3ae56c6d426ecada6ffa5abe476eebc77ccd1741970cc27",
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir, object := t.TempDir(), serving(name, upstreamLayer(t, name))
			expect := func(r reader, want string, extents ...layer.Extent) {
				h, buf := sha256.New(), make([]byte, 1<<20)
				for _, e := range extents {
					if !e.Zero {
						_, err := io.CopyBuffer(h, io.NewSectionReader(r.Stack, e.Offset, e.Length), buf)
						must(t, err)
					}
				}
				if got := fmt.Sprintf("%x", h.Sum(nil)); got != want || !r.opened.Checked {
					t.Errorf("it hashes to %s, want %s; checked: %v", got, want, r.opened.Checked)
				}
				r.settle()
			}
			c := newCache(t, dir, 16<<20)
			expect(open(t, c, object), want.firstMiB, layer.Extent{Length: 1 << 20})
			must(t, c.Close())

			c = newCache(t, dir, 16<<20)
			r := open(t, c, object)
			if expect(r, want.firstMiB, layer.Extent{Length: 1 << 20}); c.Stats().Misses != 0 {
				t.Errorf("after a restart: %+v", c.Stats())
			}
			if !testing.Short() {
				expect(r, want.mapped, r.Extents()...)
			}
		})
	}
}
