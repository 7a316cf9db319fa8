package storage

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// mountStaging mounts the staging tmpfs, or resizes the one that a server which
// did not stop cleanly left, and clears away what belonged to running VMs.
func mountStaging(dirs Dirs, size int64) error {
	if err := os.MkdirAll(dirs.staging(), 0o700); err != nil {
		return err
	}
	stale, flags := []string{dirs.work()}, uintptr(unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC)
	if stagingMounted(dirs) {
		stale, flags = []string{dirs.heads(), dirs.vms()}, flags|unix.MS_REMOUNT
	}
	for _, dir := range stale {
		if err := os.RemoveAll(dir); err != nil {
			return err
		}
	}
	// With huge pages SEEK_DATA would report clean pages beside a changed one as changed to zeros.
	options := fmt.Sprintf("size=%d,mode=700,huge=never", size)
	if _, err := os.Stat("/sys/kernel/mm/transparent_hugepage"); err != nil {
		options = fmt.Sprintf("size=%d,mode=700", size)
	}
	if err := unix.Mount("aenv-staging", dirs.staging(), "tmpfs", flags, options); err != nil {
		return fmt.Errorf("mount a tmpfs of %d MiB on %s: %w", size>>20, dirs.staging(), err)
	}
	var errs []error
	for _, dir := range []string{dirs.vms(), dirs.pages(), dirs.Staged(), dirs.heads(), dirs.cuts(), dirs.fuse()} {
		errs = append(errs, os.MkdirAll(dir, 0o700))
	}
	return errors.Join(errs...)
}

func stagingMounted(dirs Dirs) bool {
	var mount, parent unix.Stat_t
	return unix.Stat(dirs.staging(), &mount) == nil && unix.Stat(dirs.run(), &parent) == nil && mount.Dev != parent.Dev
}

// unmountStaging leaves the tmpfs in place while it holds a capture, for the
// next server to commit.
func unmountStaging(dirs Dirs) error {
	staged, err := os.ReadDir(dirs.Staged())
	if err != nil || len(staged) > 0 {
		return err
	}
	if err := unix.Unmount(dirs.staging(), unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount %s: %w", dirs.staging(), err)
	}
	return os.RemoveAll(dirs.work())
}
