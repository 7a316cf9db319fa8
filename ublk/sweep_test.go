package ublk_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/ublk"
)

// serverOwner makes the test binary a server with that owner.
const serverOwner = "AENV_TEST_UBLK_OWNER"

func TestMain(m *testing.M) {
	if owner := os.Getenv(serverOwner); owner != "" {
		if err := runServer(owner); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	m.Run()
}

const serverDevices = 3

// stuckAt is where a server's disks never answer.
const stuckAt = 1 << 30

// runServer prints the paths of its devices, and serves until its input ends.
func runServer(ownerText string) error {
	owner, err := strconv.ParseUint(ownerText, 10, 64)
	if err != nil {
		return err
	}
	c, err := ublk.Open(owner)
	if err != nil {
		return err
	}
	defer c.Close()
	for range serverDevices {
		disk, err := makeDisk()
		if err != nil {
			return err
		}
		disk.hook(func(off int64) error {
			if off == stuckAt {
				fmt.Println("stuck")
				_, _ = io.Copy(io.Discard, os.Stdin)
			}
			return nil
		})
		d, err := c.Add(disk)
		if err != nil {
			return err
		}
		fmt.Println(d.Path())
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

type server struct {
	cmd   *exec.Cmd
	lines *bufio.Scanner
	paths []string
}

func startServer(t *testing.T, owner uint64) *server {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	s := &server{cmd: exec.Command(self)}
	s.cmd.Env, s.cmd.Stderr = append(os.Environ(), fmt.Sprint(serverOwner, "=", owner)), os.Stderr
	stdin, err := s.cmd.StdinPipe()
	must(t, err)
	stdout, err := s.cmd.StdoutPipe()
	must(t, err)
	must(t, s.cmd.Start())
	t.Cleanup(func() {
		stdin.Close()
		_ = s.cmd.Wait() // kill may have waited already
	})
	s.lines = bufio.NewScanner(stdout)
	for range serverDevices {
		s.paths = append(s.paths, s.line(t))
	}
	return s
}

func (s *server) line(t *testing.T) string {
	t.Helper()
	if !s.lines.Scan() {
		t.Fatal("the server ended")
	}
	return s.lines.Text()
}

func (s *server) kill(t *testing.T) {
	t.Helper()
	must(t, s.cmd.Process.Kill())
	if err := s.cmd.Wait(); s.cmd.ProcessState.ExitCode() != -1 {
		t.Fatalf("the server ended with %v", err)
	}
}

func wantReadable(t *testing.T, paths ...string) {
	t.Helper()
	for _, path := range paths {
		f := openDisk(t, path, unix.O_DIRECT)
		must(t, errOf(f.ReadAt(aligned(t, page), 0)))
		must(t, f.Close())
	}
}

func TestSweepAfterKill(t *testing.T) {
	owner := newOwner()
	c := open(t, owner)
	s := startServer(t, owner)
	// One device is idle, one has a stuck read and a dirty page, one is busy.
	stuck, busy := openDisk(t, s.paths[1], unix.O_DIRECT), openDisk(t, s.paths[2], unix.O_DIRECT)
	p := aligned(t, page)
	users := []<-chan error{background(func() error { return errOf(stuck.ReadAt(p, stuckAt)) })}
	s.line(t)
	must(t, errOf(openDisk(t, s.paths[1], 0).WriteAt(make([]byte, page), 0)))
	for i := range int64(8) {
		p := aligned(t, 16*page)
		users = append(users, background(func() (err error) {
			for err == nil {
				_, err = busy.WriteAt(p, i<<20)
			}
			return err
		}))
	}
	const writesDone = 4 // a field of the disk's statistics
	await(func() bool { return sysfs(t, s.paths[2], "stat")[writesDone] > 50 })

	s.kill(t)
	for _, user := range users {
		if <-user == nil {
			t.Error("I/O succeeded without a server")
		}
	}
	if !exists(t, channelPath(s.paths[0])) {
		t.Error("there was nothing to sweep")
	}
	must(t, c.Sweep())
	for _, path := range s.paths {
		wantGone(t, path)
	}
	wantReadable(t, add(t, c, newDisk(t)).Path())
}

func TestSweepTakesOnlyItsOwnOrphans(t *testing.T) {
	owner, stranger := newOwner(), newOwner()
	c, strangers := open(t, owner), open(t, stranger)
	own := add(t, c, newDisk(t))
	live, dead := startServer(t, newOwner()), startServer(t, stranger)
	dead.kill(t)

	must(t, c.Sweep())
	wantReadable(t, append(live.paths, own.Path())...)
	for _, path := range dead.paths {
		if !exists(t, channelPath(path)) {
			t.Errorf("%s was another owner's to sweep", path)
		}
	}
	must(t, strangers.Sweep())
	for _, path := range dead.paths {
		wantGone(t, path)
	}
}

func TestSweepSparesALiveServerWithTheSameTag(t *testing.T) {
	owner := newOwner()
	c := open(t, owner)
	twin := startServer(t, owner)
	wantErrno(t, "Sweep", c.Sweep(), unix.EBUSY)
	wantReadable(t, twin.paths...)
}

func TestSweepDuringAddAndClose(t *testing.T) {
	c, disk := open(t, newOwner()), newDisk(t)
	churn := background(func() error {
		for range 10 {
			d, err := c.Add(disk)
			if err == nil {
				err = os.WriteFile(d.Path(), make([]byte, page), 0)
			}
			if err == nil {
				err = d.Close()
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	for len(churn) == 0 {
		must(t, c.Sweep())
	}
	must(t, <-churn)
}
