package guest

import (
	"bytes"
	"compress/gzip"
	"context"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"

	"agentenv/host/internal/run"
)

// Offsets in the setup header of the Linux x86 boot protocol.
const (
	setupSectorsAt  = 0x1f1
	headerMagicAt   = 0x202
	protocolAt      = 0x206
	payloadOffsetAt = 0x248
	payloadLengthAt = 0x24c
	headerEnd       = 0x250

	firstPayloadProtocol = 0x0208
	sectorSize           = 512
)

const (
	gzipMagic      = "\x1f\x8b"
	zstdMagic      = "\x28\xb5\x2f\xfd"
	xzMagic        = "\xfd7zXZ\x00"
	lz4LegacyMagic = "\x02\x21\x4c\x18"
)

// extractELF returns the vmlinux inside a bzImage.
func extractELF(ctx context.Context, image []byte) ([]byte, error) {
	payload, err := findPayload(image)
	if err != nil {
		return nil, err
	}
	// The payload ends with its unpacked size, which only gzip counts as its own.
	size := binary.LittleEndian.Uint32(payload[len(payload)-4:])
	if !hasMagic(payload, gzipMagic) {
		payload = payload[:len(payload)-4]
	}
	vmlinux, err := decompress(ctx, payload)
	switch {
	case err != nil:
		return nil, fmt.Errorf("unpack the kernel: %w", err)
	case len(vmlinux) != int(size):
		return nil, fmt.Errorf("the kernel unpacks to %d bytes, not %d", len(vmlinux), size)
	case !hasMagic(vmlinux, elf.ELFMAG):
		return nil, errors.New("the unpacked kernel is not an ELF file")
	}
	return vmlinux, nil
}

func findPayload(image []byte) ([]byte, error) {
	le := binary.LittleEndian
	if len(image) < headerEnd || !hasMagic(image[headerMagicAt:], "HdrS") {
		return nil, errors.New("not a bzImage")
	}
	if le.Uint16(image[protocolAt:]) < firstPayloadProtocol {
		return nil, errors.New("the bzImage is too old to say where its kernel is")
	}
	setup := int(image[setupSectorsAt])
	if setup == 0 {
		setup = 4
	}
	start := (1+setup)*sectorSize + int(le.Uint32(image[payloadOffsetAt:]))
	end := start + int(le.Uint32(image[payloadLengthAt:]))
	if end > len(image) || end-start < 4 {
		return nil, errors.New("the bzImage is cut short")
	}
	return image[start:end], nil
}

// decompress unpacks a kernel or a module, in the format that it starts with.
func decompress(ctx context.Context, data []byte) ([]byte, error) {
	packed := bytes.NewReader(data)
	switch {
	case hasMagic(data, zstdMagic):
		r, err := zstd.NewReader(packed, zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, err
		}
		defer r.Close()
		return io.ReadAll(r)
	case hasMagic(data, xzMagic):
		// Kernels use the x86 branch filter, which Go's xz library lacks.
		return run.Cmd{Stdin: packed}.Output(ctx, "xz", "--decompress")
	case hasMagic(data, gzipMagic):
		r, err := gzip.NewReader(packed)
		if err != nil {
			return nil, err
		}
		return io.ReadAll(r)
	case hasMagic(data, lz4LegacyMagic):
		return io.ReadAll(lz4.NewReader(packed))
	}
	return nil, errors.New("the compression is none of zstd, xz, gzip and lz4")
}

func hasMagic(data []byte, magic string) bool { return bytes.HasPrefix(data, []byte(magic)) }
