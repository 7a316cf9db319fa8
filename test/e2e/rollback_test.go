package e2e

import (
	"encoding/json"
	"fmt"
	"net/url"
	"strings"
	"syscall"
	"testing"
	"time"

	"agentenv/internal/e2b"
)

func (b box) rollback(snapshot string) {
	b.s.t.Helper()
	must(b.s.t, b.s.Rollback(b.s.t.Context(), b.Sandbox, snapshot))
}

func (s *server) cli(args ...string) string {
	s.t.Helper()
	cmd := s.command(args...)
	cmd.Stderr = s.t.Output()
	out, err := cmd.Output()
	must(s.t, err)
	return string(out)
}

// tree gives what `aenv tree` prints, a node a line, indented by its depth.
func (s *server) tree(args ...string) (lines []string) {
	s.t.Helper()
	var nodes []struct{ Node, Parent, Kind, ID, State string }
	must(s.t, json.Unmarshal([]byte(s.cli(append([]string{"tree", "--json"}, args...)...)), &nodes))
	margins := map[string]string{}
	for _, n := range nodes {
		margins[n.Node] = margins[n.Parent] + " "
		lines = append(lines, fmt.Sprintf("%s%s %s %s", margins[n.Parent], n.Kind, n.ID, n.State))
	}
	return lines
}

func TestRollbackAndLineage(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(object{"envVars": object{"GIVEN": "kept"}})
	pid := b.run("echo saved | tee file >/dev/shm/note; sleep 9999 >/dev/null 2>&1 & echo $!")
	saved, before := b.snapshot(), b.info()
	b.run("echo later | tee file >/dev/shm/note; kill " + pid)
	child := b.fork(1)[0]
	look := "echo $GIVEN $E2B_SANDBOX_ID $(cat file /dev/shm/note /proc/" + pid + "/comm)"

	// One that fails leaves even the streams as they were.
	stream, err := s.Envd(b.Sandbox).As("").Launch(t.Context(), e2b.Program{Argv: []string{"cat"}, Stdin: true})
	must(t, err)
	mend := s.breakDir("run/staging/vms")
	refused(t, s.Rollback(t.Context(), b.Sandbox, saved), 500, "not a directory")
	mend()
	refused(t, s.Rollback(t.Context(), b.Sandbox, "no-such"), 404, "template not found")
	refused(t, s.Rollback(t.Context(), b.Sandbox, ""), 400, "snapshotID is required")
	refused(t, s.Rollback(t.Context(), e2b.Sandbox{ID: "nobody"}, saved), 404, "sandbox was not found")
	must(t, stream.Send(t.Context(), []byte("x")))

	s.cli("rollback", b.ID, saved)
	_, err = stream.Wait(t.Output(), t.Output())
	equal(t, err, e2b.ErrCutOff)
	equal(t, b.run(look), "kept "+b.ID+" saved saved sleep")
	equal(t, b.info().EndAt, before.EndAt)
	equal(t, s.tree(saved), []string{
		"template default/base:default kept",
		" sandbox " + b.ID + " rolledBack",
		"  snapshot " + saved + " kept",
		"   rollback " + b.ID + " running",
	})

	// A template has none of the variables that were given at create.
	child.pause()
	b.rollback("base")
	equal(t, b.run("echo $GIVEN $E2B_SANDBOX_ID $(cat file /dev/shm/note; pgrep -x sleep)"), "kept "+b.ID) // the pid may be this shell's
	b.kill()
	s.restart()
	equal(t, s.tree(), []string{
		"template default/base:default kept",
		" sandbox " + b.ID + " gone",
		"  snapshot " + saved + " kept",
		"  fork " + child.ID + " paused",
	})
	equal(t, len(s.tree(child.ID)), 3)
	equal(t, strings.Contains(s.cli("tree", b.ID), "   └─ "+child.ID), true)
	refused(t, s.try("GET", "/lineage?id=nobody", nil), 404, "nobody")
}

func TestRollbackFromAnyState(t *testing.T) {
	slow(t)
	s := newServer(t)
	b := s.create(nil)
	b.remember("saved", 1)
	saved := b.snapshot()
	left := func() time.Duration { return time.Until(b.info().EndAt) }

	// A restore that fails leaves a paused sandbox its pause, and a running one its machine.
	fails := func() {
		mend := s.breakDir("run/staging/vms")
		defer mend()
		refused(t, s.Rollback(t.Context(), b.Sandbox, saved), 500, "not a directory")
	}
	b.remember("later", 1)
	b.pause()
	b.awaitDurable()
	eventually(t, func() error {
		if left := filesUnder(s.path("run/staging/vms")); len(left) > 0 {
			return fmt.Errorf("the paused VM still has %v", left)
		}
		return nil
	})
	fails()
	equal(t, b.info().State, "paused")
	b.resume()
	fails()
	b.recall("saved", "later")

	// A power cut offers no pause of the abandoned timeline, and a rollback revives what it lost.
	b.pause()
	b.awaitDurable()
	b.rollback(saved)
	equal(t, left() > lifetime*time.Second/2, true)
	b.recall("saved")
	s.halt()
	s.start()
	err := s.try("GET", b.Path(), nil)
	refused(t, err, 410, "went down while it was running")
	equal(t, strings.Contains(err.Error(), "is kept"), false)
	b.post("/rollback", object{"snapshotID": saved, "timeout": 10 * lifetime})
	equal(t, left() > 9*lifetime*time.Second, true)
	b.recall("saved")

	// It can go back to the pause that it is offered, which then is still its own.
	b.remember("paused", 1)
	b.pause()
	b.resume()
	for range 2 {
		must(t, syscall.Kill(awaitVMMs(t, 1)[0].pid, syscall.SIGKILL))
		b.awaitStatus(410)
		_, offer, _ := strings.Cut(s.try("GET", b.Path(), nil).Error(), "kept as the template ")
		b.rollback(strings.Trim(offer, `"`))
		b.recall("saved", "paused")
	}
	b.awaitDurable()

	// It outlives the snapshot's name.
	b.rollback(saved)
	s.call("DELETE", "/templates/"+url.PathEscape(saved), nil, nil)
	s.restart()
	b.recall("saved")
}

func TestRollbackToAnotherShapeOrADisk(t *testing.T) {
	slow(t)
	s := newServer(t)
	b, small := s.create(object{"envVars": object{"WHO": "b"}}), s.create(object{"memoryMB": 256, "envVars": object{"WHO": "small", "ONLY": "small"}})
	shape := b.info()
	const look = "echo $WHO $ONLY $(cat file; ls /dev/shm)"
	small.run("echo whole >file; touch /dev/shm/note")
	whole := small.snapshot()
	small.run("echo disk >file")
	small.post("/snapshots", object{"name": "disk", "memory": false})
	small.kill()

	refused(t, s.Rollback(t.Context(), b.Sandbox, whole), 400, "memory: false")
	s.cli("rollback", "--disk-only", b.ID, whole)
	equal(t, b.run(look), "b small whole")
	b.rollback("disk")
	equal(t, b.run(look), "b small disk")
	equal(t, b.info().MemoryMB, shape.MemoryMB)
	equal(t, b.run("awk '/MemTotal/ { print ($2 > 256 * 1024) }' /proc/meminfo"), "1")
}

// Two sandboxes share a snapshot's warm guests, and no episode sees another's work or identity.
func TestRollbackEpisodes(t *testing.T) {
	slow(t)
	s := newServer(t, "--pool-warm=2")
	a, b := s.create(object{"envVars": object{"WHO": "a"}}), s.create(object{"envVars": object{"WHO": "b"}})
	a.run("echo start | tee file >/dev/shm/note")
	saved, noise := a.snapshot(), map[string]bool{}
	for range 4 {
		for who, x := range map[string]box{"a": a, "b": b} {
			x.rollback(saved)
			seen, random, _ := strings.Cut(x.run("echo $WHO $E2B_SANDBOX_ID $(cat file /dev/shm/note); od -N16 -x /dev/urandom; echo used | tee file >/dev/shm/note"), "\n")
			equal(t, seen, who+" "+x.ID+" start start")
			noise[random] = true
		}
	}
	equal(t, len(noise), 8)
	equal(t, len(s.tree(saved)), 5)
}
