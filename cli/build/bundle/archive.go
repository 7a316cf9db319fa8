package bundle

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/bzip2"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

// withTar gives use the uncompressed bytes of a file. As for ADD, the content
// says how it is compressed, and the name says nothing.
func withTar(file string, use func(io.Reader) error) error {
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	buffered := bufio.NewReader(f)
	magic, _ := buffered.Peek(6) // a shorter file is not compressed
	var r io.Reader = buffered
	switch {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b")):
		r, err = gzip.NewReader(r)
	case bytes.HasPrefix(magic, []byte("BZh")):
		r = bzip2.NewReader(r)
	case bytes.HasPrefix(magic, []byte("\xfd7zXZ\x00")):
		r, err = xz.NewReader(r)
	case bytes.HasPrefix(magic, []byte("\x28\xb5\x2f\xfd")):
		r, err = zstd.NewReader(r, zstd.WithDecoderConcurrency(1)) // so it starts no goroutine
	}
	if err != nil {
		return err
	}
	return use(r)
}

func isTar(file string) bool {
	return withTar(file, func(r io.Reader) error {
		_, err := tar.NewReader(r).Next()
		return err
	}) == nil
}

// unpacked is the entries of the archive that the context calls name.
func (c *Context) unpacked(name string) part {
	return func(visit visitor) error {
		err := withTar(c.path(name), func(r io.Reader) error {
			for in := tar.NewReader(r); ; {
				h, err := in.Next()
				if errors.Is(err, io.EOF) {
					_, err = io.Copy(io.Discard, r) // the checksum comes last
					return err
				} else if err != nil {
					return err
				}
				if h = portable(h); h.Name == "." || h.Typeflag == tar.TypeXGlobalHeader {
					continue
				}
				if err := visit(h, in); err != nil {
					return err
				}
			}
		})
		if err != nil {
			return fmt.Errorf("unpack %s: %w", name, err)
		}
		return nil
	}
}

// portable keeps of an archive's entry what a copy needs, with its names inside the destination.
func portable(h *tar.Header) *tar.Header {
	kept := &tar.Header{
		Typeflag: h.Typeflag, Name: inside(h.Name), Linkname: h.Linkname, Mode: h.Mode & 0o7777, Uid: h.Uid, Gid: h.Gid,
		ModTime: h.ModTime, Devmajor: h.Devmajor, Devminor: h.Devminor, PAXRecords: maps.Clone(h.PAXRecords),
	}
	maps.DeleteFunc(kept.PAXRecords, func(key, _ string) bool { return !strings.HasPrefix(key, "SCHILY.xattr.") })
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		kept.Typeflag, kept.Size = tar.TypeReg, h.Size
	case tar.TypeLink:
		kept.Linkname = inside(h.Linkname)
	}
	return kept
}

// inside makes a name relative to a root that .. cannot leave.
func inside(name string) string { return path.Clean("./" + path.Clean("/"+name)) }
