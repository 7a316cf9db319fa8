package rootfs

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// Copy is a COPY step whose names have been looked up.
type Copy struct {
	// Source is a path or a glob in the tar. Dest is absolute.
	Source, Dest string
	// IntoDir says that Dest is a directory even if Source is one file.
	IntoDir bool
	// Owner gets the directories that are made on the way and, unless KeepOwner is set, the entries.
	Owner     Owner
	KeepOwner bool
	// OwnExisting gives Owner the tar's directories that already exist below Dest, too.
	OwnExisting bool
	// Mode, if set, replaces the entries' own.
	Mode *uint32
}

// Copy does step with an uncompressed tar. A directory's contents merge into the
// destination, and a glob's matches keep their paths below its last plain
// directory. A glob's tar may be empty. Directories that exist keep their modes.
func (d Disk) Copy(step Copy, context io.Reader) error {
	step.Source, step.Dest = path.Join("/", step.Source), path.Clean(step.Dest)
	c := &copier{unpacker: newUnpacker(d, context), Copy: step}
	return d.enter(func() error {
		c.IntoDir = c.IntoDir || leadsToDir(c.Dest)
		c.destExisted = exists(c.Dest)
		if err := c.each(c.add); err != nil || c.copied > 0 || c.base == "" && isGlob(c.Source) {
			return err
		}
		return invalid("no file matches %q", strings.TrimPrefix(c.Source, "/"))
	})
}

type copier struct {
	*unpacker
	Copy
	destExisted bool
	// base is the part of an entry's name that Dest replaces. The first entry sets it.
	base string
	// lone is the entry that became Dest itself, as the only file so far.
	lone   string
	copied int
}

func (c *copier) add(name string, h *tar.Header) error {
	if c.copied == 0 {
		c.base = baseOf(c.Source, name)
	}
	rest, ok := below(c.base, name)
	if !ok {
		return nil
	}
	if c.lone != "" {
		if err := c.moveLoneIntoDir(); err != nil {
			return err
		}
	}
	if c.copied++; c.copied == 1 && h.Typeflag != tar.TypeDir {
		if rest == "" {
			c.base = path.Dir(name)
		}
		if !c.IntoDir && (rest == "" || !strings.Contains(rest, "/") && c.base != c.Source) {
			c.lone = name
			return c.put(c.Dest, h)
		}
	}
	return c.put(c.target(name), h)
}

// target is where the entry name goes when Dest is a directory.
func (c *copier) target(name string) string {
	rest, _ := below(c.base, name)
	return path.Join(c.Dest, rest)
}

// moveLoneIntoDir makes Dest a directory after all: a stream does not say
// beforehand whether a glob has a second match.
func (c *copier) moveLoneIntoDir() error {
	if c.destExisted {
		return invalid("several files match, and %s is not a directory", c.Dest)
	}
	dir, err := os.MkdirTemp(path.Dir(c.Dest), ".copy")
	if err != nil {
		return err
	}
	name := path.Base(c.lone)
	c.lone = ""
	return errors.Join(os.Rename(c.Dest, path.Join(dir, name)), os.Rename(dir, c.Dest),
		os.Lchown(c.Dest, c.Owner.UID, c.Owner.GID), os.Chmod(c.Dest, 0o755))
}

func (c *copier) put(target string, h *tar.Header) error {
	if !c.KeepOwner {
		h.Uid, h.Gid = c.Owner.UID, c.Owner.GID
	}
	if c.Mode != nil {
		h.Mode = int64(*c.Mode)
	}
	dir, err := c.visit(path.Dir(target), func(dir string) (string, error) { return makeDirs(dir, c.Owner) })
	if err != nil {
		return err
	}
	isDest := target == c.Dest
	target = path.Join(dir, path.Base(target))
	switch st, err := lstat(target); {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return err
	case h.Typeflag == tar.TypeDir && isDir(&st) && c.OwnExisting && !isDest:
		return os.Lchown(target, c.Owner.UID, c.Owner.GID)
	case h.Typeflag == tar.TypeDir:
		_, err := makeDirs(target, c.Owner) // it may be a link to one
		return err
	case isDir(&st):
		return invalid("%s is a directory, which a file cannot replace", target)
	default:
		err := os.Remove(target)
		if errors.Is(err, unix.EBUSY) && h.Typeflag == tar.TypeReg { // something is mounted on it
			return errors.Join(c.writeFile(target, unix.O_TRUNC, h), setAttributes(target, h))
		} else if err != nil {
			return err
		}
	}
	if h.Typeflag != tar.TypeLink {
		return c.create(target, h)
	}
	old := path.Join("/", h.Linkname)
	if _, ok := below(c.base, old); !ok {
		return invalid("it is a hard link to %q, which is not being copied", h.Linkname)
	}
	return os.Link(c.target(old), target)
}

// below returns name relative to dir, if it is dir or is in it.
func below(dir, name string) (string, bool) {
	rest, ok := strings.CutPrefix(name+"/", strings.TrimSuffix(dir, "/")+"/")
	return strings.Trim(rest, "/"), ok
}

// baseOf returns source up to its first part that is a pattern. The first entry
// shows whether a name such as [id] is one.
func baseOf(source, first string) string {
	if _, ok := below(source, first); ok {
		return source
	}
	base := "/"
	for part := range strings.SplitSeq(source, "/") {
		plain, ok := unescape(part)
		if !ok {
			break
		}
		base = path.Join(base, plain)
	}
	return base
}

// unescape returns the one name that part matches, unless it is a pattern to either SDK.
func unescape(part string) (string, bool) {
	var plain []byte
	for i := 0; i < len(part); i++ {
		switch c := part[i]; {
		case c == '\\' && i+1 < len(part):
			i++
		case strings.IndexByte("*?[{", c) >= 0, strings.IndexByte("+@!", c) >= 0 && strings.HasPrefix(part[i+1:], "("):
			return "", false
		}
		plain = append(plain, part[i])
	}
	return string(plain), true
}
