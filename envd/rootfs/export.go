package rootfs

import (
	"archive/tar"
	"bufio"
	"cmp"
	"io"
	"os"
	"path"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Export writes a tar of what the absolute path or glob matches, named from the
// root so that Copy does with it what Docker would: a match that is a link is
// followed, and a glob's matches are gathered in its last plain directory. A glob
// may match nothing. If a path is missing, nothing is written.
func (d Disk) Export(pattern string, to io.Writer) error {
	pattern = path.Clean(pattern)
	out := bufio.NewWriterSize(to, 256<<10)
	e := &exporter{tar: tar.NewWriter(out), buf: make([]byte, 64<<10), linked: map[uint64]string{}}
	return d.enter(func() error {
		matches, err := match(pattern)
		if err != nil {
			return err
		}
		for _, found := range matches {
			if err := e.addMatch(baseOf(pattern, found), found); err != nil {
				return err
			}
		}
		return cmp.Or(e.tar.Close(), out.Flush())
	})
}

func match(pattern string) ([]string, error) {
	if exists(pattern) {
		return []string{pattern}, nil
	}
	matches, err := filepath.Glob(pattern)
	switch {
	case err != nil:
		return nil, invalid("%q: %w", pattern, err)
	case len(matches) == 0 && !isGlob(pattern):
		return nil, invalid("no file matches %q", pattern)
	}
	return matches, nil
}

// isGlob reports whether Docker takes source for a pattern.
func isGlob(source string) bool {
	for i := 0; i < len(source); i++ {
		switch source[i] {
		case '\\':
			i++
		case '*', '?', '[':
			return true
		}
	}
	return false
}

type exporter struct {
	tar *tar.Writer
	buf []byte
	// linked holds the first name of each file that has several.
	linked map[uint64]string
}

// addMatch puts a file, or a directory's contents, in base.
func (e *exporter) addMatch(base, found string) error {
	name := base
	if found != base && !leadsToDir(found) {
		name = path.Join(base, path.Base(found))
	}
	if at, err := filepath.EvalSymlinks(found); err == nil { // if not, it dangles
		found = at
	}
	clear(e.linked) // this match may replace the files of the last
	return e.add(name, found)
}

// add writes the tree that is at at, as name.
func (e *exporter) add(name, at string) error {
	h, err := e.describe(name, at)
	if err != nil || h == nil {
		return err
	}
	if err := e.tar.WriteHeader(h); err != nil {
		return err
	}
	switch h.Typeflag {
	case tar.TypeReg:
		f, err := os.Open(at)
		if err != nil {
			return err
		}
		defer f.Close()
		_, err = io.CopyBuffer(e.tar, io.LimitReader(f, h.Size), e.buf)
		return err
	case tar.TypeDir:
		entries, err := os.ReadDir(at)
		for _, entry := range entries {
			if child := path.Join(at, entry.Name()); err == nil && child != "/lost+found" {
				err = e.add(path.Join(name, entry.Name()), child)
			}
		}
		return err
	}
	return nil
}

var typeflags = map[uint32]byte{
	unix.S_IFREG: tar.TypeReg, unix.S_IFDIR: tar.TypeDir, unix.S_IFLNK: tar.TypeSymlink,
	unix.S_IFCHR: tar.TypeChar, unix.S_IFBLK: tar.TypeBlock, unix.S_IFIFO: tar.TypeFifo,
}

// describe returns nil for a socket, which a tar cannot hold.
func (e *exporter) describe(name, at string) (*tar.Header, error) {
	st, err := lstat(at)
	typeflag, ok := typeflags[st.Mode&unix.S_IFMT]
	if err != nil || !ok {
		return nil, err
	}
	h := &tar.Header{
		Format: tar.FormatPAX, Typeflag: typeflag, Name: cmp.Or(name[1:], "."),
		Mode: int64(st.Mode & 0o7777), Uid: int(st.Uid), Gid: int(st.Gid), ModTime: time.Unix(st.Mtim.Unix()),
		Devmajor: int64(unix.Major(st.Rdev)), Devminor: int64(unix.Minor(st.Rdev)),
	}
	if st.Nlink > 1 && !isDir(&st) {
		if first, ok := e.linked[st.Ino]; ok {
			h.Typeflag, h.Linkname = tar.TypeLink, first
			return h, nil
		}
		e.linked[st.Ino] = h.Name
	}
	switch typeflag {
	case tar.TypeReg:
		h.Size = st.Size
	case tar.TypeSymlink:
		if h.Linkname, err = os.Readlink(at); err != nil {
			return nil, err
		}
	}
	h.PAXRecords, err = e.xattrRecords(at)
	return h, err
}

func (e *exporter) xattrRecords(at string) (map[string]string, error) {
	names, err := listXattrs(at)
	records := map[string]string{}
	for _, name := range names {
		n, err := unix.Lgetxattr(at, name, e.buf)
		if err != nil {
			return nil, failed("read "+name+" of", at, err)
		}
		records[xattrPrefix+name] = string(e.buf[:n])
	}
	return records, err
}
