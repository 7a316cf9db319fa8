package inside

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"agentenv/envd/api"
	"agentenv/internal/isolate"
	"agentenv/test/lab/internal/wire"
)

// BootModules are what init needs before it can see the host's files.
var BootModules = []string{"virtio_pci", "virtio_console", "virtio_blk", "virtiofs", "overlay", "ext4"}

// The kernel asks for most modules when they are first needed. These have device
// nodes instead, which would be missing until then.
var deviceModules = []string{"kvm_amd", "ublk_drv", "fuse", "tun", "loop"}

// tempDir is the command's TMPDIR. It is short, to leave room in a socket's name.
const tempDir = "/run/tmp"

type mount struct {
	source, target, kind string
	flags                uintptr
	options              string
}

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.kind, m.flags, m.options); err != nil {
			return fmt.Errorf("mount %s on %s: %w", m.source, m.target, err)
		}
	}
	return nil
}

func kernelMounts(root string) []mount {
	return []mount{
		{"proc", root + "/proc", "proc", 0, ""},
		{"sysfs", root + "/sys", "sysfs", 0, ""},
		{"devtmpfs", root + "/dev", "devtmpfs", 0, "mode=755"},
	}
}

func startDevices() error {
	if err := mountAll(kernelMounts("")...); err != nil {
		return err
	}
	modules, err := filepath.Glob("/" + api.InitramfsModules + "/*")
	if err != nil {
		return err
	}
	for _, path := range modules {
		image, err := os.ReadFile(path)
		if err == nil {
			err = unix.InitModule(image, "")
		}
		if err != nil {
			return fmt.Errorf("load %s: %w", path, err)
		}
	}
	return nil
}

// becomeHost moves into the host's tree and starts what a booted system has.
func becomeHost(job *wire.Job) error {
	const root = "/root"
	for _, step := range []func() error{
		func() error { return mountTree(root) },
		func() error { return mountSystem(root) },
		func() error { return switchRoot(root) },
		linkStreams,
		func() error { return loadModules(job) },
		isolate.LoopbackUp,
		raiseLimits,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// mountTree lays the scratch disk over the host's files, to take all writes.
func mountTree(root string) error {
	const disk = "/dev/vda"
	if err := await(func() error { return unix.Access(disk, unix.F_OK) }); err != nil {
		return fmt.Errorf("find %s: %w", disk, err)
	}
	err := mountAll(
		mount{wire.HostTag, "/host", "virtiofs", unix.MS_RDONLY, ""},
		mount{disk, "/scratch", "ext4", unix.MS_NOATIME, "nobarrier,noinit_itable,no_prefetch_block_bitmaps"},
	)
	if err != nil {
		return err
	}
	for _, dir := range []string{"upper", "work", "tmp"} {
		if err := os.Mkdir("/scratch/"+dir, 0o755); err != nil {
			return err
		}
	}
	if err := unix.Chmod("/scratch/tmp", 0o1777); err != nil {
		return err
	}
	return mountAll(mount{"overlay", root, "overlay", unix.MS_NOATIME, "lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work,redirect_dir=on"})
}

func mountSystem(root string) error {
	return mountAll(append(kernelMounts(root),
		mount{"devpts", root + "/dev/pts", "devpts", 0, "gid=5,mode=620,ptmxmode=666"},
		mount{"tmpfs", root + "/dev/shm", "tmpfs", 0, "mode=1777"},
		mount{"cgroup2", root + "/sys/fs/cgroup", "cgroup2", 0, ""},
		mount{"bpf", root + "/sys/fs/bpf", "bpf", 0, "mode=700"},
		mount{"tmpfs", root + "/run", "tmpfs", 0, "mode=755"},
		mount{"/scratch/tmp", root + tempDir, "", unix.MS_BIND, ""},
	)...)
}

// switchRoot puts root on top of the initramfs. pivot_root and user namespaces
// are refused to a process that has only changed its root to a directory.
func switchRoot(root string) error {
	if err := os.Chdir(root); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return fmt.Errorf("move the root: %w", err)
	}
	return unix.Chroot(".")
}

func linkStreams() error {
	return errors.Join(
		os.Symlink("/proc/self/fd", "/dev/fd"),
		os.Symlink("fd/0", "/dev/stdin"),
		os.Symlink("fd/1", "/dev/stdout"),
		os.Symlink("fd/2", "/dev/stderr"),
	)
}

// loadModules shows the modules to the host's modprobe. The kernel runs the same
// program, as it shares init's root.
func loadModules(job *wire.Job) error {
	if err := mountAll(mount{job.Modules, "/lib/modules/" + job.Release, "", unix.MS_BIND, ""}); err != nil {
		return err
	}
	// The host's options and blacklist are for another kernel.
	for _, dir := range []string{"/etc/modprobe.d", "/lib/modprobe.d"} {
		if err := mountAll(mount{"tmpfs", dir, "tmpfs", 0, "mode=755"}); err != nil {
			return err
		}
	}
	if out, err := exec.Command("/sbin/modprobe", append([]string{"-a"}, deviceModules...)...).CombinedOutput(); err != nil {
		return fmt.Errorf("modprobe (from the package kmod): %w: %s", err, strings.TrimSpace(string(out)))
	}
	// As udev leaves them.
	return errors.Join(os.Chmod("/dev/fuse", 0o666), os.Chmod("/dev/net/tun", 0o666))
}

func raiseLimits() error {
	return unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 20, Max: 1 << 20})
}
