package uring

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"agentenv/internal/undo"
)

const (
	sqEntries = 256
	// The kernel keeps further completions on a list until there is room.
	cqEntries = 4096
	// Kernel workers start on demand. The default limit, four a CPU, would let a
	// few blocked requests hold up the rest.
	maxWorkers = 1024
)

// ring is a pair of queues shared with the kernel. Only the thread that made it
// may use it, and the kernel completes requests only while that thread is in enter.
type ring struct {
	fd             int
	sqHead, sqTail *atomic.Uint32
	cqHead, cqTail *atomic.Uint32
	sqes           []SQE
	cqes           []cqe
	release        undo.Stack
}

func newRing() (_ *ring, err error) {
	p := setupParams{
		cqEntries: cqEntries,
		flags:     setupCQSize | setupSubmitAll | setupSQE128 | setupSingleIssuer | setupDeferTaskrun,
	}
	// Here and below, the kernel uses a pointer argument only during the call.
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, sqEntries, uintptr(unsafe.Pointer(&p)), 0)
	if errno != 0 {
		return nil, setupError(errno)
	}
	r := &ring{fd: int(fd)}
	defer r.release.OnError(&err)
	r.release.Push(func() error { return unix.Close(r.fd) })
	limits := [2]uint32{maxWorkers, maxWorkers}
	_, _, errno = unix.Syscall6(unix.SYS_IO_URING_REGISTER, fd, registerMaxWorkers, uintptr(unsafe.Pointer(&limits)), 2, 0, 0)
	if errno != 0 {
		return nil, fmt.Errorf("set io_uring's worker limit: %w", errno)
	}
	if err := r.mapQueues(&p); err != nil {
		return nil, fmt.Errorf("map io_uring's queues: %w", err)
	}
	return r, nil
}

func setupError(errno unix.Errno) error {
	switch errno {
	case unix.EPERM, unix.EACCES:
		return fmt.Errorf("io_uring is disabled, by the sysctl kernel.io_uring_disabled or a seccomp or security policy: %w", errno)
	case unix.ENOSYS, unix.EINVAL:
		return fmt.Errorf("io_uring is filtered out, missing from this kernel or too old: %w", errno)
	}
	return fmt.Errorf("set up io_uring: %w", errno)
}

func (r *ring) mapQueues(p *setupParams) error {
	rings, err := r.mmap(offsetRings, p.sq.array+4*p.sqEntries) // the index array comes last
	if err != nil {
		return err
	}
	entries, err := r.mmap(offsetSQEs, p.sqEntries*uint32(unsafe.Sizeof(SQE{})))
	if err != nil {
		return err
	}
	r.sqHead, r.sqTail = at[atomic.Uint32](rings, p.sq.head), at[atomic.Uint32](rings, p.sq.tail)
	r.cqHead, r.cqTail = at[atomic.Uint32](rings, p.cq.head), at[atomic.Uint32](rings, p.cq.tail)
	// The kernel sized both mappings for these counts.
	r.sqes = unsafe.Slice(at[SQE](entries, 0), p.sqEntries)
	r.cqes = unsafe.Slice(at[cqe](rings, p.cq.cqes), p.cqEntries)
	for i := range p.sqEntries {
		*at[uint32](rings, p.sq.array+4*i) = i
	}
	return nil
}

func (r *ring) mmap(offset int64, size uint32) ([]byte, error) {
	m, err := unix.Mmap(r.fd, offset, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err == nil {
		r.release.Push(func() error { return unix.Munmap(m) })
	}
	return m, err
}

// at views part of a mapping as a T. The kernel chose the offset, so it is
// aligned; no T holds a pointer; and the mapping lasts as long as the ring.
func at[T any](mapping []byte, offset uint32) *T {
	return (*T)(unsafe.Pointer(&mapping[offset]))
}

func (r *ring) unsubmitted() uint32 { return r.sqTail.Load() - r.sqHead.Load() }

// push queues a request for the next enter.
func (r *ring) push(e *SQE) {
	for int(r.unsubmitted()) == len(r.sqes) {
		r.enter(enterAndReturn)
	}
	tail := r.sqTail.Load()
	r.sqes[tail%uint32(len(r.sqes))] = *e
	r.sqTail.Store(tail + 1)
}

// pop takes the oldest completion, if there is one.
func (r *ring) pop() (cqe, bool) {
	head := r.cqHead.Load()
	if head == r.cqTail.Load() {
		return cqe{}, false
	}
	c := r.cqes[head%uint32(len(r.cqes))]
	r.cqHead.Store(head + 1)
	return c, true
}

// enter submits what is queued and collects completions, waiting for one as how
// does. It may return early, as on a signal; the caller comes round again.
func (r *ring) enter(how func(fd, submit uintptr) unix.Errno) {
	switch errno := how(uintptr(r.fd), uintptr(r.unsubmitted())); {
	case errno == 0, errors.Is(errno, unix.EINTR), errors.Is(errno, unix.ETIME):
	case errors.Is(errno, unix.EAGAIN), errors.Is(errno, unix.EBUSY), errors.Is(errno, unix.ENOMEM):
		time.Sleep(time.Millisecond) // the kernel is short of memory
	default:
		// The ring is broken or a completion was dropped, so somebody would wait
		// for ever. When the process ends, the kernel fails what is pending.
		panic(fmt.Sprintf("io_uring_enter: %v", errno))
	}
}
