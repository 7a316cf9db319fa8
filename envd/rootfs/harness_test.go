package rootfs

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"agentenv/internal/isolate"
)

func TestMain(m *testing.M) { isolate.Main(m) }

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got  %v\nwant %v", got, want)
	}
}

func refused(t *testing.T, err error, code connect.Code, text string) {
	t.Helper()
	if err == nil || connect.CodeOf(err) != code || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want %v with %q", err, code, text)
	}
}

// disk is a filesystem of its own, so a test also fails if it cannot be unmounted.
type disk struct {
	Disk
	t     *testing.T
	drops int
}

func newDisk(t *testing.T, entries ...entry) *disk {
	d := &disk{t: t}
	d.Disk = Disk{Dir: t.TempDir(), DropCaches: func() error { d.drops++; return nil }}
	check(t, unix.Mount("tmpfs", d.Dir, "tmpfs", 0, "size=80m,mode=755"))
	t.Cleanup(func() { check(t, unix.Unmount(d.Dir, 0)) })
	d.apply(entries...)
	return d
}

func (d *disk) apply(entries ...entry) {
	d.t.Helper()
	check(d.t, d.Apply(archive(d.t, entries...)))
}

func (d *disk) stat(name string) *unix.Stat_t {
	d.t.Helper()
	st, err := lstat(filepath.Join(d.Dir, name))
	check(d.t, err)
	return &st
}

// access returns a file's mode and owner.
func (d *disk) access(name string) string {
	d.t.Helper()
	st := d.stat(name)
	return fmt.Sprintf("%o %d:%d", st.Mode&0o7777, st.Uid, st.Gid)
}

func (d *disk) read(name string) string {
	d.t.Helper()
	data, err := os.ReadFile(filepath.Join(d.Dir, name))
	check(d.t, err)
	return string(data)
}

func (d *disk) xattr(name, attribute string) string {
	buf := make([]byte, 256)
	n, _ := unix.Lgetxattr(filepath.Join(d.Dir, name), attribute, buf)
	return string(buf[:max(n, 0)])
}

// tree gives each path what follows it in a listing: / for a directory, >target for a link, or =text.
func (d *disk) tree() map[string]string {
	tree := map[string]string{}
	check(d.t, filepath.WalkDir(d.Dir, func(path string, e fs.DirEntry, err error) error {
		switch name := strings.TrimPrefix(path, d.Dir+"/"); {
		case err != nil || path == d.Dir:
		case e.IsDir():
			tree[name] = "/"
		case e.Type() == fs.ModeSymlink:
			tree[name], err = os.Readlink(path)
			tree[name] = ">" + tree[name]
		case e.Type().IsRegular():
			tree[name] = "=" + d.read(name)
		default:
			tree[name] = "|"
		}
		return err
	}))
	return tree
}

func (d *disk) listing() string {
	tree := d.tree()
	var words []string
	for _, name := range slices.Sorted(maps.Keys(tree)) {
		words = append(words, name+tree[name])
	}
	return strings.Join(words, " ")
}

type entry struct {
	tar.Header
	text string
}

var epoch = time.Unix(1e9, 5)

// entries reads a listing. name#target is a hard link, and a bare name an empty file.
func entries(listing string) (all []entry) {
	for word := range strings.FieldsSeq(listing) {
		e := entry{Header: tar.Header{Name: word, Typeflag: tar.TypeReg, Mode: 0o644, ModTime: epoch}}
		if name, target, ok := strings.Cut(word, ">"); ok {
			e.Name, e.Typeflag, e.Linkname = name, tar.TypeSymlink, target
		} else if name, target, ok := strings.Cut(word, "#"); ok {
			e.Name, e.Typeflag, e.Linkname = name, tar.TypeLink, target
		} else if name, text, ok := strings.Cut(word, "="); ok {
			e.Name, e.text = name, text
		} else if strings.HasSuffix(word, "/") {
			e.Typeflag, e.Mode = tar.TypeDir, 0o755
		}
		all = append(all, e)
	}
	return all
}

func file(name, text string, mode int64) entry {
	return entry{tar.Header{Name: name, Mode: mode}, text}
}

func archive(t *testing.T, entries ...entry) *bytes.Buffer {
	t.Helper()
	var buf bytes.Buffer
	w := tar.NewWriter(&buf)
	for _, e := range entries {
		e.Size, e.Format = int64(len(e.text)), cmp.Or(e.Format, tar.FormatPAX)
		check(t, w.WriteHeader(&e.Header))
		_, err := w.Write([]byte(e.text))
		check(t, err)
	}
	check(t, w.Close())
	return &buf
}

// netRaw is the file capability cap_net_raw=ep.
const netRaw = "\x01\x00\x00\x02\x00\x20\x00\x00" + "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

var ping = entry{tar.Header{
	Name: "bin/ping", Mode: 0o6751, Uid: 3000000, Gid: 8, ModTime: epoch,
	PAXRecords: map[string]string{xattrPrefix + "security.capability": netRaw, xattrPrefix + "com.apple.provenance": "x"},
}, "ping"}
