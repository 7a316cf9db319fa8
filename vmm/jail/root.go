package jail

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// The functions of this file change the calling thread for good.

// build makes the mount namespace, and leaves the thread in it.
func (j *Jail) build() (err error) {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	unix.Umask(0o022) // this thread's alone since the unshare
	if j.mounts, err = os.Open("/proc/thread-self/ns/mnt"); err != nil {
		return err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	root := filepath.Join(j.site.Dir, "root")
	if err := os.Mkdir(root, 0o700); err != nil {
		return err
	}
	if err := unix.Mount("jail", root, "tmpfs", unix.MS_NOSUID, "mode=755,size=64k,nr_inodes=128"); err != nil {
		return os.NewSyscallError("mount", err)
	}
	files, err := j.furnish(root)
	if err != nil {
		return err
	}
	held, err := hold(files)
	defer held.close()
	if err != nil {
		return err
	}
	if err := held.place(root, j.site.UID); err != nil {
		return err
	}
	return pivot(root)
}

// furnish makes what needs no mount, and lists the rest.
func (j *Jail) furnish(root string) (files []File, err error) {
	if j.plan.Jailer != "" {
		if err := furnishOuter(root); err != nil {
			return nil, err
		}
	}
	if !j.plan.Static {
		if files, err = mirrorSystem(filepath.Join(root, j.prefix())); err != nil {
			return nil, err
		}
	}
	files = j.within(append(append(files, File{Name: Stage, Source: j.site.Dir}), j.plan.Files...))
	if j.plan.Jailer != "" {
		return append(files, File{jailerPath, j.plan.Jailer, true}), nil
	}
	for _, device := range append([]string{"/dev/null", "/dev/urandom", "/dev/net/tun"}, j.plan.Devices...) {
		files = append(files, File{Name: device, Source: device})
	}
	return files, nil
}

// prefix is where the VMM's root is in the jail as it is now.
func (j *Jail) prefix() string {
	if j.plan.Jailer != "" && j.process == nil {
		return innerRoot
	}
	return "/"
}

func (j *Jail) within(files []File) (moved []File) {
	for _, f := range files {
		moved = append(moved, File{filepath.Join(j.prefix(), f.Name), f.Source, f.ReadOnly})
	}
	return moved
}

// mirrorSystem copies the links that the dynamic linker may need, and lists the rest.
func mirrorSystem(root string) (files []File, err error) {
	for _, path := range []string{"/usr", "/lib", "/lib64", "/etc/ld.so.cache"} {
		switch target, err := os.Readlink(path); {
		case errors.Is(err, fs.ErrNotExist):
		case err != nil:
			files = append(files, File{path, path, true})
		default:
			if err := os.Symlink(target, filepath.Join(root, path)); err != nil {
				return nil, err
			}
		}
	}
	return files, nil
}

// pivot switches to the new root and lets go of the host's mounts, which the
// jail would otherwise keep alive.
func pivot(root string) error {
	if err := unix.Chdir(root); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	return os.NewSyscallError("umount", unix.Unmount(".", unix.MNT_DETACH))
}

// enter moves the thread into the jail, and takes files along.
func (j *Jail) enter(files []File) error {
	held, err := hold(j.within(files))
	defer held.close()
	if err != nil {
		return err
	}
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	unix.Umask(0o022)
	join := func(fd int) error { return unix.Setns(fd, unix.CLONE_NEWNS) }
	if j.process != nil {
		err = j.process.handle.use(join)
	} else {
		err = join(int(j.mounts.Fd()))
	}
	if err != nil {
		return fmt.Errorf("enter the jail: %w", err)
	}
	return held.place("/", j.site.UID)
}

// heldFile is a File that needs its source's name no more.
type heldFile struct {
	File
	kind uint32
	rdev int
	tree int // a mount of it that is attached nowhere, or -1 for a device
}

type heldFiles []heldFile

func hold(files []File) (held heldFiles, err error) {
	for _, f := range files {
		held = append(held, heldFile{File: f, tree: -1})
		if err := held[len(held)-1].open(); err != nil {
			return held, fmt.Errorf("put %s in the jail: %w", f.Source, err)
		}
	}
	return held, nil
}

func (h *heldFile) open() (err error) {
	var st unix.Stat_t
	if err := unix.Stat(h.Source, &st); err != nil {
		return err
	}
	if h.kind, h.rdev = st.Mode&unix.S_IFMT, int(st.Rdev); h.kind == unix.S_IFCHR || h.kind == unix.S_IFBLK {
		return nil
	}
	if h.tree, err = unix.OpenTree(unix.AT_FDCWD, h.Source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC); err != nil {
		return os.NewSyscallError("open_tree", err)
	}
	attr := unix.MountAttr{Propagation: unix.MS_PRIVATE}
	if h.ReadOnly {
		attr.Attr_set = unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV
	}
	return os.NewSyscallError("mount_setattr", unix.MountSetattr(h.tree, "", unix.AT_EMPTY_PATH, &attr))
}

func (held heldFiles) close() {
	for _, h := range held {
		if h.tree >= 0 {
			unix.Close(h.tree)
		}
	}
}

func (held heldFiles) place(root string, uid int) error {
	for _, h := range held {
		if err := h.place(filepath.Join(root, h.Name), uid); err != nil {
			return fmt.Errorf("put %s in the jail: %w", h.Source, err)
		}
	}
	return nil
}

// place makes a device node that the VMM owns, and mounts anything else.
func (h heldFile) place(at string, uid int) error {
	err := os.MkdirAll(filepath.Dir(at), 0o755)
	switch {
	case err != nil:
	case h.tree < 0:
		if err := unix.Mknod(at, h.kind|0o600, h.rdev); err != nil {
			return err
		}
		return os.Chown(at, uid, uid)
	case h.kind == unix.S_IFDIR:
		err = os.MkdirAll(at, 0o755)
	default:
		err = unix.Mknod(at, unix.S_IFREG|0o600, 0)
	}
	if err != nil {
		return err
	}
	return os.NewSyscallError("move_mount", unix.MoveMount(h.tree, "", unix.AT_FDCWD, at, unix.MOVE_MOUNT_F_EMPTY_PATH))
}
