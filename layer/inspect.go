package layer

import (
	"bytes"
	"fmt"
	"io"
)

// HeadSize is how much of the start of a layer file Checksummed needs.
const HeadSize = 3*sectorSize + zFrameSize

// MaxUpstreamLayers is the deepest stack that overlaybd's own reader opens.
const MaxUpstreamLayers = 255

// Checksummed reports whether a layer file of size bytes, which begins with head,
// has a checksum on every block. Only then is a part of it safe to read without the rest.
func Checksummed(head []byte, size int64) bool {
	r, _, err := unwrap(bytes.NewReader(head), size)
	if err != nil {
		return false
	}
	header, err := readZFrame(r, 0, "header")
	return err == nil && header.blockCRCs
}

// CheckUpstream reports why overlaybd's own reader would refuse a file that Pack
// wrote. The length of the index is the only one of its limits that Pack may pass.
func CheckUpstream(r io.ReaderAt, size int64) error {
	z, err := openZFile(r, size)
	if err != nil {
		return err
	}
	trailer, err := readLSMTFrame(z, z.size-lsmtFrameSize, "trailer", flagHeader, 0)
	if err != nil {
		return err
	}
	if count := le.Uint64(trailer[lsmtAtCount:]); count > upstreamRecords {
		return fmt.Errorf("its index has %d records, and overlaybd reads at most %d", count, upstreamRecords)
	}
	return nil
}
