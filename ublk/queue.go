package ublk

import (
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"

	"agentenv/internal/buffer"
	"agentenv/ublk/internal/driver"
	"agentenv/ublk/internal/uring"
)

// maxBatched is the largest write that waits its turn. Writes to one file do so
// in the kernel anyway, and a worker for each would cost more than the write.
const maxBatched = 64 << 10

// queue is a set of slots that one loop serves.
type queue struct {
	device *Device
	loop   *uring.Loop
	slots  []slot

	// The rest belongs to the loop.
	err     error       // why a fetch failed
	writes  []uring.Job // small ones, for the next batch
	writing bool        // a batch is under way
}

// slot goes round: fetching, then busy while a worker has its request, then
// fetching again, until the kernel fails a fetch.
type slot struct {
	driver.Slot
	queue *queue
	busy  bool // belongs to the loop
	// These methods are bound once, since binding allocates.
	onFetch    uring.Handler
	givePieces func([][]byte) error
}

func newQueue(d *Device, loop *uring.Loop, slots []driver.Slot) *queue {
	q := &queue{device: d, loop: loop, slots: make([]slot, len(slots))}
	for i, s := range slots {
		q.slots[i] = slot{Slot: s, queue: q, givePieces: s.GivePieces}
		q.slots[i].onFetch = q.slots[i].fetched
	}
	return q
}

// start returns once the kernel has every slot. It reports a refused fetch, for
// which starting the device would wait for ever.
func (q *queue) start() (err error) {
	q.device.fetches.Add(len(q.slots))
	q.loop.Run(func() {
		for i := range q.slots {
			s := &q.slots[i]
			q.loop.Submit(s.Fetch(), s.onFetch)
		}
		q.loop.Flush()
		err = q.err
	})
	return err
}

// failPending answers the requests that workers have. It runs on the loop.
func (q *queue) failPending() {
	for i := range q.slots {
		q.slots[i].finish(status(unix.EIO, 0))
	}
	q.loop.Flush()
}

// fetched runs on the loop when the slot has a request, or will have no more.
func (s *slot) fetched(result int32) {
	d := s.queue.device
	if result < 0 {
		s.queue.err = fmt.Errorf("fetch a request: %w", unix.Errno(-result))
		d.fetches.Done()
		return
	}
	s.busy = true
	r := s.Request()
	switch {
	case d.aborted.Load():
		s.finish(status(unix.EIO, 0))
	case s.readCached(r):
		s.finish(status(nil, r.Length))
	case r.Op == driver.OpWrite && r.Length <= maxBatched:
		s.queue.writes = append(s.queue.writes, s.job(r))
		s.queue.startWrites()
	default:
		s.queue.loop.Go(s.job(r))
	}
}

// startWrites gives one worker the small writes that have gathered, unless one has some still.
func (q *queue) startWrites() {
	batch := q.writes
	if q.writing || len(batch) == 0 {
		return
	}
	q.writes, q.writing = nil, true
	q.loop.Go(func() func() {
		answers := make([]func(), len(batch))
		for i, write := range batch {
			answers[i] = write()
		}
		return func() {
			for _, answer := range answers {
				answer()
			}
			q.writing = false
			q.startWrites()
		}
	})
}

// job has the backend serve a request. After an abort, its answer does nothing.
func (s *slot) job(r driver.Request) uring.Job {
	return func() func() {
		d, result := s.queue.device, status(unix.EIO, 0)
		d.using.RLock()
		defer d.using.RUnlock()
		if !d.aborted.Load() {
			result = s.serve(r)
		}
		return func() { s.finish(result) }
	}
}

// finish answers the slot's request, unless failPending has. It runs on the loop.
func (s *slot) finish(result int32) {
	if s.busy {
		s.busy = false
		s.queue.loop.Submit(s.Commit(result), s.onFetch)
	}
}

func (s *slot) readCached(r driver.Request) bool {
	cached := s.queue.device.cached
	if cached == nil || r.Op != driver.OpRead {
		return false
	}
	buf := buffer.Get(r.Length)
	defer buffer.Put(buf)
	return cached.PassCached(*buf, r.Offset, s.givePieces)
}

// serve runs on a worker.
func (s *slot) serve(r driver.Request) int32 {
	backend := s.queue.device.backend
	switch r.Op {
	case driver.OpRead:
		return status(s.read(r), r.Length)
	case driver.OpWrite:
		return status(s.write(r), r.Length)
	case driver.OpFlush:
		return status(backend.Err(), 0)
	case driver.OpDiscard, driver.OpWriteZeroes:
		return status(backend.Zero(r.Offset, r.Length), 0)
	}
	return -int32(unix.EOPNOTSUPP)
}

func (s *slot) read(r driver.Request) error {
	d := s.queue.device
	buf := buffer.Get(r.Length)
	defer buffer.Put(buf)
	d.using.RUnlock()
	n, err := d.backend.ReadAt(*buf, r.Offset)
	d.using.RLock()
	switch {
	case err != nil && !errors.Is(err, io.EOF): // io.EOF may come with the last byte
		return err
	case n != len(*buf), d.aborted.Load():
		return unix.EIO
	}
	return s.Give(*buf)
}

func (s *slot) write(r driver.Request) error {
	d := s.queue.device
	buf := buffer.Get(r.Length)
	defer buffer.Put(buf)
	if err := s.Take(*buf); err != nil {
		return err
	}
	// After an abort the slot may hold a later request, and buf that one's data.
	if d.aborted.Load() {
		return unix.EIO
	}
	n, err := d.backend.WriteAt(*buf, r.Offset)
	if err == nil && n != len(*buf) {
		return io.ErrShortWrite
	}
	return err
}

// status is the kernel's form of an outcome. Other errnos are not passed on,
// since the block layer takes some to mean "try again" or "unsupported".
func status(err error, moved int64) int32 {
	switch {
	case err == nil:
		return int32(moved)
	case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT):
		return -int32(unix.ENOSPC)
	}
	return -int32(unix.EIO)
}
