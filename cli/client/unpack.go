package client

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// entryCost is what any entry counts for, so that empty ones are bounded too.
const entryCost = 4096

var errTooLarge = errors.New("the sandbox sent more than --max-mb allows")

// unpacker writes what a guest sends as item, in an empty directory.
//
// It replaces nothing and writes only into directories that it made, so never
// through a link. Every link that it makes leads to somewhere inside item.
type unpacker struct {
	root    *os.Root
	room    int64
	dirs    map[string]bool
	omitted omissions
}

// archive reads a tar, and then r to its end, where the sender's failure shows.
func (u *unpacker) archive(r io.Reader) error {
	u.dirs = map[string]bool{".": true}
	// The reader skips some headers unseen, so the stream has a limit of its own.
	limited := &io.LimitedReader{R: r, N: u.room + 1}
	err := u.entries(tar.NewReader(limited))
	if err == nil {
		_, err = io.Copy(io.Discard, limited)
	}
	switch {
	case limited.N == 0:
		return errTooLarge
	case err == nil && !u.dirs[item]:
		return errors.New("the sandbox sent nothing")
	}
	return err
}

func (u *unpacker) entries(archive *tar.Reader) error {
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if u.room -= entryCost; u.room < 0 {
			return errTooLarge
		}
		if err := u.entry(header, archive); err != nil {
			return err
		}
	}
}

// place is where the entry of this name goes.
func (u *unpacker) place(name string) (string, error) {
	to := path.Join(item, name)
	if !filepath.IsLocal(name) || !u.dirs[path.Dir(to)] {
		return "", fmt.Errorf("the sandbox sent the name %.200q, which is outside the directories that it sent", name)
	}
	return to, nil
}

func (u *unpacker) entry(h *tar.Header, contents io.Reader) error {
	to, err := u.place(h.Name)
	if err != nil {
		return err
	}
	if to == item && h.Typeflag != tar.TypeDir {
		return errors.New("the sandbox sent something else in place of the directory")
	}
	switch h.Typeflag {
	case tar.TypeDir:
		u.dirs[to] = true
		return u.root.Mkdir(to, h.FileInfo().Mode().Perm()|0o700)
	case tar.TypeReg:
		return u.file(to, h.FileInfo().Mode(), h.ModTime, contents)
	case tar.TypeLink:
		return u.hardLink(h, to)
	case tar.TypeSymlink:
		if staysInside(h.Name, h.Linkname) {
			return u.root.Symlink(h.Linkname, to)
		}
		u.omitted.add(path.Clean(h.Name), fmt.Sprintf("it is a link to %.200s, which may be outside the copy", h.Linkname))
	default:
		u.omitted.add(path.Clean(h.Name), notCopyable)
	}
	return nil
}

// staysInside allows .. only at the start of a target: after a name, which may
// be another link, there is no telling where it leads.
func staysInside(link, target string) bool {
	steps := strings.Split(target, "/")
	for len(steps) > 0 && (steps[0] == ".." || steps[0] == ".") {
		steps = steps[1:]
	}
	return target != "" && !path.IsAbs(target) && !slices.Contains(steps, "..") && filepath.IsLocal(path.Join(path.Dir(path.Clean(link)), target))
}

// hardLink takes only files, as a symlink leads elsewhere from another directory.
func (u *unpacker) hardLink(h *tar.Header, to string) error {
	from, err := u.place(h.Linkname)
	if err != nil {
		return err
	}
	if info, err := u.root.Lstat(from); err == nil && info.Mode().IsRegular() {
		return u.root.Link(from, to)
	}
	u.omitted.add(path.Clean(h.Name), "it is a hard link, but not to a file")
	return nil
}

// file keeps the permissions that the umask allows, and no setuid bit.
func (u *unpacker) file(name string, mode fs.FileMode, modified time.Time, contents io.Reader) error {
	f, err := u.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode.Perm())
	if err != nil {
		return err
	}
	n, err := io.Copy(f, io.LimitReader(contents, u.room+1))
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = errors.New("the download was cut short")
	}
	if u.room -= n; u.room < 0 {
		err = errTooLarge
	}
	if err := cmp.Or(err, f.Close()); err != nil {
		return err
	}
	return u.root.Chtimes(name, time.Time{}, modified)
}
