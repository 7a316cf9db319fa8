package image

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"path/filepath"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sys/unix"
)

const (
	maxMembers    = 100_000
	maxMemberName = 512
	maxLinks      = 8 // followed to reach one member
)

// archive is a store in a plain tar, which it reads by offset.
type archive struct {
	file    *os.File
	members map[string]member
	catalog
}

// member is a file in an archive, or a link to one.
type member struct {
	offset, size int64
	link         string
}

// OpenArchive reads what `docker save` writes, or a tar of an OCI layout. If it
// is compressed, with gzip or zstd, it is first expanded into a nameless file in
// scratchDir, which may take half of the free space there. name picks among
// several images. An archive's only image is taken whatever its name.
func OpenArchive(ctx context.Context, path, name, scratchDir string) (*Image, error) {
	img, err := openArchive(ctx, path, name, scratchDir)
	if err != nil && name == "" {
		return nil, fmt.Errorf("image archive: %w", err)
	} else if err != nil {
		return nil, fmt.Errorf("image %s: %w", clip(name), err)
	}
	return img, nil
}

func openArchive(ctx context.Context, path, name, scratchDir string) (_ *Image, err error) {
	a := &archive{}
	if a.file, err = os.Open(path); errors.Is(err, fs.ErrNotExist) {
		return nil, fail(ErrNotFound, "there is no such archive")
	} else if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			a.file.Close()
		}
	}()
	if err := a.load(ctx, func() (io.Writer, error) { return a.moveTo(scratchDir) }); err != nil {
		return nil, err
	}
	img, err := a.find(ctx, name)
	if err != nil {
		return nil, err
	}
	img.source = a.file
	return img, nil
}

// ArchiveNames lists the names of the images in an archive, or in the directory
// of an OCI layout, as they are written there. A layout's may be bare tags.
func ArchiveNames(path string) ([]string, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	a := &archive{file: file}
	if info, statErr := file.Stat(); statErr == nil && info.IsDir() {
		err = a.readDir(path)
	} else {
		err = a.load(context.Background(), func() (io.Writer, error) { return io.Discard, nil })
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return a.names(), nil
}

func (c *catalog) readDir(dir string) error {
	for _, name := range []string{dockerList, ociList} {
		file, err := os.Open(filepath.Join(dir, name))
		if err == nil {
			err = c.read(name, file)
			file.Close()
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return c.check()
}

// load finds the members. A compressed archive is copied, expanded, to what spool gives.
func (a *archive) load(ctx context.Context, spool func() (io.Writer, error)) error {
	original := a.file
	defer func() {
		if a.file != original {
			original.Close()
		}
	}()
	info, err := original.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fail(ErrInvalid, "the archive is not a regular file")
	}
	expanded, compressed, err := decompress(contextReader{ctx, original})
	if err != nil {
		return cmp.Or(ctx.Err(), fmt.Errorf("the archive is %w", damaged(err)))
	}
	defer expanded.Close()
	if !compressed {
		plain := io.NewSectionReader(original, 0, info.Size()) // it can seek, so layers are skipped unread
		return a.scan(plain, func() int64 { offset, _ := plain.Seek(0, io.SeekCurrent); return offset })
	}
	w, err := spool()
	if err != nil {
		return err
	}
	copied := &boundedWriter{w: w, limit: math.MaxInt64}
	err = a.scan(io.TeeReader(expanded, copied), func() int64 { return copied.done })
	if errors.Is(copied.err, ErrInvalid) {
		err = fmt.Errorf("the archive is %w, which is half of the free disk space", copied.err)
	} else if copied.err != nil {
		err = fmt.Errorf("expand the archive: %w", copied.err)
	}
	return cmp.Or(ctx.Err(), err)
}

// moveTo makes a new file the archive's, and returns the way to fill it.
func (a *archive) moveTo(dir string) (io.Writer, error) {
	var space unix.Statfs_t
	if err := unix.Statfs(dir, &space); err != nil {
		return nil, fmt.Errorf("measure %s: %w", dir, err)
	}
	file, err := os.CreateTemp(dir, "archive-")
	if err != nil {
		return nil, err
	}
	a.file = file
	return &boundedWriter{w: file, limit: int64(space.Bavail * uint64(space.Bsize) / 2)}, os.Remove(file.Name())
}

func (a *archive) scan(r io.Reader, offset func() int64) error {
	a.members = map[string]member{}
	entries, last := tar.NewReader(r), ""
	for range maxMembers {
		h, err := entries.Next()
		switch {
		case errors.Is(err, io.EOF):
			return a.check()
		case err != nil && last == "":
			return fail(ErrInvalid, "the archive is not a tar file (plain, gzip or zstd), or is cut off at its start")
		case err != nil:
			return fmt.Errorf("the archive, at %s, is %w", clip(last), damaged(err))
		}
		last = inside(h.Name)
		a.note(last, h, offset())
		if last == dockerList || last == ociList {
			if err := a.read(last, entries); err != nil {
				return err
			}
		}
	}
	return fail(ErrInvalid, "the archive has over %d files: write it with docker save, not docker export", maxMembers)
}

func (a *archive) note(name string, h *tar.Header, offset int64) {
	if len(h.Name) > maxMemberName || len(h.Linkname) > maxMemberName {
		return
	}
	switch h.Typeflag {
	case tar.TypeReg:
		a.members[name] = member{offset: offset, size: h.Size}
	case tar.TypeLink:
		a.members[name] = member{link: inside(h.Linkname)}
	case tar.TypeSymlink: // how docker save writes a layer that it has written before
		a.members[name] = member{link: inside(path.Join(path.Dir(name), h.Linkname))}
	}
}

func inside(name string) string { return path.Clean("/" + name)[1:] }

func (a *archive) lookup(name string) (member, bool) {
	m, ok := a.members[inside(name)]
	for links := 0; ok && m.link != "" && links < maxLinks; links++ {
		m, ok = a.members[m.link]
	}
	return m, ok && m.link == ""
}

var errMissing = fail(ErrInvalid, "missing from the archive")

func (a *archive) member(name string) opener {
	return func(ctx context.Context) (io.ReadCloser, error) {
		m, ok := a.lookup(name)
		if !ok {
			return nil, errMissing
		}
		return io.NopCloser(contextReader{ctx, io.NewSectionReader(a.file, m.offset, m.size)}), nil
	}
}

func (a *archive) blob(d oci.Descriptor) opener {
	return a.member(path.Join("blobs", d.Digest.Algorithm().String(), d.Digest.Encoded()))
}

func (a *archive) manifest(ctx context.Context, d oci.Descriptor) ([]byte, error) {
	return readObject(ctx, a.blob(d), maxManifest)
}

type contextReader struct {
	ctx context.Context
	r   io.Reader
}

func (c contextReader) Read(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.r.Read(p)
}
