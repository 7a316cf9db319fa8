package hostmem

import (
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Process is what one process uses. Sizes are bytes.
type Process struct {
	// Private is what its exit would free: its own pages and its page tables.
	Private int64
	// Shared is the files' pages that it has mapped, and those that KSM has merged.
	Shared  int64
	Swapped int64
	// Written is all the pages that it has changed, wherever they are now.
	Written int64
	CPU     time.Duration
}

// OfProcess reads the kernel's counters. It walks no page table and takes no
// lock that a faulting process holds, so its cost is the same for any process.
func OfProcess(pid int) (Process, error) {
	dir := "/proc/" + strconv.Itoa(pid)
	status, err := readTable(dir + "/status")
	if err != nil {
		return Process{}, err
	}
	var cpu unix.Timespec
	const scheduledTime = 2 // with the pid, it makes the id that clock_getcpuclockid gives
	if err := unix.ClockGettime(int32(^pid<<3|scheduledTime), &cpu); err != nil {
		return Process{}, os.NewSyscallError("clock_gettime", err)
	}
	anonymous, swapped := status.sum("RssAnon:"), status.sum("VmSwap:")
	merged := min(anonymous, readNumber(dir+"/ksm_merging_pages", 0)*int64(os.Getpagesize()))
	return Process{
		Private: anonymous - merged + status.sum("VmPTE:"), Shared: status.sum("RssFile:", "RssShmem:") + merged,
		Swapped: swapped, Written: anonymous + swapped, CPU: time.Duration(cpu.Nano()),
	}, nil
}
