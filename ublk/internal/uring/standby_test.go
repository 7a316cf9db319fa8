package uring

import (
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"runtime"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Gaps of about the length of lingering make calls race with the standby's leaving.
func TestEveryJobRunsOnce(t *testing.T) {
	l := start(t)
	rng := rand.New(rand.NewPCG(1, 2))
	var runs, answers [4000]int
	for i := 0; i < len(runs); {
		var pending sync.WaitGroup
		for end := min(i+1+rng.IntN(3), len(runs)); i < end; i++ {
			n := i
			pending.Add(1)
			l.Post(func() {
				l.Go(func() func() {
					runs[n]++
					return func() { answers[n]++; pending.Done() }
				})
			})
		}
		pending.Wait()
		switch rng.IntN(60) {
		case 0:
			time.Sleep(time.Duration(maxLingers*linger.Nsec - 5e5 + rng.Int64N(1e6)))
		case 1:
			runtime.GC()
		}
	}
	for i := range runs {
		if runs[i] != 1 || answers[i] != 1 {
			t.Fatalf("job %d ran %d times and was answered %d times", i, runs[i], answers[i])
		}
	}
}

// Each job that blocks is started by the answer to one that did not, and so is given to the standby.
func TestBlockedJobsHoldNobodyUp(t *testing.T) {
	l := start(t)
	gate, called := make(chan struct{}), 0
	var pending sync.WaitGroup
	for range 64 {
		blocked := make(chan struct{})
		pending.Add(1)
		block := func() func() {
			close(blocked)
			<-gate
			return pending.Done
		}
		next := func() {
			if l.standby.state.Load() == waiting {
				called++
			}
			l.Go(block)
		}
		l.Post(func() { l.Go(func() func() { return next }) })
		<-blocked
	}
	close(gate)
	pending.Wait()
	if called == 0 {
		t.Error("no job found a standby")
	}
}

func TestAJobMayOutlastItsLoop(t *testing.T) {
	gate, goroutines := make(chan struct{}), runtime.NumGoroutine()
	t.Run("loop", func(t *testing.T) {
		l := start(t)
		l.Run(func() {
			l.Go(func() func() {
				<-gate
				return func() { panic("a task ran after Close") }
			})
		})
	})
	close(gate)
	for runtime.NumGoroutine() > goroutines { // the test's own timeout bounds this
		time.Sleep(time.Millisecond)
	}
}

func TestALoopComesToRest(t *testing.T) {
	l := start(t)
	threads := make(chan int)
	l.Post(func() { l.Go(func() func() { return func() { threads <- unix.Gettid() } }) })
	path := fmt.Sprintf("/proc/self/task/%d/status", <-threads)
	sleeps := func() string {
		status, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return string(regexp.MustCompile(`\bvoluntary_ctxt_switches:\s*\d+`).Find(status))
	}
	for range 100 {
		before := sleeps()
		time.Sleep(50 * time.Millisecond)
		if before != "" && sleeps() == before && l.standby.state.Load() == vacant {
			return
		}
	}
	t.Error("the loop or its standby goes on waking")
}

func TestLingerersHaveSharesOfTheirOwn(t *testing.T) {
	before := runtime.GOMAXPROCS(0)
	t.Run("loop", func(t *testing.T) {
		start(t)
		if got := runtime.GOMAXPROCS(0); got != before+lingerers {
			t.Errorf("GOMAXPROCS went from %d to %d", before, got)
		}
	})
	if after := runtime.GOMAXPROCS(0); after != before {
		t.Errorf("GOMAXPROCS is %d after Close, and was %d", after, before)
	}
}
