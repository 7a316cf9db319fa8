package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"agentenv/internal/hostmem"
)

// changeLab runs a script that changes the whole machine, and so only in one that is thrown away.
func changeLab(t *testing.T, script, undo string) {
	if cmdline, _ := os.ReadFile("/proc/cmdline"); !strings.Contains(string(cmdline), " AENV_LAB_INIT=1") {
		t.Skip("it changes the machine's settings, so it runs only in the emulated lab")
	}
	run := func(script string) {
		if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v: %s", script, err, out)
		}
	}
	run(script)
	t.Cleanup(func() { run(undo) })
}

func awaitAVMM(t *testing.T, what string, least int64, size func(pid int) int64) {
	t.Helper()
	eventually(t, func() error {
		var most int64
		for _, vmm := range vmms(t) {
			most = max(most, size(vmm.pid))
		}
		if most < least {
			return fmt.Errorf("no VMM has over %d KiB %s, want %d", most>>10, what, least>>10)
		}
		return nil
	})
}

func TestMergedAndPagedOutMemoryIsCaptured(t *testing.T) {
	slow(t)
	changeLab(t, "modprobe zram; echo 1G >/sys/block/zram0/disksize; mkswap /dev/zram0; echo 1 >/sys/kernel/mm/ksm/run",
		"swapoff /dev/zram0 || true; echo 1 >/sys/block/zram0/reset; echo 0 >/sys/kernel/mm/ksm/run")
	s := newServer(t, "--reclaim-after", "1s", "--ksm")
	b := s.create(nil)
	b.remember("copies", 16)
	awaitAVMM(t, "merged", 12<<20, func(pid int) (pages int64) {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/ksm_merging_pages", pid)) // it may have just gone
		_, _ = fmt.Sscan(string(text), &pages)
		return pages << 12
	})
	b.fork(1)[0].recall("copies")

	must(t, exec.Command("swapon", "/dev/zram0").Run())
	b.run("head -c 16M /dev/urandom >/dev/shm/unique && cksum /dev/shm/unique >>sums")
	awaitAVMM(t, "in swap", 16<<20, func(pid int) int64 {
		p, _ := hostmem.OfProcess(pid)
		return p.Swapped
	})
	b.pause()
	b.resume()
	b.recall("copies", "unique")
}
