package storage

import (
	"context"
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// ErrStagingFull means that earlier captures have not made room in time.
var ErrStagingFull = errors.New("the staging area is full of captures that are not yet durable")

// space shares the staging tmpfs among captures, so that none runs out of room
// for want of waiting.
type space struct {
	dirs  Dirs
	turn  chan struct{} // held by the first in line, so that small captures do not starve a large one
	freed chan struct{} // tells it to look again

	mu       sync.Mutex
	reserved int64
}

func newSpace(dirs Dirs) *space {
	return &space{dirs: dirs, turn: make(chan struct{}, 1), freed: make(chan struct{}, 1)}
}

// reserve waits for n bytes, which is a capture's worst case. Once waiting can
// free nothing more, it lets the capture try with the room that there is.
func (s *space) reserve(ctx context.Context, n int64) (release func(), err error) {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return nil, ErrStagingFull
	}
	for {
		if taken, err := s.take(n); err != nil {
			return nil, err
		} else if taken {
			return func() { s.wake(n) }, nil
		}
		select {
		case <-s.freed:
		case <-ctx.Done():
			return nil, ErrStagingFull
		}
	}
}

func (s *space) take(n int64) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var st unix.Statfs_t
	if err := unix.Statfs(s.dirs.staging(), &st); err != nil {
		return false, err
	}
	if int64(st.Bavail)*st.Bsize-s.reserved < n {
		if staged, err := os.ReadDir(s.dirs.pages()); err != nil || len(staged) > 0 || s.reserved > 0 {
			return false, err
		}
	}
	s.reserved += n
	return true, nil
}

// StagedBytes is how much memory staging holds, or zero if that cannot be told.
func (c *Client) StagedBytes() int64 {
	var st unix.Statfs_t
	_ = unix.Statfs(c.dirs.staging(), &st)
	return int64(st.Blocks-st.Bfree) * st.Bsize
}

// wake gives back n reserved bytes, and has the first in line look again.
func (s *space) wake(n int64) {
	s.mu.Lock()
	s.reserved -= n
	s.mu.Unlock()
	select {
	case s.freed <- struct{}{}:
	default:
	}
}
