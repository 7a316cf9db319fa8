package repo

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// maxStuck bounds the threads that a hung mount can take.
const maxStuck = 1024

var errGivenUp = errors.New("the call was given up")

// watch is the link between a call and the goroutine that does its work.
type watch struct {
	began   time.Time
	moved   atomic.Int64 // when it last made progress, since began
	waiting atomic.Bool  // for a lock
	over    atomic.Bool  // set by whichever of the two finishes first
}

// wanted fails once the caller has been told of a failure.
func (w *watch) wanted() error {
	if w.over.Load() {
		return errGivenUp
	}
	return nil
}

func (w *watch) progress() error {
	w.moved.Store(int64(time.Since(w.began)))
	return w.wanted()
}

// watched runs op on another goroutine, since nothing interrupts a system call on a hung mount.
// op may outlive the call, so it must not touch the caller's memory. It is run again if an NFS handle was stale.
func watched[T any](ctx context.Context, p *posix, op func(*watch) (T, error)) (none T, err error) {
	if err := ctx.Err(); err != nil {
		return none, err
	}
	if p.stuck.Load() >= maxStuck {
		return none, fmt.Errorf("%w: the filesystem at %s has left %d calls unanswered", ErrUnavailable, p.dir, maxStuck)
	}
	type result struct {
		value T
		err   error
	}
	w, done := &watch{began: time.Now()}, make(chan result, 1)
	go func() {
		value, err := op(w)
		for wait := time.Millisecond; errors.Is(err, unix.ESTALE) && time.Since(w.began) < p.timeout/2 && w.wanted() == nil; wait *= 2 {
			time.Sleep(min(wait, p.timeout/4))
			value, err = op(w)
		}
		if w.over.Swap(true) {
			p.stuck.Add(-1)
		}
		done <- result{value, err}
	}()
	timer := time.NewTimer(p.timeout)
	defer timer.Stop()
	for err == nil {
		select {
		case r := <-done:
			return r.value, r.err
		case <-ctx.Done():
			err = ctx.Err()
		case <-timer.C:
			if left := time.Duration(w.moved.Load()) + p.timeout - time.Since(w.began); left > 0 {
				timer.Reset(left)
			} else if w.waiting.Load() {
				err = fmt.Errorf("%w: a lock in %s has not come free in %s", ErrUnavailable, p.dir, p.timeout)
			} else {
				err = fmt.Errorf("%w: the filesystem at %s has not answered in %s", ErrUnavailable, p.dir, p.timeout)
			}
		}
	}
	if w.over.Swap(true) {
		r := <-done
		return r.value, r.err
	}
	p.stuck.Add(1)
	return none, err
}

// lock locks the byte of f that stands for name. Such locks belong to the open file, so
// they exclude goroutines as well as processes, and NFS passes them to its server.
func lock(w *watch, f *os.File, name string, mode int16) (unlock func(), err error) {
	sum := sha256.Sum256([]byte(name))
	set := func(mode int16) error {
		return unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: mode, Start: int64(binary.BigEndian.Uint64(sum[:]) >> 2), Len: 1})
	}
	defer w.waiting.Store(false)
	// A blocking request cannot be called off, and NFS may sleep for 30 s within one.
	for wait := 200 * time.Microsecond; w.wanted() == nil; wait = min(2*wait, 10*time.Millisecond) {
		switch err := set(mode); {
		case err == nil:
			// Closing f frees it too, but not while a child that is being started shares f.
			return func() { _ = set(unix.F_UNLCK) }, nil
		case !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EACCES) && !errors.Is(err, unix.EINTR):
			return nil, fmt.Errorf("lock %s (the filesystem must support fcntl locks): %w", f.Name(), err)
		}
		w.waiting.Store(true)
		time.Sleep(wait/2 + rand.N(wait))
	}
	return nil, errGivenUp
}
