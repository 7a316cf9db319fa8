package guest

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"

	"agentenv/host/internal/run"
)

// compress packs data with the options of the kernel's build.
func compress(t *testing.T, format string, data []byte) []byte {
	t.Helper()
	var out bytes.Buffer
	var w io.WriteCloser
	switch format {
	case "xz":
		needPrograms(t, "xz")
		return must(run.Cmd{Stdin: bytes.NewReader(data)}.Output(t.Context(), "xz", "--check=crc32", "--x86", "--lzma2=preset=0"))
	case "zstd":
		w = must(zstd.NewWriter(&out, zstd.WithWindowSize(128<<20)))
	case "gzip":
		w = gzip.NewWriter(&out)
	case "lz4":
		legacy := lz4.NewWriter(&out)
		check(t, legacy.Apply(lz4.LegacyOption(true)))
		w = legacy
	}
	must(w.Write(data))
	check(t, w.Close())
	return out.Bytes()
}

func bzImage(t *testing.T, format string, vmlinux []byte) []byte {
	const setupSectors, stub = 3, 100
	le := binary.LittleEndian
	payload := compress(t, format, vmlinux)
	if format != "gzip" {
		payload = le.AppendUint32(payload, uint32(len(vmlinux)))
	}
	image := make([]byte, (1+setupSectors)*512+stub)
	image[0x1f1] = setupSectors
	copy(image[0x202:], "HdrS\x0f\x02")
	le.PutUint32(image[0x248:], stub)
	le.PutUint32(image[0x24c:], uint32(len(payload)))
	return append(append(image, payload...), "decompressor and signature"...)
}

// sampleKernel spans two blocks of lz4's legacy format.
func sampleKernel() []byte {
	page := make([]byte, 4096)
	must(rand.NewChaCha8([32]byte{}).Read(page))
	return append([]byte("\x7fELF"), bytes.Repeat(page, 2100)...)
}

func TestExtractELF(t *testing.T) {
	want := sampleKernel()
	for _, format := range []string{"zstd", "xz", "gzip", "lz4"} {
		t.Run(format, func(t *testing.T) {
			got, err := extractELF(t.Context(), bzImage(t, format, want))
			if err != nil || !bytes.Equal(got, want) {
				t.Errorf("got %d bytes and %v, want %d bytes", len(got), err, len(want))
			}
		})
	}
}

func TestExtractELFRefuses(t *testing.T) {
	good := bzImage(t, "zstd", sampleKernel()[:8192])
	changed := func(at int) []byte {
		image := bytes.Clone(good)
		image[at] ^= 2
		return image
	}
	for want, image := range map[string][]byte{
		"not a bzImage":     []byte("short"),
		"too old":           changed(0x207),
		"cut short":         good[:len(good)-100],
		"is none of":        changed(4*512 + 100),
		"unpack the kernel": changed(4*512 + 1000),
		"bytes, not":        changed(len(good) - len("decompressor and signature") - 4),
		"not an ELF":        bzImage(t, "gzip", []byte("something else")),
	} {
		if _, err := extractELF(t.Context(), image); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
