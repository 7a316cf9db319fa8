package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/e2b"
)

func TestExpiry(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	doomed := s.create(object{"autoPause": false, "timeout": 1})
	sleeper := s.create(object{"autoResume": object{"enabled": true}})
	sleeper.run("echo kept >/dev/shm/note")
	doomed.awaitStatus(404)

	// Connect only extends a deadline. The timeout route also shortens it.
	deadline := sleeper.info().EndAt
	sleeper.post("/connect", object{"timeout": 1})
	sleeper.post("/refreshes", nil)
	equal(t, sleeper.info().EndAt, deadline)
	sleeper.post("/timeout", object{"timeout": 0})
	sleeper.awaitState("paused")

	stranger := sleeper
	stranger.AccessToken = "wrong"
	refused(t, stranger.health(), 401, "access token")
	equal(t, sleeper.info().State, "paused")
	var requests errgroup.Group
	for range 4 {
		requests.Go(sleeper.health)
	}
	must(t, requests.Wait())
	equal(t, sleeper.run("cat /dev/shm/note"), "kept")
	equal(t, time.Until(sleeper.info().EndAt) > 5*time.Minute, true)

	// The setting flips the default, and not what a create asks for.
	must(t, os.WriteFile(s.path("aenv.toml"), []byte("auto_pause = false\r\n"), 0o600))
	s.restart()
	s.create(object{"timeout": 0}).awaitStatus(404)
	asked := s.create(object{"timeout": 0, "autoPause": true})
	asked.awaitState("paused")
	refused(t, asked.health(), 502, "was not found")
}

func TestRestartKeepsRunningSandboxes(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(object{"autoPause": false, "envVars": object{"KEPT": "yes"}})
	pid := b.run("sleep 9999 >/dev/null 2>&1 & echo $!")
	before, key := b.info(), s.Key
	s.restart()
	equal(t, s.Key, key)
	equal(t, b.info(), before)
	equal(t, b.run("echo $KEPT $(pgrep sleep)"), "yes "+pid)

	out, err := s.command("serve").CombinedOutput()
	if err == nil || !strings.Contains(string(out), "another server is using") {
		t.Fatalf("a second server on the same home said %q, %v", out, err)
	}
}

func TestSandboxesAreApart(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	a, b := s.create(nil), s.create(nil)
	const bootID = "cat /proc/sys/kernel/random/boot_id"
	if a.run(bootID) == b.run(bootID) {
		t.Fatal("two sandboxes have one boot id")
	}
	child := a.fork(1)[0]
	for _, token := range []string{a.AccessToken, b.AccessToken, ""} {
		_, err := s.Envd(e2b.Sandbox{ID: child.ID, AccessToken: token}).Run(t.Context(), "true")
		refused(t, err, 401, "")
	}

	uids := map[uint32]bool{0: true}
	for _, p := range awaitVMMs(t, 3) {
		st, err := os.Stat(fmt.Sprintf("/proc/%d", p.pid))
		must(t, err)
		uids[st.Sys().(*syscall.Stat_t).Uid] = true
		if _, err := os.Stat(fmt.Sprintf("/proc/%d/root%s", p.pid, s.home)); err == nil {
			t.Fatal("a VMM can see the server's home")
		}
	}
	equal(t, len(uids), 4)
}

// Whatever order they come in, each call gets an answer that fits some order, and nothing is lost.
func TestRacingOperations(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(nil)
	b.remember("kept", 1)
	var callers errgroup.Group
	for _, route := range []string{"/pause", "/connect", "/snapshots", "/pause", "/connect", "/refreshes"} {
		callers.Go(func() error {
			for range 4 {
				if err := s.try("POST", b.Path()+route, nil); err != nil && !strings.Contains(err.Error(), "is paused") {
					return err
				}
			}
			return nil
		})
	}
	must(t, callers.Wait())
	b.resume()
	b.recall("kept")
}
