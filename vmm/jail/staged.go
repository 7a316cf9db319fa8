package jail

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// A VMM owns its directory, so it is not trusted about what kind of file a name there is.

// ReadStaged reads a file of at most limit bytes that the VMM wrote.
func ReadStaged(path string, limit int64) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if st, err := f.Stat(); err != nil || !st.Mode().IsRegular() || st.Size() == 0 || st.Size() > limit {
		return nil, fmt.Errorf("%s is not a regular file of 1 to %d bytes", path, limit)
	}
	return io.ReadAll(io.LimitReader(f, limit))
}

// DialStaged connects to the VMM's socket. A link in its place refuses the connection.
func DialStaged(ctx context.Context, path string) (net.Conn, error) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer func() { _ = unix.Close(fd) }()
	conn, err := new(net.Dialer).DialContext(ctx, "unix", fmt.Sprint("/proc/self/fd/", fd))
	if err != nil {
		return nil, fmt.Errorf("socket %s: %w", path, err)
	}
	return conn, nil
}
