package layer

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
	"path/filepath"
	"strings"
	"testing"
)

// upstreamDir holds layers written by overlaybd's own tools. They are not part of this repository.
const upstreamDir = "../../shared/overlaybd"

func upstreamLayer(t *testing.T, name string) []byte {
	file, err := os.ReadFile(filepath.Join(upstreamDir, name))
	if errors.Is(err, fs.ErrNotExist) {
		t.Skipf("the upstream layer %s is not present", name)
	}
	check(err)
	if !strings.HasSuffix(name, ".tar.gz") {
		return file
	}
	archive := tar.NewReader(must(gzip.NewReader(bytes.NewReader(file))))
	must(archive.Next())
	return must(io.ReadAll(archive))
}

// digest hashes the extents of l that store data.
func digest(l Layer, extents ...Extent) string {
	h, buf := sha256.New(), make([]byte, 1<<20)
	for _, e := range extents {
		if !e.Zero {
			must(io.CopyBuffer(h, io.NewSectionReader(l, e.Offset, e.Length), buf))
		}
	}
	return fmt.Sprintf("%x", h.Sum(nil))
}

func TestUpstreamLayers(t *testing.T) {
	for name, want := range map[string]struct{ firstMiB, first256MiB, mapped string }{
		"hello-world.obd": {
			"f1812ab378ea5eefc2eb8fab2a7a46f66d97d3ddc25144d0d7e937946373a166",
			"f5e843190dc2ead9e46dcaa5fd7a34ed82fb0ad30147fb0330033624fcd65df1",
			"638252d7723b6261f654bf3d28bfacbd24cded56ef7d273d67c2bed2c7c96d2e",
		},
		"ext4_64.tar.gz": {
			"7afc8295bdfac4e6189e2a10850384e91391d02e0e6d4931e1f7f09f9d54420b",
			"1d2061503d67d530d11615ca84469d95ce9fccd97c88308f49c05086e017919a",
			"2dad44d0102924bae3ae56c6d426ecada6ffa5abe476eebc77ccd1741970cc27",
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := must(openBytes(upstreamLayer(t, name)))
			expect := func(what, got, want string) {
				if got != want {
					t.Errorf("%s hashes to %s, want %s", what, got, want)
				}
			}
			if l.Size() != 64<<30 {
				t.Errorf("size is %d", l.Size())
			}
			expect("the first MiB", digest(l, Extent{Length: 1 << 20}), want.firstMiB)
			if testing.Short() {
				return
			}
			expect("the first 256 MiB", digest(l, Extent{Length: 256 << 20}), want.first256MiB)
			expect("what is mapped", digest(l, l.Extents()...), want.mapped)
			expect("the repacked layer", digest(must(openBytes(packed(t, l))), l.Extents()...), want.mapped)
		})
	}
}

func TestTrailersEncodeAsUpstreamDoes(t *testing.T) {
	file := upstreamLayer(t, "hello-world.obd")
	payload := must(tarPayload(bytes.NewReader(file), int64(len(file))))
	at := payload.Size() - zFrameSize
	if !bytes.Equal(must(readZFrame(payload, at, "trailer")).encode(), read(payload, at, zFrameSize)) {
		t.Error("the ZFile trailer differs")
	}
	z := must(openZFile(payload, payload.Size()))
	theirs := read(z, z.size-lsmtFrameSize, lsmtFrameSize)
	copy(theirs[lsmtAtUUID:], noUUID)
	const records = 768
	if !bytes.Equal(lsmtFrame(flagData|flagSealed, z.size-lsmtFrameSize-records*recordSize, records, 64<<30), theirs) {
		t.Error("the LSMT trailer differs")
	}
}
