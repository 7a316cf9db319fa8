// Package uring runs an io_uring on a thread of its own, for drivers that tie a
// request to the thread that submitted it. It owns the io_uring ABI.
//
// Invariants:
//   - Tasks and handlers run one at a time on the loop's thread, and must not block.
//   - Tasks run in the order they were posted.
//   - Every submitted request reaches its handler once, however many are pending.
//   - A job never waits for another.
//   - A loop that has had nothing to do for 10 ms sleeps in the kernel, without a timer.
//
// Loop.inbox is the only lock, and nothing is called under it.
package uring

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/osthread"
)

// Handler takes a request's result: a negated errno if it failed.
type Handler func(result int32)

// Loop is a ring and the thread that drives it.
type Loop struct {
	bell   *os.File // an eventfd that wakes the thread
	bellFD int
	ended  chan error

	standby standby

	inbox struct {
		sync.Mutex
		tasks  []func()
		asleep bool // the thread will not look at tasks until the bell rings
	}

	// The rest belongs to the thread.
	ring     *ring
	handlers []Handler // by a request's user data
	free     []uint64  // unused places in handlers
	rung     [8]byte   // the bell is read into this
	closing  bool
	readied  bool // a goroutine has been made ready, and waits for this thread's share of GOMAXPROCS
}

// Start starts a loop. Its thread is never used for anything else, so a task may
// change it for good. GOMAXPROCS is higher by two until it is closed.
func Start() (*Loop, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make an eventfd: %w", err)
	}
	l := &Loop{bell: os.NewFile(uintptr(fd), "eventfd"), bellFD: fd, ended: make(chan error, 1)}
	started := make(chan struct{})
	go func() {
		l.ended <- osthread.Run(func() (err error) {
			if l.ring, err = newRing(); err != nil {
				return err
			}
			addProcs(lingerers)
			defer addProcs(-lingerers)
			close(started)
			l.run()
			return l.ring.release.Run()
		})
	}()
	select {
	case <-started:
		return l, nil
	case err := <-l.ended:
		return nil, errors.Join(err, l.bell.Close())
	}
}

// Close waits for pending requests and ends the thread. It does not wait for jobs,
// and what is posted once it has been called may never run.
func (l *Loop) Close() error {
	l.Post(func() {
		l.closing = true
		l.wake() // completes the read of the bell
	})
	return errors.Join(<-l.ended, l.bell.Close())
}

func (l *Loop) run() {
	var listen Handler
	listen = func(int32) {
		if !l.closing {
			l.Submit(read(l.bellFD, l.rung[:]), listen)
		}
	}
	listen(0)
	var tasks []func()
	lingers := 0 // that are left
	for len(l.free) < len(l.handlers) {
		tasks = l.swapTasks(tasks[:0])
		for _, task := range tasks {
			task()
		}
		clear(tasks)
		switch {
		case !l.maySleep():
			l.ring.enter(enterAndReturn)
		case lingers > 0 && !l.readied:
			l.ring.enter(enterAndLinger)
			lingers--
		default:
			l.ring.enter(enterAndWait)
			l.readied = false
		}
		if l.dispatch() {
			lingers = maxLingers
		}
	}
}

func (l *Loop) dispatch() (handled bool) {
	for c, ok := l.ring.pop(); ok; c, ok = l.ring.pop() {
		handle := l.handlers[c.userData]
		l.handlers[c.userData] = nil
		l.free = append(l.free, c.userData)
		handle(c.result)
		handled = true
	}
	return handled
}

func (l *Loop) swapTasks(empty []func()) []func() {
	l.inbox.Lock()
	defer l.inbox.Unlock()
	tasks := l.inbox.tasks
	l.inbox.tasks, l.inbox.asleep = empty, false
	return tasks
}

func (l *Loop) maySleep() bool {
	l.inbox.Lock()
	defer l.inbox.Unlock()
	l.inbox.asleep = len(l.inbox.tasks) == 0
	return l.inbox.asleep
}

var one = binary.NativeEndian.AppendUint64(nil, 1)

func (l *Loop) wake() {
	_, _ = l.bell.Write(one) // fails only once the loop has ended
}

// Post has the loop run task soon.
func (l *Loop) Post(task func()) {
	l.inbox.Lock()
	l.inbox.tasks = append(l.inbox.tasks, task)
	asleep := l.inbox.asleep
	l.inbox.asleep = false
	l.inbox.Unlock()
	if asleep {
		l.wake()
	}
}

// Run has the loop run task, and waits until it has.
func (l *Loop) Run(task func()) {
	done := make(chan struct{})
	l.Post(func() {
		task()
		l.readied = true
		close(done)
	})
	<-done
}

// Submit queues a request. Only tasks and handlers may call it.
func (l *Loop) Submit(e SQE, handle Handler) { l.submit(&e, handle) }

// Flush hands queued requests to the kernel now, and runs the handlers of those
// that it refuses or finishes at once. Only tasks may call it.
func (l *Loop) Flush() {
	for l.ring.unsubmitted() > 0 {
		l.ring.enter(enterAndReturn)
	}
	l.dispatch()
}

func (l *Loop) submit(e *SQE, handle Handler) {
	if last := len(l.free) - 1; last >= 0 {
		e.userData, l.free = l.free[last], l.free[:last]
		l.handlers[e.userData] = handle
	} else {
		e.userData = uint64(len(l.handlers))
		l.handlers = append(l.handlers, handle)
	}
	l.ring.push(e)
}

// Do submits a request and waits for its result. If patience is not zero, the
// request is interrupted that often: it then fails with ECANCELED if it had not
// begun, or with EINTR if it was in a wait that a signal would end.
func (l *Loop) Do(e SQE, patience time.Duration) (int, error) {
	results := make(chan int32, 1)
	done := false // belongs to the thread
	l.Post(func() {
		l.submit(&e, func(result int32) {
			done, l.readied = true, true
			results <- result
		})
	})
	for overdue := time.Tick(patience); ; {
		select {
		case result := <-results:
			if result < 0 {
				return 0, unix.Errno(-result)
			}
			return int(result), nil
		case <-overdue:
			l.Run(func() {
				if !done { // or the user data may be another request's by now
					l.Submit(cancel(e.userData), func(int32) {})
				}
			})
		}
	}
}
