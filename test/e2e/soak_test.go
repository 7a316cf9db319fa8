package e2e

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"agentenv/internal/failpoint"
)

var (
	soakSeed  = flag.Uint64("soak.seed", 1, "seed of TestModel's operations and faults")
	soakOps   = flag.Int("soak.ops", 45, "least operations that TestModel does")
	soakKills = flag.Int("soak.kills", 4, "least times that it kills the daemon")
)

// The faults that are no failpoint's.
const (
	killDaemon       = "daemon.kill"
	killDaemonTwice  = "daemon-and-its-restart.kill"
	killStorage      = "storage.kill"
	opsBetweenFaults = 4
	// faultPatience is how many turns a failpoint stays armed, before it goes back in the deck.
	faultPatience = 6
)

// faults does harm to a server, one fault at a time, and restarts it.
type faults struct {
	s      *server
	rng    *rand.Rand
	deck   []string
	waited int
	kills  int

	mu          sync.Mutex
	armed       string
	done        map[string]int
	storageDied time.Time // when that was last seen
}

func (s *server) failpoint(fault string) string { return filepath.Join(s.path("failpoints"), fault) }

func (s *server) arm(fault string) {
	must(s.t, os.MkdirAll(s.path("failpoints"), 0o700))
	must(s.t, os.WriteFile(s.failpoint(fault), nil, 0o600))
}

func allFaults() []string {
	all := []string{killDaemon, killDaemon, killDaemon, killDaemonTwice, killStorage}
	for _, point := range slices.Concat(failpoint.Daemon, failpoint.Storage) {
		if all = append(all, string(point)+".kill"); point.CanFail() {
			all = append(all, string(point)+".fail")
		}
	}
	return all
}

func killsStorage(fault string) bool {
	point, kills := strings.CutSuffix(fault, ".kill")
	return fault == killStorage || kills && slices.Contains(failpoint.Storage, failpoint.Point(point))
}

// settle notes that the armed failpoint has acted, if it has. With disarm, none is armed afterwards.
func (f *faults) settle(disarm bool) (armed bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.armed == "" {
		return false
	}
	if disarm && os.Remove(f.s.failpoint(f.armed)) == nil {
		f.deck, f.armed = slices.Insert(f.deck, 0, f.armed), ""
		return false
	}
	if _, err := os.Stat(f.s.failpoint(f.armed)); err == nil {
		return true
	}
	f.noteLocked(f.armed)
	f.armed = ""
	return false
}

func (f *faults) noteLocked(fault string) {
	if f.done[fault]++; killsStorage(fault) {
		f.storageDied = time.Now()
	}
}

// storageDiedSince reports whether what began at a time may have been under way when the storage process was killed.
func (f *faults) storageDiedSince(began time.Time) bool {
	f.settle(false)
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.storageDied.After(began.Add(-time.Second)) // a death takes a moment to be known
}

func (f *faults) next() {
	if f.waited++; f.settle(f.waited > faultPatience) {
		return
	}
	if f.waited = 0; len(f.deck) == 0 {
		f.deck = allFaults()
		f.rng.Shuffle(len(f.deck), func(i, j int) { f.deck[i], f.deck[j] = f.deck[j], f.deck[i] })
	}
	fault := f.deck[len(f.deck)-1]
	f.deck = f.deck[:len(f.deck)-1]
	time.Sleep(f.moment())
	if len(f.s.exited) > 0 { // of the fault before
		f.restart()
	}
	switch fault {
	case killDaemon, killDaemonTwice, killStorage:
		f.kill(fault)
	default:
		f.mu.Lock()
		defer f.mu.Unlock()
		f.armed = fault
		f.s.arm(fault)
	}
}

func (f *faults) moment() time.Duration {
	return time.Duration(f.rng.Int64N(int64(400 * time.Millisecond)))
}

func (f *faults) kill(fault string) {
	f.mu.Lock()
	f.noteLocked(fault)
	f.mu.Unlock()
	if fault == killStorage {
		_ = syscall.Kill(f.s.storagePID(), syscall.SIGKILL) // the fault before may have been quicker
		return
	}
	f.s.crash()
	if f.kills++; fault == killDaemonTwice {
		f.s.launch()
		time.Sleep(f.moment() / 2)
		f.s.crash()
		f.kills++
	}
	f.s.start()
}

// restart is for a daemon that has ended by itself, as only a failpoint may have it do.
func (f *faults) restart() {
	f.settle(true)
	f.s.crash()
	f.kills++
	f.s.start()
}

// TestModel runs random operations at once, while processes die and steps fail, and holds each sandbox to a model.
func TestModel(t *testing.T) {
	slowInLab(t)
	t.Logf("seed %d", *soakSeed)
	s := newServer(t, "--pool-warm", "2")
	f := &faults{s: s, rng: rand.New(rand.NewPCG(*soakSeed, 0)), done: map[string]int{}}
	m := newOracle(s, f)

	ctx, fail := context.WithCancelCause(t.Context())
	defer fail(nil)
	enough, stop := context.WithCancel(ctx)
	defer stop()
	var workers sync.WaitGroup
	finished, ended := make(chan string), make(chan struct{})
	for i := range uint64(modelWorkers) {
		w := worker{m, rand.New(rand.NewPCG(*soakSeed, i+1))}
		workers.Go(func() {
			for enough.Err() == nil {
				op, err := w.step(ctx)
				if err != nil {
					fail(fmt.Errorf("%s: %w", op, err))
					return
				}
				select {
				case finished <- op:
				case <-ctx.Done():
				}
			}
		})
	}
	go func() {
		workers.Wait()
		close(ended)
	}()

	ops, total, began := map[string]int{}, 0, time.Now()
	for running := true; running; {
		select {
		case op := <-finished:
			ops[op]++
			if total++; total >= *soakOps && f.kills >= *soakKills {
				stop()
			} else if total%opsBetweenFaults == 0 {
				f.next()
			}
		case err := <-s.exited:
			s.exited <- err
			f.restart()
		case <-ended:
			running = false
		}
	}
	must(t, context.Cause(ctx))
	f.restart()
	must(t, m.verifyAll(ctx))
	s.lapseCondemnedLists()

	t.Logf("%d operations in %v: %s", total, time.Since(began).Round(time.Second), tally(ops))
	t.Logf("%d kills of the daemon; faults: %s", f.kills, tally(f.done))
	t.Logf("%d sandboxes were running when their storage was killed, and were reported lost", m.losses.Load())
	if total >= 2000 { // which goes through the deck many times
		for _, fault := range allFaults() {
			if f.done[fault] == 0 {
				t.Errorf("%s never acted", fault)
			}
		}
	}
}

// lapseCondemnedLists does what a day would. A collector that is killed leaves its list, since its deletions may yet arrive.
func (s *server) lapseCondemnedLists() {
	lists, _ := filepath.Glob(s.path("repo/collectors/*.*.*"))
	for _, list := range lists {
		_ = os.Chtimes(list, time.Time{}, time.Now().Add(-25*time.Hour)) // a live collector's may have gone
	}
}

func tally(counts map[string]int) string {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%s %d", name, counts[name]))
	}
	return strings.Join(parts, ", ")
}
