package storage

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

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

// ErrStagingFull means that earlier captures have not made room in time.
var ErrStagingFull = errors.New("the staging area is full of captures that are not yet durable")

// space shares the staging tmpfs among captures, so that none runs out of room
// while its guest is frozen.
type space struct {
	dir string

	mu       sync.Mutex
	reserved int64
	freed    chan struct{} // closed and replaced when there may be more room
}

// reserve waits for n bytes. A guest that is large beside the whole area, and
// may well need far less than its worst case, gets half of the area.
func (s *space) reserve(ctx context.Context, n int64) (release func(), err error) {
	for {
		s.mu.Lock()
		var st unix.Statfs_t
		err := unix.Statfs(s.dir, &st)
		n = min(n, int64(st.Blocks)*st.Bsize/2)
		fits, freed := err == nil && int64(st.Bavail)*st.Bsize-s.reserved >= n, s.freed
		if fits {
			s.reserved += n
		}
		s.mu.Unlock()
		if err != nil {
			return nil, err
		}
		if fits {
			return func() { s.wake(n) }, nil
		}
		select {
		case <-freed:
		case <-ctx.Done():
			return nil, ErrStagingFull
		}
	}
}

// wake gives back n reserved bytes, and has waiters look again.
func (s *space) wake(n int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reserved -= n
	close(s.freed)
	s.freed = make(chan struct{})
}
