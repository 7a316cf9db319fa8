package e2e

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/testenv"
)

const (
	// powerCutVariable tells the test, in the lab, which side of the cut it is on. After it, it has what was durable.
	powerCutVariable = "POWER_CUT"
	cutNow           = "cut the power now: "
)

// TestPowerCut kills a lab as soon as its server has shown captures as durable, and restores them in the next.
func TestPowerCut(t *testing.T) {
	slow(t)
	if side := os.Getenv(powerCutVariable); side != "" {
		besideThePowerCut(t, side)
		return
	}
	if testenv.InLab() {
		t.Skip("it starts labs of its own")
	}
	if _, err := exec.LookPath("firecracker"); err != nil {
		t.Skipf("%s DID NOT RUN ON FIRECRACKER: there is no firecracker on PATH", t.Name())
	}
	disk := filepath.Join(t.TempDir(), "disk")
	must(t, exec.Command("mke2fs", "-q", "-t", "ext4", disk, "16G").Run())
	lab := func(side string) *exec.Cmd {
		self, err := os.Executable()
		must(t, err)
		cmd := exec.CommandContext(t.Context(), filepath.Join(root, "bin/lab"), "-disk", disk, self, "-test.v", "-test.run=^TestPowerCut$")
		cmd.Env = append(os.Environ(), powerCutVariable+"="+side)
		return cmd
	}

	before := lab("before")
	out, err := before.StdoutPipe()
	must(t, err)
	before.Stderr = before.Stdout
	must(t, before.Start())
	var said strings.Builder
	durable, ready := "", false
	for lines := bufio.NewScanner(io.TeeReader(out, &said)); !ready && lines.Scan(); {
		durable, ready = strings.CutPrefix(lines.Text(), cutNow)
	}
	_, _ = before.Process.Kill(), before.Wait() // its machine dies with it
	if !ready {
		t.Fatalf("before the cut:\n%s", &said)
	}
	eventually(t, func() error {
		if left := vmms(t); len(left) > 0 {
			return fmt.Errorf("the lab still runs: %v", left)
		}
		return nil
	})
	if said, err := lab(durable).CombinedOutput(); err != nil || !strings.Contains(string(said), "--- PASS") {
		t.Fatalf("after the cut: %v\n%s", err, said)
	}
}

func besideThePowerCut(t *testing.T, side string) {
	s := &server{t: t, vmm: testenv.VMM(t), home: filepath.Join(scratch, "home")}
	must(t, os.Mkdir(s.home, 0o700))
	must(t, unix.Mount("/dev/vdb", s.home, "ext4", 0, ""))
	defer func() { _ = unix.Unmount(s.home, unix.MNT_DETACH) }() // the lab is about to end
	defer s.halt()
	s.start()
	if side == "before" {
		running := s.create(nil)
		running.remember("named", 2)
		running.post("/snapshots", object{"name": "named"})
		paused := running.fork(1)[0]
		paused.remember("paused", 2)
		paused.pause()
		running.awaitDurable()
		paused.awaitDurable()
		fmt.Println(cutNow+running.ID, paused.ID)
		time.Sleep(time.Minute)
		t.Fatal("the power was not cut")
	}

	running, paused, _ := strings.Cut(side, " ")
	refused(t, s.try("GET", "/sandboxes/"+running, nil), 410, "went down while it was running")
	resumed := box{s: s}
	s.call("POST", "/sandboxes/"+paused+"/connect", object{"timeout": lifetime}, &resumed.Sandbox)
	resumed.recall("named", "paused")
	s.create(object{"templateID": "named"}).recall("named")
}
