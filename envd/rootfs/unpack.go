package rootfs

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// cacheBudget is how much may be written before it is dropped from the guest's
	// cache. Every page that the guest touches is memory of the host's.
	cacheBudget = 32 << 20
	// entryCost is roughly what the kernel caches for a file besides its data.
	entryCost = 4 << 10
	blockSize = 4 << 10
)

// unpacker is what Apply and Copy share: it reads a tar and makes its entries.
type unpacker struct {
	disk   Disk
	body   *bufio.Reader
	tar    *tar.Reader
	buf    []byte
	cached int
	// ours holds the inodes that the tar accounts for.
	ours inodeSet
	// parent is the directory that is being filled. Putting its time back on
	// leaving it needs no list of the tar's directories.
	parent struct {
		name, path string
		stat       unix.Stat_t
	}
}

func newUnpacker(d Disk, body io.Reader) *unpacker {
	u := &unpacker{disk: d, body: bufio.NewReaderSize(body, 64<<10), buf: make([]byte, 256<<10), ours: inodeSet{}}
	u.tar = tar.NewReader(u.body)
	return u
}

// each calls add with every entry and its clean, absolute name.
func (u *unpacker) each(add func(name string, h *tar.Header) error) error {
	for where := "at its start"; ; {
		h, err := u.tar.Next()
		if errors.Is(err, io.EOF) {
			// The sender may yet disown what it has sent, by ending abnormally.
			if _, err = io.Copy(io.Discard, u.body); err == nil {
				return u.leave()
			}
		}
		if err != nil {
			return invalid("the tar is cut off or malformed %s: %w", where, err)
		}
		if h.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		where = fmt.Sprintf("after entry %.300q", h.Name)
		if err := cmp.Or(add(path.Join("/", h.Name), h), u.spend(entryCost)); err != nil {
			return fmt.Errorf("entry %.300q: %w", h.Name, err)
		}
	}
}

// spend counts bytes that are now in the guest's cache, and empties it when it is due.
func (u *unpacker) spend(n int) error {
	if u.cached += n; u.cached < cacheBudget {
		return nil
	}
	u.cached = 0
	root, err := os.Open("/")
	if err != nil {
		return err
	}
	defer root.Close()
	return cmp.Or(os.NewSyscallError("syncfs", unix.Syncfs(int(root.Fd()))), u.disk.DropCaches())
}

// visit makes the directory name the parent, and returns its path without links.
// reach finds or makes it.
func (u *unpacker) visit(name string, reach func(string) (string, error)) (string, error) {
	if name == u.parent.name {
		return u.parent.path, nil
	}
	if err := u.leave(); err != nil {
		return "", err
	}
	dir, err := reach(name)
	if err != nil {
		return "", err
	}
	u.parent.name, u.parent.path = name, dir
	u.parent.stat, err = lstat(dir)
	return dir, err
}

func (u *unpacker) leave() error {
	dir := u.parent.path
	u.parent.name, u.parent.path = "", ""
	if dir == "" || !u.ours.has(&u.parent.stat) {
		return nil
	}
	return setTime(dir, u.parent.stat.Mtim)
}

// create makes the entry h, which is no hard link, where nothing is.
func (u *unpacker) create(path string, h *tar.Header) error {
	var err error
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		err = u.writeFile(path, unix.O_CREAT|unix.O_EXCL, h)
	case tar.TypeDir:
		err = failed("mkdir", path, unix.Mkdir(path, 0o700))
	case tar.TypeSymlink:
		err = os.Symlink(h.Linkname, path)
	case tar.TypeChar:
		err = makeNode(path, unix.S_IFCHR, h)
	case tar.TypeBlock:
		err = makeNode(path, unix.S_IFBLK, h)
	case tar.TypeFifo:
		err = makeNode(path, unix.S_IFIFO, h)
	default:
		err = invalid("its type %q is unknown", h.Typeflag)
	}
	if err != nil {
		return err
	}
	st, err := lstat(path)
	if err != nil {
		return err
	}
	u.ours.add(&st)
	return setAttributes(path, h)
}

func makeNode(path string, kind uint32, h *tar.Header) error {
	if h.Devmajor>>12 != 0 || h.Devminor>>20 != 0 {
		return invalid("Linux has no device %d:%d", h.Devmajor, h.Devminor)
	}
	return failed("mknod", path, unix.Mknod(path, kind, int(unix.Mkdev(uint32(h.Devmajor), uint32(h.Devminor)))))
}

// writeFile uses a bare descriptor: an os.File costs several more system calls.
func (u *unpacker) writeFile(path string, flags int, h *tar.Header) error {
	fd, err := unix.Open(path, flags|unix.O_WRONLY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return failed("create", path, err)
	}
	defer unix.Close(fd)
	write := u.writeAt
	if isSparse(h) {
		write = u.writeSparse
		if err := unix.Ftruncate(fd, h.Size); err != nil {
			return failed("truncate", path, err)
		}
	}
	for offset := int64(0); offset < h.Size; {
		n, err := io.ReadFull(u.tar, u.buf[:min(int64(len(u.buf)), h.Size-offset)])
		if err != nil {
			return invalid("the tar is cut off or malformed after %d of its %d bytes: %w", offset+int64(n), h.Size, err)
		}
		if err := write(fd, u.buf[:n], offset); err != nil {
			return failed("write", path, err)
		}
		offset += int64(n)
	}
	return nil
}

func isSparse(h *tar.Header) bool {
	return h.Typeflag == tar.TypeGNUSparse || h.PAXRecords["GNU.sparse.major"] != "" || h.PAXRecords["GNU.sparse.size"] != ""
}

func (u *unpacker) writeAt(fd int, data []byte, offset int64) error {
	for rest := data; len(rest) > 0; {
		n, err := unix.Pwrite(fd, rest, offset)
		if err != nil {
			return err
		}
		rest, offset = rest[n:], offset+int64(n)
	}
	return u.spend(len(data))
}

// writeSparse leaves out blocks of zeros, since package tar does not say where the holes are.
func (u *unpacker) writeSparse(fd int, data []byte, offset int64) error {
	for start := 0; start < len(data); start += blockSize {
		block := data[start:min(start+blockSize, len(data))]
		if bytes.Count(block, []byte{0}) == len(block) {
			continue
		}
		if err := u.writeAt(fd, block, offset+int64(start)); err != nil {
			return err
		}
	}
	return nil
}

// setAttributes begins with the owner, as a change of owner clears setuid bits and capabilities.
func setAttributes(path string, h *tar.Header) error {
	if min(h.Uid, h.Gid) < 0 || max(h.Uid, h.Gid) >= math.MaxUint32 {
		return invalid("Linux has no owner %d:%d", h.Uid, h.Gid)
	}
	if err := os.Lchown(path, h.Uid, h.Gid); err != nil {
		return err
	}
	if err := setXattrs(path, h); err != nil {
		return err
	}
	if h.Typeflag != tar.TypeSymlink {
		if err := unix.Chmod(path, uint32(h.Mode&0o7777)); err != nil {
			return failed("chmod", path, err)
		}
	}
	return setTime(path, unix.Timespec{Sec: h.ModTime.Unix(), Nsec: int64(h.ModTime.Nanosecond())})
}

// xattrPrefix starts the PAX records that hold extended attributes.
const xattrPrefix = "SCHILY.xattr."

// setXattrs skips those that Linux has no place for: another system's, and a
// user's on a link or a device.
func setXattrs(path string, h *tar.Header) error {
	for key, value := range h.PAXRecords {
		name, ok := strings.CutPrefix(key, xattrPrefix)
		if !ok {
			continue
		}
		err := unix.Lsetxattr(path, name, []byte(value), 0)
		misplaced := errors.Is(err, unix.EPERM) && strings.HasPrefix(name, "user.")
		if err != nil && !misplaced && !errors.Is(err, unix.ENOTSUP) {
			return failed("set "+name+" on", path, err)
		}
	}
	return nil
}

func listXattrs(path string) ([]string, error) {
	size, err := unix.Llistxattr(path, nil)
	list := make([]byte, max(size, 0))
	if size > 0 {
		size, err = unix.Llistxattr(path, list)
	}
	if err != nil || size == 0 {
		return nil, failed("list the attributes of", path, err)
	}
	return strings.Split(string(list[:size-1]), "\x00"), nil
}
