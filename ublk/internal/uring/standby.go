package uring

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The states of a standby.
const (
	vacant = iota
	waiting
	called
)

const (
	futexWait = 128 // both are private to the process
	futexWake = 129
)

// standby is the place of one goroutine that has done a job and lingers for the next.
type standby struct {
	state atomic.Uint32
	job   Job // written by the loop before state becomes called
}

// Job may block. It returns a task for the loop.
type Job func() (then func())

// Go starts a job at once, whatever others are running. Only tasks and handlers may call it.
func (l *Loop) Go(job Job) {
	if !l.standby.call(job) {
		l.readied = true
		go l.work(job)
	}
}

func (l *Loop) work(job Job) {
	for job != nil {
		then := job()
		// This comes first, since the task may lead straight to the next job.
		stays := l.standby.state.CompareAndSwap(vacant, waiting)
		if l.Post(then); !stays {
			return
		}
		job = l.standby.await()
	}
}

func (s *standby) call(job Job) bool {
	if s.state.Load() != waiting {
		return false
	}
	if s.job = job; !s.state.CompareAndSwap(waiting, called) {
		s.job = nil
		return false
	}
	s.futex(futexWake, 1)
	return true
}

// await returns nil if no job has come. Either way it vacates the place.
func (s *standby) await() (job Job) {
	for i := 0; i < maxLingers && s.state.Load() == waiting; i++ {
		s.futex(futexWait, waiting)
	}
	if s.state.CompareAndSwap(waiting, vacant) {
		return nil
	}
	job, s.job = s.job, nil
	s.state.Store(vacant)
	return job
}

// futex may return early, which state shows.
func (s *standby) futex(op, value uintptr) {
	_, _, _ = unix.RawSyscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&s.state)), op, value, uintptr(unsafe.Pointer(&linger)), 0, 0)
}
