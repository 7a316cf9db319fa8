package uring

import (
	"errors"
	"os"
	"sync"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// nop is IORING_OP_NOP.
var nop SQE

func start(t testing.TB) *Loop {
	t.Helper()
	l, err := Start()
	if (errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSYS)) && os.Getenv("AENV_LAB") != "1" {
		t.Skipf("no io_uring here: %v", err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := l.Close(); err != nil {
			t.Error(err)
		}
	})
	return l
}

func pipe(t testing.TB) (r, w int) {
	t.Helper()
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		unix.Close(fds[0])
		unix.Close(fds[1])
	})
	return fds[0], fds[1]
}

// heapBuffer returns a buffer that stays in place until the test ends.
func heapBuffer(t testing.TB, n int) []byte {
	p := make([]byte, n)
	t.Cleanup(func() { clear(p) })
	return p
}

func TestLayouts(t *testing.T) {
	for name, c := range map[string][2]uintptr{
		"sqe":           {unsafe.Sizeof(SQE{}), 128},
		"sqe.user_data": {unsafe.Offsetof(SQE{}.userData), 32},
		"sqe.cmd":       {unsafe.Offsetof(SQE{}.payload), 48},
		"cqe":           {unsafe.Sizeof(cqe{}), 16},
		"params":        {unsafe.Sizeof(setupParams{}), 120},
	} {
		if c[0] != c[1] {
			t.Errorf("%s: %d, want %d", name, c[0], c[1])
		}
	}
}

func TestResultsAndErrors(t *testing.T) {
	l := start(t)
	r, w := pipe(t)
	if _, err := unix.Write(w, []byte("hello")); err != nil {
		t.Fatal(err)
	}
	p := heapBuffer(t, 16)
	if n, err := l.Do(read(r, p), 0); err != nil || string(p[:n]) != "hello" {
		t.Errorf("read %q, %v", p[:n], err)
	}
	if _, err := l.Do(read(w, p), 0); !errors.Is(err, unix.EBADF) {
		t.Errorf("read of a pipe's writing end: %v", err)
	}
	if _, err := l.Do(Command(r, 1, 2, 3), 0); !errors.Is(err, unix.EOPNOTSUPP) {
		t.Errorf("command to a pipe: %v", err)
	}
}

func TestMoreRequestsThanTheQueuesHold(t *testing.T) {
	l := start(t)
	calls := make([]int, 3*cqEntries)
	var pending sync.WaitGroup
	pending.Add(len(calls))
	l.Post(func() {
		for i := range calls {
			l.Submit(nop, func(int32) {
				calls[i]++
				pending.Done()
			})
		}
	})
	pending.Wait()
	for i, n := range calls {
		if n != 1 {
			t.Fatalf("handler %d ran %d times", i, n)
		}
	}
}

func TestTasksRunInOrderOnOneThread(t *testing.T) {
	const posters, each = 8, 2000
	l := start(t)
	var thread int
	l.Run(func() { thread = unix.Gettid() })
	var next [posters]int
	var group sync.WaitGroup
	for p := range posters {
		group.Go(func() {
			for i := range each {
				post := l.Post
				if i%10 == 9 {
					post = l.Run // lets the loop fall asleep, so a lost wake-up would hang
				}
				post(func() {
					if next[p] != i || unix.Gettid() != thread {
						t.Errorf("task %d ran as number %d on thread %d, not %d", i, next[p], unix.Gettid(), thread)
					}
					next[p]++
				})
			}
		})
	}
	group.Wait()
}

func TestFlushRunsHandlers(t *testing.T) {
	l := start(t)
	l.Run(func() {
		var got int32
		l.Submit(Command(-1, 0), func(result int32) { got = result })
		l.Flush()
		if got != -int32(unix.EBADF) {
			t.Errorf("result %d, want -EBADF", got)
		}
	})
}

func TestBlockedRequestsSurviveSignalsAndHoldNobodyUp(t *testing.T) {
	const blocked = 64
	l := start(t)
	r, w := pipe(t)
	p := heapBuffer(t, blocked)
	results := make(chan int32, blocked)
	var thread int
	l.Run(func() {
		thread = unix.Gettid()
		for i := range blocked {
			l.Submit(read(r, p[i:i+1]).OnWorker(), func(result int32) { results <- result })
		}
	})
	for range 200 {
		if err := unix.Tgkill(os.Getpid(), thread, unix.SIGURG); err != nil {
			t.Fatal(err)
		}
		if _, err := l.Do(nop.OnWorker(), 0); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := unix.Write(w, make([]byte, blocked)); err != nil {
		t.Fatal(err)
	}
	for range blocked {
		if result := <-results; result != 1 {
			t.Errorf("read returned %d", result)
		}
	}
}

func TestPatienceInterrupts(t *testing.T) {
	l := start(t)
	r, _ := pipe(t)
	_, err := l.Do(read(r, heapBuffer(t, 1)).OnWorker(), time.Millisecond)
	if !errors.Is(err, unix.ECANCELED) && !errors.Is(err, unix.EINTR) {
		t.Errorf("got %v", err)
	}
}

func TestCloseReleasesDescriptors(t *testing.T) {
	count := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		if err != nil {
			t.Fatal(err)
		}
		return len(entries)
	}
	before := count()
	t.Run("loop", func(t *testing.T) { start(t) })
	if after := count(); after != before {
		t.Errorf("%d descriptors, %d before", after, before)
	}
}

// BenchmarkRelay is the path of a block request without the driver: the kernel
// wakes a loop, a new goroutine does the work, and the loop answers.
func BenchmarkRelay(b *testing.B) {
	type lane struct{ request, reply int }
	var lanes []lane
	for range 2 {
		l := start(b)
		requests, request := pipe(b)
		reply, replies := pipe(b)
		lanes = append(lanes, lane{request, reply})
		p := heapBuffer(b, 1)
		var serve Handler
		answer := func() {
			_, _ = unix.Write(replies, p)
			l.Submit(read(requests, p), serve)
		}
		serve = func(result int32) {
			if result == 1 && p[0] == 1 {
				l.Go(func() func() { return answer })
			}
		}
		l.Run(func() { l.Submit(read(requests, p), serve) })
		defer unix.Write(request, []byte{0}) //nolint:errcheck // ends the last read
	}
	p := []byte{1}
	for i := 0; b.Loop(); i++ {
		lane := lanes[i%len(lanes)]
		if _, err := unix.Write(lane.request, p); err != nil {
			b.Fatal(err)
		}
		if _, err := unix.Read(lane.reply, p); err != nil {
			b.Fatal(err)
		}
	}
}
