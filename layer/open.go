package layer

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Open loads the index of the layer file that is the first size bytes of r. The
// layer goes on reading r, and checks each block that has a checksum as it does.
func Open(r io.ReaderAt, size int64) (Layer, error) {
	x, err := ReadIndex(r, size)
	if err != nil {
		return nil, err
	}
	return newIndexed(x.decoder(r), x.virtual, x.spans), nil
}

// ReadIndex loads the index of any layer file, without sums. It does not keep r.
func ReadIndex(r io.ReaderAt, size int64) (*Index, error) {
	payload, start, err := unwrap(r, size)
	if err != nil {
		return nil, err
	}
	x := new(Index)
	r = payload
	_, x.base, size = payload.Outer()
	if bytes.HasPrefix(start, []byte(zfileName)) {
		if x.z, err = openZFile(r, size); err != nil {
			return nil, err
		}
		defer func() { x.z.file = nil }()
		r, size = x.z, x.z.size
	}
	x.size = size
	if x.virtual, x.spans, err = readLSMT(r, size); err != nil {
		return nil, err
	}
	if _, err := readLSMTFrame(r, 0, "header", flagHeader|flagData, flagHeader|flagData); err != nil {
		return nil, err
	}
	return x, nil
}

// unwrap returns what is inside a tar, or any other file as it is, and how that starts.
func unwrap(r io.ReaderAt, size int64) (payload *io.SectionReader, start []byte, err error) {
	if start, err = sniff(r, size); err != nil || !isTar(start) {
		return io.NewSectionReader(r, 0, size), start, err
	}
	if payload, err = tarPayload(r, size); err != nil {
		return nil, nil, err
	}
	start, err = sniff(payload, payload.Size())
	return payload, start, err
}

// sniff returns enough of r to tell its format.
func sniff(r io.ReaderAt, size int64) ([]byte, error) {
	if size < sectorSize {
		return nil, corrupt("%d bytes are too few for a layer", size)
	}
	start := make([]byte, sectorSize)
	return start, readFull(r, start, 0)
}

func isTar(start []byte) bool {
	const magicAt, magic = 257, "ustar\x0000"
	// In the other formats that place holds free text or junk.
	return bytes.HasPrefix(start[magicAt:], []byte(magic)) &&
		!bytes.HasPrefix(start, []byte(zfileName)) && !bytes.HasPrefix(start, []byte(lsmtMagic))
}

// tarPayload returns the first member of an archive.
func tarPayload(r io.ReaderAt, size int64) (*io.SectionReader, error) {
	// A PAX header, one block of its records, and the member's own header.
	const longestHeader = 3 * sectorSize
	headers := make([]byte, min(size, longestHeader))
	if err := readFull(r, headers, 0); err != nil {
		return nil, fmt.Errorf("tar header: %w", err)
	}
	unread := bytes.NewReader(headers)
	member, err := tar.NewReader(unread).Next()
	if err != nil {
		return nil, corrupt("tar header: %v", err)
	}
	at := int64(len(headers) - unread.Len())
	if member.Size < 0 || member.Size > size-at {
		return nil, corrupt("tar member of %d bytes does not fit in %d", member.Size, size)
	}
	return io.NewSectionReader(r, at, member.Size), nil
}

// OpenSparse makes a layer of a flat file whose holes are the unmapped ranges.
// It is only as exact as the filesystem: one that allocates more than was
// written, such as a tmpfs with huge pages, maps the excess as zeros.
//
// The layer goes on reading f, which must no longer change. OpenSparse moves f's offset.
func OpenSparse(f *os.File) (Layer, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	size := info.Size()
	if !info.Mode().IsRegular() || size%sectorSize != 0 {
		return nil, fmt.Errorf("%s is not a regular file of whole %d-byte sectors", f.Name(), sectorSize)
	}
	var spans []span
	for end := int64(0); end < size; {
		off, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			break
		}
		if err != nil {
			return nil, err
		}
		if end, err = f.Seek(off, unix.SEEK_HOLE); err != nil {
			return nil, err
		}
		if end <= off || end > size {
			return nil, fmt.Errorf("%s changed while it was being opened", f.Name())
		}
		off, end = roundDown(off, sectorSize), roundUp(end, sectorSize)
		spans = appendSpan(spans, span{off: off, end: end, pos: off})
	}
	return newIndexed(f, size, spans), nil
}
