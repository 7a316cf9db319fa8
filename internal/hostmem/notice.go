package hostmem

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// stallTrigger is 20 ms of stalls in 2 s, the shortest window that needs no privilege.
const stallTrigger = "some 20000 2000000\x00"

// noticeGap spaces notices out: a cgroup that is full of cache gives them all the time.
const noticeGap = 20 * time.Millisecond

// A source is a descriptor that the kernel makes ready when it has to reclaim.
type source struct {
	name   string
	fd     int
	events int16
	clear  func(fd int)
}

// Notify sends on notices, until ctx ends, whenever the kernel says that it is
// having to reclaim. That is late, and some kernels never say, so it only adds to Read.
func (m *Meter) Notify(ctx context.Context, notices chan<- struct{}) error {
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	defer r.Close()
	defer w.Close()
	defer context.AfterFunc(ctx, func() { w.Close() })()
	sources := m.sources()
	fds := make([]unix.PollFd, len(sources), len(sources)+1)
	for i, s := range sources {
		defer func() { _ = unix.Close(s.fd) }()
		slog.Debug("the kernel gives notice of memory pressure", "through", s.name)
		fds[i] = unix.PollFd{Fd: int32(s.fd), Events: s.events}
	}
	fds = append(fds, unix.PollFd{Fd: int32(r.Fd()), Events: unix.POLLIN})
	for {
		if _, err := unix.Poll(fds, -1); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return os.NewSyscallError("poll", err)
		}
		for i, s := range sources {
			if fds[i].Revents != 0 {
				s.clear(s.fd)
			}
		}
		select {
		case notices <- struct{}{}:
			time.Sleep(noticeGap)
		case <-ctx.Done():
			return nil
		}
	}
}

// sources are those that this kernel has and allows.
func (m *Meter) sources() (sources []source) {
	add := func(s source, err error) {
		if err == nil {
			sources = append(sources, s)
		}
	}
	add(stalls(filepath.Join(m.proc, "pressure/memory")))
	for _, c := range m.cgroups {
		switch {
		case c.v1:
			add(pressureLevel(c))
		case c.limit() != unlimited:
			add(stalls(c.path("memory.pressure")))
			add(limitEvents(c))
		}
	}
	return sources
}

func stalls(path string) (source, error) {
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return source{}, err
	}
	if _, err := unix.Write(fd, []byte(stallTrigger)); err != nil {
		return source{}, errors.Join(err, unix.Close(fd))
	}
	return source{path, fd, unix.POLLPRI, func(int) {}}, nil
}

func limitEvents(c cgroup) (source, error) {
	path := c.path("memory.events")
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	reread := func(fd int) { _, _ = unix.Pread(fd, make([]byte, 256), 0) }
	if err == nil {
		reread(fd)
	}
	return source{path, fd, unix.POLLPRI, reread}, err
}

func pressureLevel(c cgroup) (source, error) {
	level, err := os.Open(c.path("memory.pressure_level"))
	if err != nil {
		return source{}, err
	}
	defer level.Close()
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return source{}, err
	}
	// Without "local", an ancestor would also speak for every other cgroup under it.
	if err := os.WriteFile(c.path("cgroup.event_control"), fmt.Appendf(nil, "%d %d low,local", fd, level.Fd()), 0); err != nil {
		return source{}, errors.Join(err, unix.Close(fd))
	}
	return source{level.Name(), fd, unix.POLLIN, func(fd int) { _, _ = unix.Read(fd, make([]byte, 8)) }}, nil
}
