package e2e

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"agentenv/internal/e2b"
	"agentenv/internal/hostmem"
	"agentenv/internal/testenv"
)

func TestAForkOutgrowsItsNode(t *testing.T) {
	slow(t)
	r := newEmptyRig(t)
	small, others := r.addMember("--memory-reserve-mb", strconv.Itoa(reserveMB)), []*member{r.addMember(), r.addMember()}
	meter, err := hostmem.Open()
	must(t, err)
	own, v1 := meter.OwnCgroup()
	confined := confined{small.server, testenv.NewCgroup(t, own, v1)}
	r.startMembers()
	small.stop()
	confined.cgroup.Inside(small.start)
	r.awaitReady()

	source, paused := r.on(small, nil), r.parked(small)
	source.note("source")
	confined.leave(4)
	children, owners := 6, map[*member]int{}
	if testenv.InLab() { // one emulated processor cannot read the store for more before their starts time out
		children = 2
	}
	for i, child := range source.fork(children) {
		equal(t, child.note(strconv.Itoa(i)), fmt.Sprint("source ", i))
		owners[r.ownerOf(child, "running")]++
	}
	if owners[others[0]]+owners[others[1]] < children/2 {
		t.Errorf("the small node has %d of the %d children", owners[small], children)
	}

	// It refuses creates too, and gives up a pause that it has no room to resume.
	confined.leave(1.5)
	paused.resume()
	equal(t, paused.note("resumed"), "parked resumed")
	equal(t, r.ownerOf(paused, "running") != small && r.ownerOf(r.api.create(nil), "running") != small, true)
	confined.cgroup.Limit(1 << 30)
	equal(t, source.note("on"), "source on")
}

func TestANodeDrainsAsItStops(t *testing.T) {
	slow(t)
	r := newRig(t, "--drain-on-stop", "10m")
	m := r.members[0]
	b := r.on(m, nil)
	b.note("before")
	m.stop()
	equal(t, b.note("after"), "before after")
	m.start()
	r.awaitReady()
	equal(t, r.ownerOf(b, "running") != m, true)

	// A node's pauses may be running elsewhere, so it cannot simply leave with them.
	r.parked(m)
	must(t, m.signal(syscall.SIGUSR2))
	alone := slices.DeleteFunc(slices.Clone(m.args), func(arg string) bool { return slices.Contains(r.flags, arg) })
	m.spawn(append([]string{"serve", "--listen", "127.0.0.1:0"}, alone...)...)
	equal(t, <-m.exited != nil && strings.Contains(m.read("server.log"), "drain the node before it leaves"), true)
	m.start()
	r.awaitReady()
}

// Each worker pauses and resumes a sandbox through either gateway, and counts in it, while all else fails in turn.
// A sandbox that ran in two places, or went back, would lose a number.
func TestClusterChurn(t *testing.T) {
	longOnACluster(t)
	const workers, faults = 3, 36
	r := newRig(t)
	var over atomic.Bool
	var working sync.WaitGroup
	boxes, counts := make([]box, workers), make([]int, workers)
	for i := range boxes {
		boxes[i] = r.on(r.members[i], nil)
		working.Go(func() { counts[i] = r.keepCounting(boxes[i], rand.New(rand.NewPCG(1, uint64(i))), &over) })
	}
	func() {
		defer working.Wait()
		defer over.Store(true)
		random := rand.New(rand.NewPCG(2, 0))
		for i := 0; i < faults && !t.Failed(); i++ {
			r.disturb(i, random)
		}
	}()
	r.awaitReady()
	for i, b := range boxes {
		eventually(t, b.tryResume)
		equal(t, b.run("cat /dev/shm/count"), strconv.Itoa(counts[i]))
		r.ownerOf(b, "running")
	}
	r.awaitGuests(workers)
	moves := 0
	for _, m := range r.members {
		moves += strings.Count(m.read("server.log"), `msg="sandbox arrived"`)
	}
	t.Logf("the sandboxes counted to %v, and moved %d times", counts, moves)
	equal(t, slices.Min(counts) > 3 && moves > 3, true)
}

func (r *rig) disturb(turn int, random *rand.Rand) {
	m, while := r.members[random.IntN(len(r.members))], func() { time.Sleep(time.Duration(random.IntN(4000)) * time.Millisecond) }
	drain := func(method string) {
		eventually(r.t, func() error { return r.api.try(method, "/nodes/"+m.id+"/drain", nil) })
	}
	drain("POST")
	while()
	switch turn % 6 {
	case 0:
		r.etcd.Kill()
		while()
		must(r.t, r.etcd.Start())
	case 1:
		p := slices.Concat(r.gateways, r.schedulers)[random.IntN(4)]
		p.crash()
		while()
		p.start()
	case 2, 3: // the one that gives, or one that takes
		crashed := r.members[random.IntN(len(r.members))]
		crashed.crash()
		while()
		crashed.start()
	case 4:
		heal := r.members[random.IntN(len(r.members))].cutOff()
		time.Sleep(8 * time.Second)
		while()
		heal()
	}
	drain("DELETE")
}

// keepCounting returns the last number that it wrote.
func (r *rig) keepCounting(b box, random *rand.Rand, over *atomic.Bool) (count int) {
	persist := func(do func(box) error) bool {
		for start := time.Now(); ; time.Sleep(200 * time.Millisecond) {
			err := do(b.via(r.gateways[random.IntN(2)].server))
			if status := e2b.Status(err); err != nil && (status == 404 || status == 410 || errors.Is(err, errMiscount) || time.Since(start) > 5*time.Minute) {
				r.t.Errorf("sandbox %s at %d: %v", b.ID, count, err)
				return false
			} else if err == nil {
				return true
			}
		}
	}
	step := func(b box) error {
		if err := b.tryResume(); err != nil {
			return err
		}
		// A try whose reply was lost may have written it already.
		was, err := b.s.Envd(b.Sandbox).Run(r.t.Context(), fmt.Sprintf(`cd /dev/shm; was=$(cat count 2>/dev/null || echo 0); echo $was; [ $was != %d ] || { echo %d >$$ && mv $$ count; }`, count, count+1))
		if n, _ := strconv.Atoi(strings.TrimSpace(was)); err == nil && n != count && n != count+1 {
			return fmt.Errorf("%w: it has %s", errMiscount, was)
		}
		return err
	}
	pause := func(b box) error {
		if err := b.s.try("POST", b.Path()+"/pause", nil); e2b.Status(err) != 409 {
			return err
		}
		return nil
	}
	for !over.Load() && persist(step) {
		if count++; random.IntN(3) > 0 && !persist(pause) {
			break
		}
		time.Sleep(time.Duration(random.IntN(3000)) * time.Millisecond)
	}
	return count
}

var errMiscount = errors.New("the count is wrong")
