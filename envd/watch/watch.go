// Package watch reports the changes in a directory or a tree.
//
// It uses inotify itself. fsnotify does not say which directory a rename moved,
// so a tree built on it loses the changes that closely follow one.
//
// Invariants:
//   - Events come in the kernel's order. What a new directory gained before it
//     could be watched is reported as created, once.
//   - An event is never dropped in silence. A watcher that falls too far behind
//     hands over what it has and then fails with ErrOverflow.
//   - Take returns every change that was complete when it was called.
//
// Watcher.mu is the only lock.
package watch

import (
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// Op is a kind of change.
type Op int

// A rename is a Rename of the old name and a Create of the new.
const (
	Create Op = iota + 1
	Write
	Remove
	Rename
	Chmod
)

// maxQueued bounds the events that wait for Take.
const maxQueued = 1 << 16

// ErrOverflow ends a watcher that has had to drop events.
var ErrOverflow = errors.New("too many changes since the events were last read")

// Watcher queues an E for each change.
type Watcher[E any] struct {
	file     *os.File
	raw      syscall.RawConn
	describe func(name string, op Op) E
	ready    chan struct{}
	reader   sync.WaitGroup

	mu    sync.Mutex
	tree  *tree
	queue []E
	err   error
}

// New watches root, and all below it if recursive. describe is called soon after
// each change, with a name relative to root.
func New[E any](root string, recursive bool, describe func(name string, op Op) E) (*Watcher[E], error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("inotify_init", err)
	}
	w := &Watcher[E]{file: os.NewFile(uintptr(fd), "inotify"), describe: describe, ready: make(chan struct{}, 1)}
	w.tree = newTree(fd, root, recursive, w.enqueue)
	if w.raw, err = w.file.SyscallConn(); err == nil {
		err = w.tree.add(".", false)
	}
	if err != nil {
		w.file.Close()
		return nil, fmt.Errorf("watch %s: %w", root, err)
	}
	w.reader.Go(func() {
		_ = w.raw.Read(func(uintptr) bool { return w.collect(math.MaxInt) }) // fails at Close
	})
	return w, nil
}

// collect moves the kernel's events to the queue, in at most the given number
// of reads, and reports whether the watcher is over. Its caller keeps the
// descriptor open.
func (w *Watcher[E]) collect(reads int) (over bool) {
	for more := true; more && !over && reads > 0; reads-- {
		more, over = w.readOnce()
	}
	return over
}

func (w *Watcher[E]) readOnce() (more, over bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err == nil {
		var err error
		if more, err = w.tree.read(); err != nil {
			w.err = err
		}
	}
	if len(w.queue) > 0 || w.err != nil {
		select {
		case w.ready <- struct{}{}:
		default:
		}
	}
	return more, w.err != nil
}

// enqueue is called by the tree, under mu.
func (w *Watcher[E]) enqueue(name string, op Op) {
	if len(w.queue) == maxQueued {
		w.err = ErrOverflow
		return
	}
	w.queue = append(w.queue, w.describe(name, op))
}

// Ready receives when Take may have something to return.
func (w *Watcher[E]) Ready() <-chan struct{} { return w.ready }

// Take returns and clears the queue. It fails only when that is empty.
func (w *Watcher[E]) Take() ([]E, error) {
	// The reader may not have woken yet.
	closed := w.raw.Control(func(uintptr) { w.collect(maxReads) })
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.queue) == 0 {
		return nil, errors.Join(w.err, closed)
	}
	events := w.queue
	w.queue = nil
	return events, nil
}

// Close stops the watcher.
func (w *Watcher[E]) Close() {
	w.mu.Lock()
	w.err = os.ErrClosed // stops a reader that is busy, which closing the file waits for
	w.mu.Unlock()
	w.file.Close()
	w.reader.Wait()
}
