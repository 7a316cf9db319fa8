package boot

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// CommandsCgroup holds all that envd starts, and leaves it enough to answer with.
const CommandsCgroup = "/sys/fs/cgroup/commands"

// ownMemory is kept from commands, with a 256th of the rest for the kernel.
const ownMemory = 16 << 20

// encloseCommands has commands run out of memory and of processes before the guest does. The
// kernel would panic if it found nothing to kill, and Go if it could not start a thread.
func encloseCommands() error {
	meminfo, memErr := os.ReadFile("/proc/meminfo")
	_, available, _ := strings.Cut(string(meminfo), "MemAvailable:")
	var kib, threads, pids int64
	_, parseErr := fmt.Sscan(available, &kib)
	if err := errors.Join(memErr, parseErr, readSysctl("kernel/threads-max", &threads), readSysctl("kernel/pid_max", &pids)); err != nil {
		return err
	}
	limit := func(file string, value int64) error {
		return os.WriteFile(filepath.Join(CommandsCgroup, file), []byte(strconv.FormatInt(value, 10)), 0)
	}
	return errors.Join(
		os.WriteFile(filepath.Join(filepath.Dir(CommandsCgroup), "cgroup.subtree_control"), []byte("+memory +pids"), 0),
		os.Mkdir(CommandsCgroup, 0o755),
		limit("memory.max", (kib-kib/256)<<10-ownMemory),
		limit("pids.max", min(threads, pids)*3/4),
		// Each command is a session, and so gets one share of the CPUs however many processes it has.
		sysctl("kernel/sched_autogroup_enabled", "1"),
		// Listing every process at each kill would keep a guest with thousands of them busy.
		sysctl("vm/oom_dump_tasks", "0"),
	)
}

func readSysctl(name string, into *int64) error {
	text, err := os.ReadFile("/proc/sys/" + name)
	if err == nil {
		_, err = fmt.Sscan(string(text), into)
	}
	return err
}
