package boot

import (
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"agentenv/envd/api"
)

const newRoot = "/disk"

// MountRoot makes the writable disk the root. A disk that does not mount
// changes nothing; after that, further calls repeat the first one's result.
func (m *Machine) MountRoot() error {
	m.root.Lock()
	defer m.root.Unlock()
	if m.root.entered {
		return m.root.err
	}
	if err := m.mountDisk(quietOptions); err != nil {
		return err
	}
	m.root.entered = true
	if m.root.err = switchRoot(); m.root.err != nil {
		return m.root.err
	}
	warn(errors.Join(sharedDir("/tmp"), showModules(), configureNames("/etc", namesDir)))
	return nil
}

// warn logs a failure that must not keep a user from a disk, such as a full one.
func warn(err error) {
	if err != nil {
		log.Printf("prepare the root disk: %v", err)
	}
}

// switchRoot enters newRoot and takes the kernel's filesystems along. They are
// moved by descriptor, afterwards, so that the image's symlinks resolve in the image.
func switchRoot() error {
	var trees []*os.File
	for _, dir := range []string{"/proc", "/sys", "/dev"} {
		tree, err := os.Open(dir)
		if err != nil {
			return err
		}
		defer tree.Close()
		trees = append(trees, tree)
	}
	if err := os.Chdir(newRoot); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return fmt.Errorf("move the root mount: %w", err)
	}
	if err := unix.Chroot("."); err != nil {
		return os.NewSyscallError("chroot", err)
	}
	for _, tree := range trees {
		if err := os.MkdirAll(tree.Name(), 0o755); err != nil {
			return err
		}
		err := unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, tree.Name(), unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
		if err != nil {
			return fmt.Errorf("move %s: %w", tree.Name(), err)
		}
	}
	return nil
}

// showModules puts the tools drive's modules where the image's own modprobe
// looks. A disk with no /lib is left alone: a layer may yet make that a symlink.
func showModules() error {
	if _, err := os.Stat("/lib"); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var uts unix.Utsname
	if err := unix.Uname(&uts); err != nil {
		return os.NewSyscallError("uname", err)
	}
	release := unix.ByteSliceToString(uts.Release[:])
	return mount(filepath.Join(api.ToolsDir, api.ToolsModules, release), "/lib/modules/"+release, "", unix.MS_BIND, "")
}
