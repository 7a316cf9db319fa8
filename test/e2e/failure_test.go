package e2e

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"strings"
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

func (s *server) storagePID() int {
	for _, p := range descendants(s.t) {
		if p.name == "aenv" && p.pid != s.cmd.Process.Pid {
			return p.pid
		}
	}
	s.t.Fatal("there is no storage process")
	return 0
}

func TestFailedCaptureUndoesItself(t *testing.T) {
	slowInLab(t)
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
	eventually(t, func() error {
		if left := filesUnder(s.path("run/staging/vms")); len(left) > 0 {
			return fmt.Errorf("the paused VM still has %v", left)
		}
		return nil
	})
	mend = s.breakDir("run/staging/vms")
	refused(t, s.try("POST", b.Path()+"/connect", nil), 500, "not a directory")
	refused(t, s.try("POST", "/sandboxes", object{"templateID": "base"}), 500, "not a directory")
	mend()
	equal(t, s.list("state=paused"), []string{b.ID})
	equal(t, s.list("state=running"), nil)

	b.resume()
	b.recall("first", "second", "third")
}

// awaitVMMs returns the VMMs of so many running sandboxes, once spares and those of paused ones have gone.
func awaitVMMs(t testing.TB, sandboxes int) (running []process) {
	t.Helper()
	eventually(t, func() error {
		if running = vmms(t); len(running) != sandboxes {
			return fmt.Errorf("%d sandboxes have the VMMs %v", sandboxes, running)
		}
		return nil
	})
	return running
}

func TestARestoreThatDiesIsTriedAgain(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	// A kill may come only after the guest has answered, and then it takes another round.
	eventually(t, func() error {
		earlier := map[int]bool{}
		for _, p := range awaitVMMs(t, len(s.list("state=running"))) {
			earlier[p.pid] = true
		}
		created := make(chan error, 1)
		go func() { created <- s.try("POST", "/sandboxes", object{"templateID": "base", "timeout": lifetime}) }()
		for killed := false; !killed && len(created) == 0; {
			for _, p := range vmms(t) {
				killed = killed || !earlier[p.pid] && syscall.Kill(p.pid, syscall.SIGKILL) == nil
			}
		}
		must(t, <-created)
		if !strings.Contains(s.read("server.log"), "tried once more") {
			return errors.New("no VMM was killed in time")
		}
		return nil
	})
	newest := box{s: s}
	s.call("GET", "/sandboxes/"+s.list("state=running")[0], nil, &newest.Sandbox)
	equal(t, newest.run("echo alive"), "alive")
	if s.vmm == "qemu" { // its kernel would now and then die of this instruction
		equal(t, newest.run("grep -c -w cx16 /proc/cpuinfo; true"), "0")
	}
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
	const id = "default/best:default"
	b.post("/snapshots", object{"name": id})
	var snapshot struct{ Durable bool }
	s.call("GET", "/snapshots/"+url.PathEscape(id)+"?waitDurable=900", nil, &snapshot)
	equal(t, snapshot.Durable, true)

	// One that was not durable is reported lost, and the durable one before it is offered but does not stand in.
	b.remember("doomed", 1)
	mend = s.breakDir("repo/layers")
	b.post("/snapshots", object{"name": id})
	b.pause()
	s.halt()
	mend()
	s.start()
	equal(t, s.list(""), nil)
	equal(t, s.list("state=lost"), []string{b.ID})
	for _, err := range []error{s.try("POST", b.Path()+"/connect", nil), s.try("POST", "/sandboxes", object{"templateID": id})} {
		refused(t, err, 410, "did not become durable")
		s.createFromOffer(err).recall("kept")
	}

	// A repository that is not mounted yet is not taken for one that has lost everything.
	s.stop()
	must(t, os.Rename(s.path("repo"), s.path("repo.away")))
	if out, err := s.command("serve").CombinedOutput(); err == nil || !strings.Contains(string(out), "does not know this node") {
		t.Fatalf("without its repository the server said %q, %v", out, err)
	}
	must(t, errors.Join(os.RemoveAll(s.path("repo")), os.Rename(s.path("repo.away"), s.path("repo"))))
	s.start()
	equal(t, len(s.list("state=running")), 2)
}

// createFromOffer starts what a loss's error says is left.
func (s *server) createFromOffer(loss error) box {
	offer := regexp.MustCompile(`kept as the template "([\w:]+)"`).FindStringSubmatch(loss.Error())
	if offer == nil {
		s.t.Fatalf("nothing is offered in %q", loss)
	}
	return s.create(object{"templateID": offer[1]})
}

func TestFailedDiskWrite(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(nil)
	b.remember("kept", 1)
	b.pause()
	b.awaitDurable()
	b.resume()
	limitFiles := func(size uint64) {
		must(t, unix.Prlimit(s.storagePID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size, Max: unix.RLIM_INFINITY}, nil))
	}
	limitFiles(1 << 20)
	b.run("head -c 4M /dev/urandom >doomed; sync; true")
	refused(t, s.try("POST", b.Path()+"/snapshots", nil), 500, "can no longer be captured")
	limitFiles(unix.RLIM_INFINITY)
	refused(t, s.try("POST", b.Path()+"/pause", nil), 500, "can no longer be captured")
	must(t, b.health())
	b.post("/timeout", object{"timeout": 0})
	b.awaitStatus(410)
	s.createFromOffer(s.try("GET", b.Path(), nil)).recall("kept")
}

func TestLostSandboxesSayWhy(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(nil)
	b.remember("paused", 1)
	b.pause()
	b.resume()
	b.remember("later", 1)
	must(t, syscall.Kill(awaitVMMs(t, 1)[0].pid, syscall.SIGKILL))
	b.awaitStatus(410)
	refused(t, b.health(), 502, "was not found")
	err := s.try("POST", b.Path()+"/connect", nil)
	refused(t, err, 410, "signal: killed")

	rescued := s.createFromOffer(err)
	rescued.recall("paused")
	b.kill()

	s.halt()
	s.start()
	refused(t, s.try("GET", rescued.Path(), nil), 410, "went down while it was running")
	rescued.kill()
}
