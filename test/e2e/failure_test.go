package e2e

import (
	"errors"
	"net/url"
	"os"
	"regexp"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// breakDir puts a file where a directory was, until the returned function is called.
func (s *server) breakDir(name string) (mend func()) {
	dir := s.path(name)
	must(s.t, errors.Join(os.Rename(dir, dir+".away"), os.WriteFile(dir, nil, 0o600)))
	return func() { must(s.t, errors.Join(os.Remove(dir), os.Rename(dir+".away", dir))) }
}

func TestFailedCaptureUndoesItself(t *testing.T) {
	s := newServer(t)
	b := s.create(nil)
	resize := func(size string) { must(t, unix.Mount("", s.path("run/staging"), "", unix.MS_REMOUNT, "size="+size)) }

	// Staging fills up while the guest is frozen.
	b.remember("first", 24)
	resize("16m")
	refused(t, s.try("POST", b.Path()+"/pause", nil), 500, "o space left")
	equal(t, b.info().State, "running")
	var staging unix.Statfs_t
	must(t, unix.Statfs(s.path("run/staging"), &staging))
	between(t, "MiB that it left in staging", int64(staging.Blocks-staging.Bfree)*staging.Bsize>>20, 0, 1)
	resize("2g")

	// The disk cannot be cut, after the VMM has saved and forgotten its dirty pages.
	b.remember("second", 4)
	mend := s.breakDir("work/layers")
	refused(t, s.try("POST", b.Path()+"/fork", nil), 500, "not a directory")
	mend()

	// The capture is whole, but its name cannot be stored.
	b.remember("third", 4)
	mend = s.breakDir("repo/templates")
	refused(t, s.try("POST", b.Path()+"/snapshots", nil), 500, "not a directory")
	mend()

	b.pause()
	// A resume fails, and the sandbox stays paused.
	mend = s.breakDir("run/staging/vms")
	refused(t, s.try("POST", b.Path()+"/connect", nil), 500, "not a directory")
	refused(t, s.try("POST", "/sandboxes", object{"templateID": "base"}), 500, "not a directory")
	mend()
	equal(t, s.list("state=paused"), []string{b.ID})
	equal(t, s.list("state=running"), nil)

	b.resume()
	b.recall("first", "second", "third")
}

func TestDurability(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(nil)
	b.remember("kept", 4)

	// While the repository takes nothing, a capture is usable and says that it is not durable.
	mend := s.breakDir("repo/tmp")
	b.pause()
	var waited info
	s.call("GET", b.Path()+"?waitDurable=1", nil, &waited)
	equal(t, waited.Durable, false)
	b.resume()
	b.recall("kept")
	b.pause()

	// It outlives the daemon, and the next one makes it durable unasked.
	s.crash()
	mend()
	s.start()
	eventually(t, func() error {
		if !b.info().Durable {
			return errors.New("the capture is not durable")
		}
		return nil
	})

	// From then on it outlives everything.
	s.halt()
	s.start()
	b.resume()
	b.recall("kept")
	id := b.snapshot()
	var snapshot struct{ Durable bool }
	s.call("GET", "/snapshots/"+url.PathEscape(id)+"?waitDurable=900", nil, &snapshot)
	equal(t, snapshot.Durable, true)

	// One that was not durable is reported lost, and the older pause does not stand in for it.
	b.remember("doomed", 1)
	mend = s.breakDir("repo/layers")
	doomed := b.snapshot()
	b.pause()
	s.halt()
	mend()
	s.start()
	refused(t, s.try("POST", b.Path()+"/connect", nil), 410, "did not become durable")
	refused(t, s.try("POST", "/sandboxes", object{"templateID": doomed}), 410, "did not become durable")
	equal(t, s.list(""), nil)
	b.kill()
	s.create(object{"templateID": id}).recall("kept")
}

func TestLostSandboxesSayWhy(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(nil)
	b.remember("paused", 1)
	b.pause()
	b.resume()
	b.remember("later", 1)
	running := vmms(t)
	equal(t, len(running), 1)
	must(t, syscall.Kill(running[0].pid, syscall.SIGKILL))
	b.awaitStatus(410)
	refused(t, b.health(), 502, "was not found")
	err := s.try("POST", b.Path()+"/connect", nil)
	refused(t, err, 410, "signal: killed")

	rescued := s.create(object{"templateID": regexp.MustCompile(`template "(\w+)"`).FindStringSubmatch(err.Error())[1]})
	rescued.recall("paused")
	b.kill()

	// The next server clears away what a crashed one was running.
	s.crash()
	s.start()
	refused(t, s.try("GET", rescued.Path(), nil), 410, "went down while it was running")
	rescued.kill()
}

func TestStorageDeath(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	paused, running := s.create(nil), s.create(nil)
	paused.remember("kept", 4)
	mend := s.breakDir("repo/tmp")
	paused.pause()
	for _, p := range descendants(t) {
		if p.name == "aenv" && p.pid != s.cmd.Process.Pid {
			must(t, syscall.Kill(p.pid, syscall.SIGKILL))
		}
	}
	if err := s.signal(0); err == nil {
		t.Fatal("the server ended as if nothing were wrong")
	}
	mend()
	s.start()
	running.awaitStatus(410)
	running.kill()
	paused.resume()
	paused.recall("kept")
}
