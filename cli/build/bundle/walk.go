package bundle

import (
	"archive/tar"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"
)

// walker visits a tree of a context.
type walker struct {
	*Context
	visit visitor
	// unsent are the ignored directories above the walk. They are visited after
	// all if an exception brings back something inside them.
	unsent []*tar.Header
}

// walk visits name and all below it, under the name as.
func (w *walker) walk(name, as string) error {
	hidden, wholly, err := w.hides(name)
	if wholly || err != nil {
		return err
	}
	info, err := os.Lstat(w.path(name))
	if err != nil || info.Mode()&fs.ModeSocket != 0 || hidden && !info.IsDir() {
		return err
	}
	h, err := w.header(name, as, info)
	if err != nil {
		return err
	}
	if !info.IsDir() {
		return w.file(name, h)
	}
	w.unsent = append(w.unsent, h)
	if !hidden {
		if err := w.flush(); err != nil {
			return err
		}
	}
	err = w.children(name, as)
	w.unsent = w.unsent[:max(0, len(w.unsent)-1)]
	return err
}

func (w *walker) children(name, as string) error {
	entries, err := os.ReadDir(w.path(name))
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := w.walk(path.Join(name, entry.Name()), path.Join(as, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}

func (w *walker) flush() error {
	for _, h := range w.unsent {
		if err := w.visit(h, strings.NewReader("")); err != nil {
			return err
		}
	}
	w.unsent = nil
	return nil
}

func (w *walker) file(name string, h *tar.Header) error {
	if err := w.flush(); err != nil {
		return err
	}
	if h.Typeflag != tar.TypeReg {
		return w.visit(h, strings.NewReader(""))
	}
	f, err := os.Open(w.path(name))
	if err != nil {
		return err
	}
	defer f.Close()
	return w.visit(h, f)
}

// header describes a local file as root's, whoever has it here.
func (c *Context) header(name, as string, info fs.FileInfo) (h *tar.Header, err error) {
	var link string
	if info.Mode()&fs.ModeSymlink != 0 {
		if link, err = os.Readlink(c.path(name)); err != nil {
			return nil, err
		}
	}
	if h, err = tar.FileInfoHeader(anonymous{info}, link); err != nil {
		return nil, err
	}
	h.Name, h.Uid, h.Gid = as, 0, 0
	h.ModTime = h.ModTime.Truncate(time.Second) // rounding could put it in the future
	return h, nil
}

// anonymous keeps archive/tar from looking up the names of owners.
type anonymous struct{ fs.FileInfo }

func (anonymous) Uname() (string, error) { return "", nil }
func (anonymous) Gname() (string, error) { return "", nil }
