package rootfs

import (
	"archive/tar"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// The names that mark removals in an OCI layer.
const (
	whiteoutPrefix = ".wh."
	// aufsPrefix also starts the bookkeeping that old versions of Docker left in layers.
	aufsPrefix = ".wh..wh."
	opaqueName = ".wh..wh..opq"
)

// Apply lays an uncompressed OCI layer over the disk. A whiteout hides only what
// lower layers made, wherever in the tar it comes.
func (d Disk) Apply(layer io.Reader) error {
	a := &applier{unpacker: newUnpacker(d, layer), lowerLinks: map[string]bool{}}
	return d.enter(func() error { return a.each(a.add) })
}

type applier struct {
	*unpacker
	// lowerLinks are the layer's hard links to files of lower layers, which their
	// inodes cannot tell from those files' older names.
	lowerLinks map[string]bool
}

func (a *applier) owns(path string, st *unix.Stat_t) bool {
	return a.ours.has(st) || a.lowerLinks[path]
}

func (a *applier) add(name string, h *tar.Header) error {
	dir, base := path.Dir(name), path.Base(name)
	switch {
	case name == "/" && h.Typeflag != tar.TypeDir:
		return invalid("the root must be a directory")
	case name == "/":
		return cmp.Or(a.leave(), a.updateDir("/", h))
	case strings.Contains(dir, "/"+whiteoutPrefix), strings.HasPrefix(base, aufsPrefix) && base != opaqueName:
		return nil
	case strings.HasPrefix(base, whiteoutPrefix):
		return a.whiteout(dir, base)
	}
	dir, err := a.visit(dir, a.reach)
	if err != nil {
		return err
	}
	target := path.Join(dir, base)
	if h.Typeflag == tar.TypeLink {
		return a.link(path.Join("/", h.Linkname), target)
	}
	// Most entries replace nothing, so looking first would be wasted.
	if err := a.create(target, h); !errors.Is(err, unix.EEXIST) {
		return err
	}
	if st, err := lstat(target); err == nil && isDir(&st) && h.Typeflag == tar.TypeDir {
		return a.updateDir(target, h)
	}
	if err := a.remove(target); err != nil {
		return err
	}
	return a.create(target, h)
}

// reach makes the way to dir. A tar need not list the directories on it, but
// implies them, even in place of a lower layer's file.
func (a *applier) reach(dir string) (string, error) {
	return resolve(dir, func(at string) (unix.Stat_t, error) {
		st, err := lstat(at)
		if errors.Is(err, fs.ErrNotExist) || err == nil && !isDir(&st) && !isSymlink(&st) && !a.owns(at, &st) {
			err = keepTime(path.Dir(at), func() (err error) {
				if err = os.RemoveAll(at); err == nil {
					st, err = makeDir(at, 0o755, Owner{})
				}
				return err
			})
		}
		if err == nil && isDir(&st) {
			a.ours.add(&st)
		}
		return st, err
	})
}

// updateDir gives a directory that exists the attributes of h, and no others.
func (a *applier) updateDir(dir string, h *tar.Header) error {
	st, err := lstat(dir)
	if err != nil {
		return err
	}
	a.ours.add(&st)
	names, err := listXattrs(dir)
	for _, name := range names {
		err = cmp.Or(err, failed("remove "+name+" from", dir, unix.Lremovexattr(dir, name)))
	}
	return cmp.Or(err, setAttributes(dir, h))
}

// link leaves the file's attributes alone: they came with its first name.
func (a *applier) link(old, target string) error {
	st, err := lstat(old)
	if err != nil {
		return err
	}
	if !a.ours.has(&st) {
		a.lowerLinks[target] = true
	}
	if there, err := lstat(target); err == nil {
		if there.Ino == st.Ino && !isDir(&st) {
			return nil
		}
		if err := a.remove(target); err != nil {
			return err
		}
	}
	return os.Link(old, target)
}

// remove takes away something in the parent, which may have been on the way to it.
func (a *applier) remove(target string) error {
	a.parent.name = ""
	return os.RemoveAll(target)
}

func (a *applier) whiteout(dir, base string) error {
	hidden := strings.TrimPrefix(base, whiteoutPrefix)
	if hidden == "" || hidden == "." || hidden == ".." {
		return invalid("it is a whiteout that names no file")
	}
	if a.holdsNothingLower(dir) {
		return nil
	}
	dir, err := a.visit(dir, a.reach)
	if err != nil {
		return err
	}
	a.parent.name = "" // as in remove
	if base == opaqueName {
		return a.hideWithin(dir)
	}
	return a.hide(path.Join(dir, hidden))
}

// holdsNothingLower reports whether a file, or a link of this layer, is on the
// way to dir. Some builders list whiteouts for what was in a directory that they
// replaced with a link, and those must not reach what it points at.
func (a *applier) holdsNothingLower(dir string) bool {
	for ; dir != "/"; dir = path.Dir(dir) {
		if st, err := lstat(dir); err == nil && !isDir(&st) && (!isSymlink(&st) || a.owns(dir, &st)) {
			return true
		}
	}
	return false
}

// hide removes what lower layers put at target or below it.
func (a *applier) hide(target string) error {
	switch st, err := lstat(target); {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case !a.owns(target, &st):
		return os.RemoveAll(target)
	case isDir(&st):
		return keepTime(target, func() error { return a.hideWithin(target) })
	}
	return nil
}

func (a *applier) hideWithin(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer f.Close()
	for {
		names, err := f.Readdirnames(256)
		if errors.Is(err, io.EOF) {
			return nil
		}
		for _, name := range names {
			err = cmp.Or(err, a.hide(path.Join(dir, name)))
		}
		if err != nil {
			return err
		}
	}
}
