// Package boot is what envd does because it is PID 1: it brings the guest up
// from the initramfs and later moves it onto the root disk.
//
// Invariants:
//   - Start does all that does not need the root disk, because it runs once for
//     a blank snapshot while MountRoot runs for each disk.
//   - Nothing reads boot_id, so the first read after a reseed makes a new one.
//   - Nothing here runs in the background, but for under a minute after Reclaim.
//
// No lock here is held while another is taken.
package boot

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"agentenv/envd/api"
	"agentenv/envd/standin"
)

// ToolsPath lists the directories that hold the static bash and busybox's applets.
func ToolsPath() []string { return []string{filepath.Dir(api.Bash), standin.AppletsDir} }

// Machine is the guest's kernel and disks.
type Machine struct {
	rootDisk string
	// These stay open, so that they work whatever users do to /dev and /proc.
	random, dropCaches int
	root               struct {
		sync.Mutex
		// entered is set at the point of no return, and err is what came of it.
		entered bool
		err     error
	}
	memory memory
}

// Start brings the guest to its blank state: everything but the root disk is
// ready. It waits for a child, so it must run before anything reaps them.
func Start() (*Machine, error) {
	if os.Getpid() != 1 {
		return nil, errors.New("this program is a guest's init and runs only as PID 1")
	}
	surviveSignals()
	m := &Machine{}
	for _, step := range []struct {
		name string
		run  func() error
	}{
		{"mount the kernel's filesystems", mountKernelFilesystems},
		{"fill /dev", fillDev},
		{"load modules", loadModules},
		{"set limits", setLimits},
		{"set up the network", setUpNetwork},
		{"attach the disks", m.attachDisks},
		{"supply the stand-ins", supplyStandIns},
		{"open the kernel's controls", m.openControls},
		{"free the initramfs", freeInitramfs},
		{"make the cgroup for commands", encloseCommands},
	} {
		if err := step.run(); err != nil {
			return nil, fmt.Errorf("%s: %w", step.name, err)
		}
	}
	return m, nil
}

// surviveSignals keeps `kill 1` from ending init. The kernel shields PID 1 from
// SIGKILL and the OOM killer, but not from signals that have a handler, and
// Go's handlers exit. They are caught and dropped, since children would inherit
// an ignored signal.
func surviveSignals() {
	signal.Notify(make(chan os.Signal, 1),
		unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGILL, unix.SIGTRAP, unix.SIGABRT, unix.SIGBUS,
		unix.SIGFPE, unix.SIGSEGV, unix.SIGPIPE, unix.SIGTERM, unix.SIGSTKFLT, unix.SIGSYS)
}

func loadModules() error {
	dir := "/" + api.InitramfsModules
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) { // a kernel may have its drivers built in
		return err
	}
	for _, entry := range entries {
		f, err := os.Open(filepath.Join(dir, entry.Name()))
		if err != nil {
			return err
		}
		err = unix.FinitModule(int(f.Fd()), "", 0)
		f.Close()
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("%s: %w", entry.Name(), err)
		}
	}
	return nil
}

// setLimits sets what every process inherits.
func setLimits() error {
	unix.Umask(0o022)
	return errors.Join(
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 16, Max: 1 << 20}),
		// The defaults scale with memory and are too few to watch a source tree in a small guest.
		sysctl("fs/inotify/max_user_watches", "524288"),
		sysctl("fs/inotify/max_user_instances", "1024"),
		// It wakes an idle guest twice a second, and a page that it moves is no longer shared.
		sysctl("vm/compaction_proactiveness", "0"),
	)
}

func sysctl(name, value string) error {
	return os.WriteFile("/proc/sys/"+name, []byte(value), 0)
}

func (m *Machine) openControls() (err error) {
	if m.random, err = unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0); err == nil {
		m.dropCaches, err = unix.Open("/proc/sys/vm/drop_caches", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	}
	return err
}

// supplyStandIns shows this very program as sudo, which so takes no more memory.
// Its mount is the only one under api.Dir that honours setuid.
func supplyStandIns() error {
	return errors.Join(
		standin.WriteReadyTools(api.ReadyTools, api.Bash),
		os.Chmod("/init", os.ModeSetuid|0o755),
		os.WriteFile(standin.SudoPath, nil, 0o755),
		bindFile("/init", standin.SudoPath),
		os.NewSyscallError("remount sudo", unix.Mount("", standin.SudoPath, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, "")),
	)
}

// freeInitramfs removes the modules that the kernel unpacked.
func freeInitramfs() error { return os.RemoveAll("/" + api.InitramfsModules) }

// SetClock sets the wall clock. Go's timers use the monotonic clock and do not move.
func (*Machine) SetClock(now time.Time) error {
	ts := unix.NsecToTimespec(now.UnixNano())
	return os.NewSyscallError("clock_settime", unix.ClockSettime(unix.CLOCK_REALTIME, &ts))
}

// Reseed mixes entropy into the kernel's pool and rekeys its generator at once.
func (m *Machine) Reseed(entropy []byte) error {
	// struct rand_pool_info: bits to credit, length, bytes.
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(entropy)))
	info = binary.NativeEndian.AppendUint32(info, uint32(len(entropy)))
	info = append(info, entropy...)
	// The kernel only reads info, and the conversion in the call keeps it alive.
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(m.random), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0])))
	if errno != 0 {
		return os.NewSyscallError("RNDADDENTROPY", errno)
	}
	return os.NewSyscallError("RNDRESEEDCRNG", unix.IoctlSetInt(m.random, unix.RNDRESEEDCRNG, 0))
}
