package e2e

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"agentenv/internal/e2b"
	"agentenv/internal/failpoint"
)

// crashAt kills the daemon at a failpoint of a request.
func (s *server) crashAt(point failpoint.Point, method, path string, body any) {
	s.t.Helper()
	s.arm(string(point) + ".kill")
	if err := s.try(method, path, body); err == nil || statusOf(err) != 0 {
		s.t.Fatalf("a request that passes %s ended with %v", point, err)
	}
	s.crash()
}

func TestARestartAdoptsRunningSandboxes(t *testing.T) {
	s := newServer(t)
	b := s.create(object{"envVars": object{"COLOUR": "red"}})
	b.startSleeper()
	b.remember("first", 2)
	vmm, deadline := awaitVMMs(t, 1), b.info().EndAt

	// The guest is frozen, and its changed pages have been taken for a snapshot that will never be.
	s.crashAt(failpoint.CaptureCut, "POST", b.Path()+"/snapshots", nil)
	s.start()
	equal(t, awaitVMMs(t, 1), vmm)
	equal(t, b.info().EndAt, deadline)
	before := time.Now()
	said := strings.Fields(b.run("date +%s; pgrep -c sleep; echo $COLOUR"))
	equal(t, said[1:], []string{"1", "red"})
	if clock, _ := strconv.ParseInt(said[0], 10, 64); clock < before.Unix()-1 {
		t.Fatalf("the guest's clock is %d s behind", before.Unix()-clock)
	}
	eventually(t, func() error {
		if staged := filesUnder(s.path("run/staging/layers")); len(staged) > 0 {
			return fmt.Errorf("staging still has %v", staged)
		}
		return nil
	})

	// An upgrade leaves it running too, and its next capture is whole.
	must(t, s.signal(syscall.SIGUSR2))
	s.start()
	equal(t, awaitVMMs(t, 1), vmm)
	b.pause()
	b.resume()
	b.recall("first")
}

func TestAStartThatFailsLosesNoRunningSandbox(t *testing.T) {
	slow(t)
	s := newServer(t)
	b, brief := s.create(object{"envVars": object{"COLOUR": "red"}}), s.create(nil)
	b.remember("first", 2)
	brief.post("/timeout", object{"timeout": 3})
	s.crash()
	for args, want := range map[string]string{"--network 10.118.0.0/16": "earlier range", "--repo-dir " + t.TempDir(): "does not know this node"} {
		out, err := s.command(append([]string{"serve"}, strings.Fields(args)...)...).CombinedOutput()
		if err == nil || !strings.Contains(string(out), want) {
			t.Fatalf("with %s the server said %q, %v", args, out, err)
		}
	}
	s.start()
	b.recall("first")
	brief.awaitState("paused")
	b.post("/pause", object{"memory": false})
	b.resume()
	equal(t, b.run("echo $COLOUR"), "red")

	// What it was started from has variables of its own, which only the disk's manifest has.
	child := s.create(object{"templateID": b.snapshot(), "metadata": object{"aenv.cpuCount": "1", "aenv.memoryMB": "256"}})
	s.crash()
	s.start()
	child.post("/pause", object{"memory": false})
	child.resume()
	equal(t, child.run("echo $COLOUR"), "red")
}

func TestACrashFinishesOrUndoesEachOperation(t *testing.T) {
	slow(t)
	s := newServer(t)
	b := s.create(nil)
	b.remember("first", 1)
	first := b.snapshot()
	b.remember("second", 1)
	for _, c := range []struct {
		at          failpoint.Point
		route       string
		state       string
		vmms        int
		remembering string
	}{
		{failpoint.RecordBefore, "/pause", "running", 1, "first second"},
		{failpoint.RecordAfter, "/pause", "paused", 0, ""},
		{failpoint.RecordBefore, "/connect", "paused", 0, ""},
		{failpoint.RecordAfter, "/connect", "running", 1, "first second"},
		{failpoint.RestoreLoaded, "/fork", "running", 1, "first second"},
		{failpoint.RecordBefore, "/rollback", "running", 1, "first second"},
		{failpoint.RecordAfter, "/rollback", "running", 1, "first"},
	} {
		s.crashAt(c.at, "POST", b.Path()+c.route, object{"timeout": lifetime, "snapshotID": first})
		s.start()
		equal(t, s.list("state=running,paused,lost"), []string{b.ID})
		equal(t, b.info().State, c.state)
		if awaitVMMs(t, c.vmms); c.state == "running" {
			b.recall(strings.Fields(c.remembering)...)
		}
	}
}

func TestAVMThatDiesUnwatchedIsLost(t *testing.T) {
	slow(t)
	s := newServer(t)
	dead := s.create(nil)
	victim := awaitVMMs(t, 1)[0]
	alive := s.create(nil)
	s.crash()
	must(t, syscall.Kill(victim.pid, syscall.SIGKILL))
	s.start()
	refused(t, s.try("GET", dead.Path(), nil), 410, "could not be adopted")
	must(t, alive.health())

	// An adopted storage process is watched as well as one's own.
	must(t, syscall.Kill(s.storagePID(), syscall.SIGKILL))
	alive.awaitStatus(410)
	must(t, s.create(nil).health())
}

func TestStorageDeath(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	paused, running := s.create(nil), s.create(nil)
	paused.remember("kept", 4)
	mend := s.breakDir("repo/layers")
	paused.pause()
	must(t, syscall.Kill(s.storagePID(), syscall.SIGKILL))
	running.awaitStatus(410)
	refused(t, s.try("GET", running.Path(), nil), 410, "storage process died")
	keyless := e2b.NewClient(s.URL, "")
	probe := func(path string) error { return keyless.Call(t.Context(), "GET", path, nil, nil) }
	eventually(t, func() error {
		if probe("/ready") == nil {
			return errors.New("the node is ready with no storage process")
		}
		return nil
	})
	refused(t, probe("/ready"), 503, "storage process has died")
	must(t, probe("/health"))
	mend() // until now no successor could open the repository
	eventually(t, func() error { return probe("/ready") })
	paused.resume()
	paused.recall("kept")
	paused.awaitDurable()
}

func TestExpiriesDoNotQueueBehindASlowPause(t *testing.T) {
	slow(t)
	s := newServer(t)
	stuck := s.create(nil)
	vmm := awaitVMMs(t, 1)[0]
	others := stuck.fork(6)
	must(t, syscall.Kill(vmm.pid, syscall.SIGSTOP))
	stuck.post("/timeout", object{"timeout": 0})
	for _, b := range others {
		b.post("/timeout", object{"timeout": 1})
	}
	for _, b := range others {
		b.awaitState("paused")
	}
	equal(t, stuck.info().State, "running")
	must(t, syscall.Kill(vmm.pid, syscall.SIGCONT))
	stuck.awaitState("paused")
}
