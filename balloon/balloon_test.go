package balloon

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/procfs"

	"agentenv/envd/api"
	"agentenv/internal/hostmem"
)

const mib = 1 << 20

// node is a host whose guests are only numbers, and whose time is synctest's.
type node struct {
	*Controller
	t      *testing.T
	joined chan struct{}
	stall  chan struct{}

	mu            sync.Mutex
	vms           []*vm
	free          float64
	looks         int
	asking, worst int
}

type vm struct {
	n         *node
	pid       int
	file      string
	cpu       time.Duration
	private   int64
	starved   bool
	takes     time.Duration
	dirty     int64
	refuses   bool
	steps     []string
	diskTrims int
}

func withNode(t *testing.T, after time.Duration, test func(*node)) {
	synctest.Test(t, func(t *testing.T) {
		n := &node{t: t, joined: make(chan struct{}, 1), stall: make(chan struct{}), free: 1}
		n.Controller = start(Config{Guests: n.list, Joined: n.joined, After: after}, n, 2)
		defer n.Close()
		test(n)
	})
}

func (n *node) with(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
}

func (n *node) list() (guests []Guest) {
	n.with(func() {
		n.looks++
		for _, v := range n.vms {
			guests = append(guests, v)
		}
	})
	return guests
}

func (n *node) add(file string) *vm {
	v := &vm{n: n, file: file, private: 3 * mib}
	n.with(func() { v.pid, n.vms = len(n.vms), append(n.vms, v) })
	n.joined <- struct{}{}
	synctest.Wait()
	return v
}

func (v *vm) Footprint() (p hostmem.Process, _ error) {
	v.n.with(func() { p.CPU, p.Written = v.cpu, v.private })
	return p, nil
}

func (n *node) waiting(pid int) (starved bool) {
	n.with(func() { starved = n.vms[pid].starved })
	return starved
}

func (n *node) available() (free float64) {
	n.with(func() { free = n.free })
	return free
}

func (n *node) pageOut(_ context.Context, g Guest, _ Swap) error { return g.(*vm).did("rest") }

func (n *node) watchStalls(ctx context.Context, stalls chan<- struct{}) {
	select {
	case <-n.stall:
		stalls <- struct{}{}
	case <-ctx.Done():
	}
}

func (v *vm) PID() int              { return v.pid }
func (v *vm) Done() <-chan struct{} { return nil }
func (v *vm) Held() bool            { return false }
func (v *vm) MemoryFile() string    { return v.file }

func (v *vm) TrimDisk() error {
	v.n.with(func() { v.diskTrims++ })
	return nil
}

func (v *vm) TrimMemory(worked bool) error {
	return v.did(map[bool]string{false: "file", true: "worked-file"}[worked])
}

func (v *vm) did(step string) error {
	v.n.with(func() { v.steps = append(v.steps, step) })
	return nil
}

func (v *vm) Reclaim(ctx context.Context) (done api.Reclaimed, err error) {
	var takes time.Duration
	v.n.with(func() { v.n.asking++; v.n.worst, takes = max(v.n.worst, v.n.asking), v.takes })
	select {
	case <-time.After(takes):
	case <-ctx.Done():
	}
	v.n.with(func() {
		v.n.asking--
		v.cpu += time.Second
		if done.Dirty = v.dirty; v.refuses {
			err = errors.New("no")
		} else {
			v.private = 12 * mib
		}
	})
	return done, errors.Join(err, v.did("reclaim"))
}

// work uses half a CPU for a time, and grows.
func (v *vm) work(d time.Duration, growth int64) {
	v.n.with(func() { v.private += growth; v.cpu += time.Millisecond })
	for range d / time.Second {
		v.n.with(func() { v.cpu += time.Second / 2 })
		time.Sleep(time.Second)
	}
}

func (v *vm) want(steps string) {
	v.n.t.Helper()
	synctest.Wait()
	var got string
	v.n.with(func() { got, v.steps = strings.Join(v.steps, " "), nil })
	if got != steps {
		v.n.t.Fatalf("guest %d: got the steps %q, want %q", v.pid, got, steps)
	}
}

func TestAGuestIsReclaimedOnceForEachGrowth(t *testing.T) {
	withNode(t, time.Minute, func(n *node) {
		v := n.add("a")
		for range 2 {
			v.work(20*time.Second, 100*mib)
			time.Sleep(55 * time.Second)
			v.want("")
			time.Sleep(10 * time.Second)
			v.want("reclaim")
			time.Sleep(time.Hour)
			v.want("rest worked-file")
		}
	})
}

func TestAGuestThatHasNotGrownIsNeverWoken(t *testing.T) {
	withNode(t, time.Minute, func(n *node) {
		v := n.add("a")
		v.work(4*time.Second, 2*mib)
		time.Sleep(time.Hour)
		n.Squeeze(n.t.Context())
		v.want("rest file")
	})
}

func TestAGuestKeepsItsCachesBetweenCommands(t *testing.T) {
	withNode(t, time.Minute, func(n *node) {
		v := n.add("a")
		for range 10 {
			v.work(2*time.Second, 20*mib)
			time.Sleep(50 * time.Second)
		}
		v.want("")
		n.with(func() {
			if v.diskTrims < 10 {
				t.Errorf("its disk was trimmed %d times", v.diskTrims)
			}
			v.starved = true
		})
		time.Sleep(time.Hour)
		v.want("")
	})
}

func TestAGuestThatGoesBackToWorkIsNotPutToRest(t *testing.T) {
	withNode(t, time.Minute, func(n *node) {
		v := n.add("a")
		v.work(2*time.Second, 100*mib)
		time.Sleep(70 * time.Second)
		v.want("reclaim")
		v.work(10*time.Minute, 0)
		v.want("")
	})
}

func TestPressureShortensTheWait(t *testing.T) {
	for name, press := range map[string]func(*node){
		"little is available": func(n *node) { n.with(func() { n.free = 0.1 }) },
		"tasks stall":         func(n *node) { n.with(func() { n.free = 0.4 }); close(n.stall) },
	} {
		t.Run(name, func(t *testing.T) {
			withNode(t, time.Hour, func(n *node) {
				idle, busy := n.add("a"), n.add("a")
				idle.work(2*time.Second, 100*mib)
				busy.work(20*time.Second, 100*mib)
				idle.want("")
				press(n)
				busy.work(4*time.Second, 0)
				idle.want("reclaim")
				busy.want("")
			})
		})
	}
}

func TestAFileIsTrimmedOnceAllItsGuestsRest(t *testing.T) {
	withNode(t, time.Minute, func(n *node) {
		idle, busy, apart := n.add("a"), n.add("a"), n.add("b")
		busy.work(5*time.Minute, 0)
		idle.want("rest")
		apart.want("rest file")
		time.Sleep(time.Hour)
		n.with(func() { idle.steps = slices.Sorted(slices.Values(append(idle.steps, busy.steps...))) })
		idle.want("file rest")
	})
}

func TestAGuestCannotHaveItselfAskedForEver(t *testing.T) {
	withNode(t, time.Minute, func(n *node) {
		dirty, refusing := n.add("a"), n.add("b")
		n.with(func() { dirty.dirty, refusing.refuses = 1<<40, true })
		dirty.work(0, 100*mib)
		refusing.work(0, 100*mib)
		time.Sleep(time.Hour)
		dirty.want("reclaim reclaim rest worked-file")
		refusing.want("reclaim rest worked-file")
	})
}

func TestSqueezeIsBoundedAndPassesAGuestThatHangs(t *testing.T) {
	withNode(t, 0, func(n *node) {
		var all []*vm
		for i := range 6 {
			v := n.add("a")
			n.with(func() { v.takes = time.Second })
			v.work(0, int64(100-i)*mib)
			all = append(all, v)
		}
		time.Sleep(time.Hour)
		all[0].want("")
		n.Squeeze(n.t.Context())
		for _, v := range all {
			v.want("reclaim")
		}
		if n.worst != 2 {
			t.Errorf("%d guests were asked at once", n.worst)
		}

		time.Sleep(time.Hour)
		n.with(func() { all[0].takes, all[1].takes = time.Hour, time.Hour })
		for _, v := range all {
			v.work(0, 100*mib)
		}
		began := time.Now()
		n.Squeeze(n.t.Context())
		if took := time.Since(began); took > squeezeTime {
			t.Errorf("it took %v", took)
		}
		for _, v := range all[2:] {
			v.want("reclaim")
		}
	})
}

func TestAGuestThatWorksWhileItsJobWaitsIsLeftAlone(t *testing.T) {
	for _, growth := range []int64{0, 100 * mib} { // which have it put to rest, and reclaimed
		withNode(t, time.Minute, func(n *node) {
			v := n.add("a")
			v.work(0, growth)
			time.Sleep(30 * time.Second)
			n.slots <- struct{}{}
			n.slots <- struct{}{}
			time.Sleep(40 * time.Second)
			v.work(time.Minute, 0)
			<-n.slots
			v.want("")
		})
	}
}

func TestAnEmptyNodeIsNotWatched(t *testing.T) {
	withNode(t, time.Minute, func(n *node) {
		time.Sleep(time.Hour)
		n.with(func() {
			if n.looks > 1 {
				t.Errorf("it was looked at %d times", n.looks)
			}
		})
	})
}

func TestBatchesCoverThePrivateMappings(t *testing.T) {
	private, shared := &procfs.ProcMapPermissions{Write: true, Private: true}, &procfs.ProcMapPermissions{Write: true, Shared: true}
	maps := []*procfs.ProcMap{{EndAddr: 100 * mib, Perms: private}, {StartAddr: 100 * mib, EndAddr: 200 * mib, Perms: shared}}
	for i := range uintptr(1000) {
		maps = append(maps, &procfs.ProcMap{StartAddr: (200 + i) * mib, EndAddr: (200+i)*mib + 4096, Perms: private})
	}
	var all uintptr
	for _, batch := range batches(maps) {
		var size uintptr
		for _, r := range batch {
			size += r.length
		}
		if all += size; size > batchBytes || len(batch) > batchRanges {
			t.Errorf("a batch has %d bytes in %d ranges", size, len(batch))
		}
	}
	if want := uintptr(100*mib + 1000*4096); all != want {
		t.Errorf("they cover %d bytes, want %d", all, want)
	}
}
