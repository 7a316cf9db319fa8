package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/sync/errgroup"

	"agentenv/internal/hostmem"
	"agentenv/internal/testenv"
)

const reserveMB = 64

// confined is a server in a memory cgroup of its own.
type confined struct {
	*server
	cgroup testenv.Cgroup
}

func newConfined(t *testing.T, args ...string) (c confined) {
	must(t, os.RemoveAll(cloneSeed(t, testenv.VMM(t)))) // the seed is made outside
	meter, err := hostmem.Open()
	must(t, err)
	own, v1 := meter.OwnCgroup()
	c.cgroup = testenv.NewCgroup(t, own, v1)
	c.cgroup.Inside(func() {
		c.server = newServer(t, append(args, "--memory-reserve-mb", strconv.Itoa(reserveMB), "--log-level", "debug")...)
	})
	return c
}

// leave moves the limit so that about so many reserves are available.
func (c confined) leave(reserves float64) {
	c.cgroup.Limit(c.load().Memory.UsedBytes + int64(reserves*reserveMB)<<20)
	c.load() // which has the server measure: no guest could have taken so much so fast
}

type nodeLoad struct {
	Memory struct {
		TotalBytes, UsedBytes, AvailableBytes, GuestBytes int64
		Cgroup, Pressure                                  string
		Overcommit                                        float64
		Queued                                            int
	}
	Sandboxes []guestLoad
}

type guestLoad struct {
	SandboxID                 string
	CPUSeconds                float64
	PrivateBytes, SharedBytes int64
	Held                      bool
}

func (s *server) load() (load nodeLoad) {
	s.t.Helper()
	s.call("GET", "/node/usage", nil, &load)
	return load
}

func (s *server) awaitLoad(what string, reached func(nodeLoad) bool) {
	s.t.Helper()
	eventually(s.t, func() error {
		if load := s.load(); !reached(load) {
			return fmt.Errorf("want %s, and the node has %+v", what, load)
		}
		return nil
	})
}

func (s *server) awaitQueued(n int) {
	s.t.Helper()
	s.awaitLoad(fmt.Sprint(n, " queued"), func(load nodeLoad) bool { return load.Memory.Queued == n })
}

func (s *server) awaitHeld() {
	s.t.Helper()
	s.awaitLoad("a guest held", func(load nodeLoad) bool {
		return slices.ContainsFunc(load.Sandboxes, func(g guestLoad) bool { return g.Held })
	})
}

// hoard fills the guest's memory by so many MiB more.
func hoard(mebibytes int64) string {
	return fmt.Sprintf("sudo mount -o remount,size=100%% /dev/shm && dd if=/dev/zero of=/dev/shm/hoard bs=1M count=%d oflag=append conv=notrunc", mebibytes)
}

// growUntil has a guest take memory until fewer than so many reserves are available.
func (b box) growUntil(reserves float64) {
	for over := int64(1); over > 0; {
		if over = b.s.load().Memory.AvailableBytes>>20 - int64(reserves*reserveMB); over > 0 {
			b.run(hoard(over + 4))
		}
	}
}

func TestNodeRunsOutOfMemory(t *testing.T) {
	slowInLab(t)
	s := newConfined(t, "--queue-timeout", "500ms")
	idle, grower := s.create(object{"autoResume": object{"enabled": true}}), s.create(nil)
	must(t, idle.health())
	s.leave(4.5)
	equal(t, s.load().Memory.Cgroup, s.cgroup.Dir)
	for _, vmm := range awaitVMMs(t, 2) {
		score, err := os.ReadFile(fmt.Sprintf("/proc/%d/oom_score_adj", vmm.pid))
		must(t, err)
		equal(t, string(score), "1000\n")
	}

	grower.growUntil(2.6)
	refused(t, s.try("POST", "/sandboxes", object{"templateID": "base"}), 503, "the node is short of memory")
	equal(t, len(s.list("state=running")), 2)

	eventually(t, func() error {
		grower.growUntil(1.9) // again, if the kernel or the guests have given something back
		if state := idle.info().State; state != "paused" {
			return fmt.Errorf("the idle sandbox is %s", state)
		}
		return nil
	})
	equal(t, grower.info().State, "running")

	user := cliUser{t, t.TempDir()}
	top := []string{"top", "--api-url", s.URL, "--api-key", s.Key}
	if table := user.run(top...); !regexp.MustCompile(`(?s)1 running.*overcommit: [\d.]+x.*PRIVATE.*` + grower.ID + ` +base +\d+% +\d+ MiB +\d{3} MiB`).MatchString(table) {
		t.Fatalf("top printed:\n%s", table)
	}

	said, err := s.sdkProgram("test/sdk", python, "outgrow.py", grower.ID, hoard(400)).CombinedOutput()
	t.Logf("%s", said)
	must(t, err)
	cause := `the node ran out of memory, with \d+ of its \d+ MiB left, and killed this guest since it had grown the most: it held \d{3} MiB`
	if !regexp.MustCompile(`during: .*killed.*\nafter: .*the node ran out of memory.*\ninfo: .*` + cause).Match(said) {
		t.Fatal("the SDK does not say why")
	}
	equal(t, s.list("state=lost"), []string{grower.ID})
	var logs json.RawMessage
	s.call("GET", "/v2"+grower.Path()+"/logs", nil, &logs)
	if !regexp.MustCompile(cause).Match(logs) {
		t.Fatalf("its log does not say why: %s", logs)
	}
	rungs := regexp.MustCompile(`msg="(reclaiming|pausing an idle|holding|killed a guest)`).FindAllStringSubmatch(s.read("server.log"), -1)
	var order []string
	for _, rung := range rungs {
		if !slices.Contains(order, rung[1]) {
			order = append(order, rung[1])
		}
	}
	equal(t, order, []string{"reclaiming", "pausing an idle", "holding", "killed a guest"})
}

func TestQueueForMemory(t *testing.T) {
	slow(t)
	s := newConfined(t, "--queue-timeout", "10m")
	first := s.create(nil)
	create := func(ctx context.Context) error {
		_, err := s.Create(ctx, object{"templateID": "base", "timeout": lifetime})
		return err
	}
	s.leave(2.5)
	var clients errgroup.Group
	gone, hangUp := context.WithCancel(t.Context())
	go func() { _ = create(gone) }()
	s.awaitQueued(1)
	clients.Go(func() error { return create(t.Context()) })
	s.awaitQueued(2)
	hangUp()
	s.awaitQueued(1)
	s.leave(6)
	must(t, clients.Wait())
	equal(t, len(s.list("")), 2)

	// A shutdown does not wait for the queue, and pauses what runs.
	first.remember("kept", 1)
	s.leave(2.9)
	clients.Go(func() error { return create(t.Context()) })
	s.awaitQueued(1)
	s.stop()
	refused(t, clients.Wait(), 503, "")
	s.start()
	equal(t, len(s.list("state=running")), 2)
	first.recall("kept")
}

// Pausing would break a command that only waits, and stall one that no one follows.
func TestOnlyIdleSandboxesArePaused(t *testing.T) {
	slow(t)
	s := newConfined(t)
	options := object{"autoResume": object{"enabled": true}}
	waiting, working, idle := s.create(options), s.create(options), s.create(options)
	var stream errgroup.Group
	stream.Go(func() error {
		_, err := s.Envd(waiting.Sandbox).Run(t.Context(), "mkfifo gate && cat gate")
		return err
	})
	waiting.run("until [ -p gate ]; do sleep 0.1; done")
	working.run("setsid sh -c 'while [ ! -e enough ]; do :; done' >/dev/null 2>&1 &")
	idle.remember("kept", 1) // the last to be used
	s.leave(2.6)
	go func() { _ = s.try("POST", "/sandboxes", object{"templateID": "base"}) }()
	idle.awaitState("paused")
	idle.awaitDurable()
	equal(t, []string{waiting.info().State, working.info().State}, []string{"running", "running"})
	s.leave(8)
	s.awaitQueued(0)
	working.run("touch enough")
	waiting.run("echo >gate")
	must(t, stream.Wait())
	idle.recall("kept")
	s.awaitLoad("four running", func(load nodeLoad) bool { return len(load.Sandboxes) == 4 })
}

func TestHeldGuestsAreLetGo(t *testing.T) {
	slow(t)
	s := newConfined(t)
	s.create(nil).run(hoard(100)) // so that the other has under half of the node
	b := s.create(nil)
	b.remember("kept", 1)
	grow := func() (command *errgroup.Group) {
		s.leave(1.5)
		command = new(errgroup.Group)
		command.Go(func() error {
			_, err := s.Envd(b.Sandbox).Run(t.Context(), hoard(2*reserveMB)+" && rm /dev/shm/hoard")
			return err
		})
		s.awaitHeld()
		return command
	}

	// A capture waits for memory, and then the guest carries on whole.
	command := grow()
	command.Go(func() error { return s.try("POST", b.Path()+"/snapshots", nil) })
	s.awaitQueued(1)
	s.leave(10)
	must(t, command.Wait())
	b.recall("kept")

	b.kill()
	b = s.create(nil)
	command = grow()
	must(t, s.cmd.Process.Signal(syscall.SIGSTOP)) // so that it does not see the room that the guest will need
	s.cgroup.Limit(1 << 30)
	s.crash()
	_ = command.Wait() // it broke with the server
	eventually(t, func() error {
		for _, vmm := range vmms(t) {
			if status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", vmm.pid)); strings.Contains(string(status), "(stopped)") {
				return fmt.Errorf("%v is still stopped", vmm)
			}
		}
		return nil
	})
	s.start()
}

func TestTopIsLive(t *testing.T) {
	slow(t)
	s := newServer(t)
	user, top := cliUser{t, t.TempDir()}, []string{"top", "--api-url", s.URL, "--api-key", s.Key}
	cmd := user.command(top...)
	terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 24, Cols: 120})
	must(t, err)
	defer terminal.Close()
	screen := bufio.NewScanner(terminal)
	await := func(text string) {
		for screen.Scan() && !strings.Contains(screen.Text(), text) {
		}
		equal(t, strings.Contains(screen.Text(), text), true)
	}
	await("0 running")
	b := s.create(nil)
	await(b.ID)
	must(t, cmd.Process.Signal(syscall.SIGINT))
	equal(t, user.wait(cmd), 0)

	var load nodeLoad
	must(t, json.Unmarshal([]byte(user.run(append(top, "--json")...)), &load))
	if g := load.Sandboxes[0]; g.SandboxID != b.ID || g.CPUSeconds == 0 || g.PrivateBytes == 0 || g.SharedBytes == 0 || load.Memory.Overcommit == 0 {
		t.Fatalf("top gave %+v", load)
	}
	user.fails(1, "memory or cpu", append(top, "--sort", "size")...)
}
