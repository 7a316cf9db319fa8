// Package imagetest makes container images for tests, and runs a real registry
// to hold them. The same entries always make the same bytes, so images that
// list the same layer share it.
package imagetest

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"path"
	"strings"
	"testing"
	"time"
)

// Entry is a member of a layer. Names have no leading slash.
type Entry struct {
	Header  tar.Header
	content func() io.Reader
}

// ModTime is every entry's.
var ModTime = time.Unix(1_600_000_000, 0)

func entry(kind byte, name string, mode int64) Entry {
	return Entry{Header: tar.Header{Typeflag: kind, Name: name, Mode: mode, ModTime: ModTime}}
}

// File is a regular file of root's, with mode 0644.
func File(name, content string) Entry {
	e := entry(tar.TypeReg, name, 0o644)
	e.Header.Size, e.content = int64(len(content)), func() io.Reader { return strings.NewReader(content) }
	return e
}

// Random is a file that does not compress. Its content follows from its name,
// and is never held in memory.
func Random(name string, size int64) Entry {
	e := entry(tar.TypeReg, name, 0o644)
	e.Header.Size = size
	e.content = func() io.Reader { return io.LimitReader(rand.NewChaCha8(sha256.Sum256([]byte(name))), size) }
	return e
}

// Dir is a directory of root's, with mode 0755.
func Dir(name string) Entry { return entry(tar.TypeDir, name+"/", 0o755) }

// Symlink is a symbolic link.
func Symlink(name, target string) Entry {
	e := entry(tar.TypeSymlink, name, 0o777)
	e.Header.Linkname = target
	return e
}

// HardLink is another name for the entry named target.
func HardLink(name, target string) Entry {
	e := entry(tar.TypeLink, name, 0o644)
	e.Header.Linkname = target
	return e
}

// CharDevice is a character device.
func CharDevice(name string, major, minor int64) Entry {
	e := entry(tar.TypeChar, name, 0o666)
	e.Header.Devmajor, e.Header.Devminor = major, minor
	return e
}

// Whiteout deletes name from the layers below.
func Whiteout(name string) Entry { return File(path.Join(path.Dir(name), ".wh."+path.Base(name)), "") }

// Opaque hides all that the layers below have in dir.
func Opaque(dir string) Entry { return File(path.Join(dir, ".wh..wh..opq"), "") }

// Mode returns e with other permissions, such as 0o4755.
func (e Entry) Mode(mode int64) Entry {
	e.Header.Mode = mode
	return e
}

// Owner returns e with another owner.
func (e Entry) Owner(uid, gid int) Entry {
	e.Header.Uid, e.Header.Gid = uid, gid
	return e
}

// Xattr returns e with one more extended attribute.
func (e Entry) Xattr(name, value string) Entry {
	records := map[string]string{"SCHILY.xattr." + name: value}
	maps.Copy(records, e.Header.PAXRecords)
	e.Header.PAXRecords = records
	return e
}

// Layer is a tar's entries, in order. No parent directory is added to them.
type Layer []Entry

// Tar returns the layer, uncompressed.
func (l Layer) Tar(t testing.TB) []byte {
	var b bytes.Buffer
	must(t, l.write(&b))
	return b.Bytes()
}

func (l Layer) write(w io.Writer) error {
	out := tar.NewWriter(w)
	for _, e := range l {
		err := out.WriteHeader(&e.Header)
		if err == nil && e.content != nil {
			_, err = io.Copy(out, e.content())
		}
		if err != nil {
			return fmt.Errorf("%s: %w", e.Header.Name, err)
		}
	}
	return out.Close()
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
