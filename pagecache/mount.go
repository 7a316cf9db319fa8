package pagecache

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	pageSize = 4096
	maxIO    = 1 << 20

	// readahead is how much a cold fault reads. The round trip costs as much as
	// about seven pages do, so eight keep a fault within twice the least it can
	// cost. More would mostly cache pages that no guest asks for.
	readahead = 8 * pageSize

	// maxBackground bounds the readahead requests in flight on the whole mount. When
	// it is reached faults queue, so it must be more than slow files can hold up.
	maxBackground = 4096

	// deadAfter is how long a server may take to answer Clear before it counts as dead.
	deadAfter = 5 * time.Second
)

// Mount serves an empty export at dir, which it creates if need be. It needs CAP_SYS_ADMIN.
func Mount(dir string) (*FS, error) {
	fs, err := mount(dir)
	if err != nil {
		return nil, fmt.Errorf("mount FUSE export at %s: %w", dir, err)
	}
	return fs, nil
}

func mount(dir string) (*FS, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if err := prepare(dir); err != nil {
		return nil, err
	}
	device, err := attach(dir)
	if err != nil {
		return nil, err
	}
	fs := &FS{dir: dir, files: newTable()}
	fs.close = sync.OnceValue(fs.unmount)
	// This form of path hands the descriptor over to go-fuse.
	fs.server, err = fuse.NewServer(newHandler(fs), fmt.Sprintf("/dev/fd/%d", device), &fuse.MountOptions{
		MaxWrite:                 maxIO,
		MaxReadAhead:             readahead,
		MaxBackground:            maxBackground,
		ExplicitDataCacheControl: true,
		DisableXAttrs:            true, // told so once, the kernel stops asking before each write
		DisableReadDirPlus:       true,
		DisableSplice:            true, // a pipe is too small for maxIO
		Logger:                   slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
		PanicHandler:             logPanic,
	})
	if err != nil {
		return nil, errors.Join(err, detach(dir))
	}
	fs.running.Go(fs.server.Serve)
	return fs, nil
}

// prepare makes dir, and refuses to cover another server's mount.
func prepare(dir string) error {
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, dir, unix.AT_STATX_DONT_SYNC, 0, &stat); err != nil {
		return os.MkdirAll(dir, 0o700)
	}
	if stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0 {
		return nil
	}
	var mounted unix.Statfs_t
	if err := unix.Statfs(dir, &mounted); err != nil {
		return fmt.Errorf("something is mounted there already: %w", err)
	}
	if mounted.Type == unix.FUSE_SUPER_MAGIC {
		return fmt.Errorf("another server is mounted there: %w", unix.EBUSY)
	}
	return nil
}

// attach mounts a new connection at dir and returns its descriptor. go-fuse's
// DirectMount does the same without O_CLOEXEC, and a child that inherited the
// descriptor would leave every guest hanging if the server died.
func attach(dir string) (int, error) {
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("open /dev/fuse: %w", err)
	}
	options := fmt.Sprintf("fd=%d,rootmode=%o,user_id=%d,group_id=%d,max_read=%d,allow_other,default_permissions",
		device, unix.S_IFDIR, os.Geteuid(), os.Getegid(), maxIO)
	if err := unix.Mount("aenv", dir, "fuse.aenv", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOATIME, options); err != nil {
		return -1, errors.Join(err, unix.Close(device))
	}
	return device, nil
}

// detach unmounts dir however busy it is. Forcing it breaks the connection, for
// open files and bind mounts too, and fails the requests that are waiting.
func detach(dir string) error {
	if err := unix.Unmount(dir, unix.MNT_FORCE|unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount %s: %w", dir, err)
	}
	return nil
}

// Close unmounts the export even if files are open, and waits for the reads and
// writes that have reached a layer or volume. Closing again does nothing more.
func (fs *FS) Close() error { return fs.close() }

func (fs *FS) unmount() error {
	files := fs.files.close()
	err := detach(fs.dir)
	for _, f := range files {
		f.busy.Wait()
	}
	if err == nil { // otherwise the connection may live on, and the loop with it
		fs.running.Wait()
	}
	return err
}

// Clear detaches the mounts that dead servers left at dir. It leaves a mount that
// answers alone, and it is no error if dir has no mount or does not exist.
func Clear(dir string) error {
	for abandoned(dir) {
		if err := detach(dir); err != nil {
			return err
		}
	}
	return nil
}

// abandoned reports whether dir is a FUSE mount that nothing serves. A server
// killed while the kernel was waiting for its answer can stay stuck in its exit,
// with the connection open, so silence counts too.
func abandoned(dir string) bool {
	answer := make(chan error, 1)
	go func() { answer <- unix.Statfs(dir, new(unix.Statfs_t)) }() // at the latest, detach ends it
	select {
	case err := <-answer:
		return errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED)
	case <-time.After(deadAfter):
		return true
	}
}
