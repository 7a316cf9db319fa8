package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
)

// guestMemory is what the host holds of a guest's memory, in bytes.
type guestMemory struct{ private, mapped uint64 }

// largestGuest reads the VMMs' mappings. QEMU's hold its translated code too, so there only the memory file counts.
func (s *server) largestGuest() (largest guestMemory) {
	for _, vmm := range vmms(s.t) {
		smaps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", vmm.pid)) // it may have just gone
		var m guestMemory
		var counts bool
		for line := range strings.Lines(string(smaps)) {
			name, rest, _ := strings.Cut(line, " ")
			kib, _ := strconv.ParseUint(strings.Trim(rest, " kB\n"), 10, 64)
			switch {
			case !strings.HasSuffix(name, ":"):
				counts = s.vmm != "qemu" || strings.HasSuffix(rest, " /memory\n")
			case counts && name == "Rss:":
				m.mapped += kib << 10
			case counts && name == "Anonymous:":
				m.private, m.mapped = m.private+kib<<10, m.mapped-kib<<10
			}
		}
		if m.private > largest.private {
			largest = m
		}
	}
	return largest
}

func (s *server) private() uint64 { return s.largestGuest().private }
func (s *server) mapped() uint64  { return s.largestGuest().mapped }

func awaitBelow(t testing.TB, what string, limit uint64, size func() uint64) {
	t.Helper()
	eventually(t, func() error {
		if now := size(); now > limit {
			return fmt.Errorf("%s is %d KiB, want at most %d", what, now>>10, limit>>10)
		}
		return nil
	})
}

// The pages that are given back were in an earlier capture, and are then written again.
func TestReclaimKeepsEveryByte(t *testing.T) {
	slowInLab(t)
	s := newServer(t, "--reclaim-after", "1s")
	b := s.create(nil)
	b.remember("before", 2)
	small := s.private()
	b.run("cat $(yes before | head -32) >cached && cksum cached >>sums && sync")
	b.snapshot()
	awaitBelow(t, "the idle guest's private memory", small+16<<20, s.private)

	b.remember("after", 8)
	child := b.fork(1)[0]
	b.pause()
	b.resume()
	child.recall("before", "after")
	b.recall("before", "after")
}

// Every other page of a file in memory is freed, so nothing but single pages can be reported.
const (
	scatter = `python3 -c '
import hashlib, mmap, os
with open("/dev/shm/holes", "w+b") as f:
    f.write(os.urandom(1 << 20) * 48)
    f.flush()
    data = mmap.mmap(f.fileno(), 0)
    for at in range(0, len(data), 8192):
        data.madvise(mmap.MADV_REMOVE, at, 4096)
' && cksum /dev/shm/holes >>sums`
	reportingOrder = "cat /sys/module/page_reporting/parameters/page_reporting_order"
)

func TestReclaimOfScatteredPagesSurvivesCaptures(t *testing.T) {
	slow(t)
	s := newServer(t, "--reclaim-after", "5s")
	b := s.create(nil)
	b.remember("before", 2)
	b.run(scatter)
	large := s.private()

	// A capture in the middle of reporting, whose child must finish that by itself.
	awaitBelow(t, "the guest's private memory", large-4<<20, s.private)
	child := b.fork(1)[0]
	awaitBelow(t, "the guest's private memory", large-18<<20, s.private)
	eventually(t, func() error {
		if order := child.run(reportingOrder); order != "9" {
			return fmt.Errorf("the child still reports blocks of order %s", order)
		}
		return nil
	})
	child.recall("before", "holes")
	child.kill()

	b.remember("after", 24)
	b.pause()
	b.resume()
	b.recall("before", "holes", "after")

	// The resumed guest is alone on its memory file, of which it has just read 50 MiB.
	awaitBelow(t, "what the guest has mapped of its memory file", s.mapped()-40<<20, s.mapped)
	b.recall("before", "holes", "after")
}

func TestFreshGuestHasNothingToReport(t *testing.T) {
	slow(t)
	b := newServer(t).create(nil)
	const reports = `grep "$(basename /sys/bus/virtio/drivers/virtio_balloon/virtio*)" /proc/interrupts`
	equal(t, b.run(reports+" && sleep 7"), b.run(reports))
}
