package jail

import (
	"encoding/binary"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// changeDelay bounds what a guest that floods its console costs the server.
const changeDelay = 50 * time.Millisecond

// notifier tells of changes to files. There is one, since a user may have few inotify instances.
type notifier struct {
	fd       int
	complain sync.Once

	mu      sync.Mutex
	waiting map[int]func() // by watch
}

// changes starts the notifier, which runs for as long as the program does.
var changes = sync.OnceValue(func() *notifier {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	n := &notifier{fd: fd, waiting: map[int]func(){}}
	if err != nil {
		n.warn(err)
	} else {
		go n.relay(os.NewFile(uintptr(fd), "inotify"))
	}
	return n
})

func (n *notifier) warn(err error) {
	n.complain.Do(func() {
		slog.Warn("inotify failed, so the panic of a guest that has written much to its console may go unquoted", "error", err)
	})
}

// once has then called changeDelay after f next changes. It returns the watch, or 0.
func (n *notifier) once(f *os.File, then func()) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	watch, err := unix.InotifyAddWatch(n.fd, fmt.Sprint("/proc/self/fd/", f.Fd()), unix.IN_MODIFY|unix.IN_ONESHOT)
	if err != nil {
		n.warn(err)
		return 0
	}
	n.waiting[watch] = then
	return watch
}

func (n *notifier) cancel(watch int) {
	if n.take(watch) != nil {
		_, _ = unix.InotifyRmWatch(n.fd, uint32(watch)) // fails if it has just fired
	}
}

func (n *notifier) take(watch int) func() {
	n.mu.Lock()
	defer n.mu.Unlock()
	defer delete(n.waiting, watch)
	return n.waiting[watch]
}

func (n *notifier) relay(events *os.File) {
	for buf := make([]byte, 4096); ; {
		size, err := events.Read(buf)
		if err != nil {
			n.warn(err)
			return
		}
		for event := range slices.Chunk(buf[:size], unix.SizeofInotifyEvent) { // a file's events have no name
			if then := n.take(int(binary.NativeEndian.Uint32(event))); then != nil {
				time.AfterFunc(changeDelay, then)
			}
		}
	}
}
