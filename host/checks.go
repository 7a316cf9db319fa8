package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/host/internal/distro"
	"agentenv/host/internal/files"
	"agentenv/host/internal/run"
)

const (
	runSetup = "run `aenv setup`"
	beRoot   = "run it as root, with sudo"

	gib            = 1 << 30
	leastDisk      = 2 * gib
	advisedDisk    = 20 * gib
	advisedFiles   = 65536
	versionTimeout = 10 * time.Second
)

func (m *machine) checkRoot(context.Context, Options) Finding {
	if m.uid != 0 {
		return problem(Fail, beRoot, "aenv needs root, and this is uid %d", m.uid)
	}
	return fine("uid 0")
}

func (m *machine) checkArchitecture(context.Context, Options) Finding {
	if m.arch != "x86_64" {
		return problem(Fail, "use an x86-64 machine", "the server does not run on %s", m.arch)
	}
	return fine("%s", m.arch)
}

func (m *machine) checkKernel(context.Context, Options) Finding {
	if !distro.AtLeast(m.release, distro.MinKernel) {
		return problem(Fail, m.distro.KernelFix(), "Linux %s is older than %s", m.release, distro.MinKernel)
	}
	return fine("Linux %s on %s", m.release, m.distro)
}

func (m *machine) checkKVM(_ context.Context, o Options) Finding {
	err := m.kvm()
	fix := "use bare metal or a VM with nested virtualization, and enable it in the firmware"
	if errors.Is(err, fs.ErrPermission) && m.uid != 0 {
		fix = beRoot
	}
	switch {
	case err == nil:
		return fine("hardware virtualization is available")
	case o.VMM == VMMFirecracker:
		return problem(Fail, fix, "%v", err)
	}
	return problem(Warn, fix, "%v, so sandboxes are emulated: slow, and no security boundary", err)
}

func (m *machine) checkFirecracker(ctx context.Context, o Options) Finding {
	if o.VMM == VMMQEMU {
		return fine("not used: the VMM is QEMU")
	}
	level := Warn // QEMU steps in
	if o.VMM == VMMFirecracker {
		level = Fail
	} else if m.kvm() != nil {
		return fine("not used without KVM")
	}
	path, err := m.findFirecracker(o.BinDir)
	if err != nil {
		return problem(level, runSetup, "%v", err)
	}
	replace := fmt.Sprintf("remove %s and %s", path, runSetup)
	version, err := programVersion(ctx, path)
	switch {
	case err != nil:
		return problem(level, replace, "%v", err)
	case version != FirecrackerVersion:
		return problem(Warn, replace, "%s is version %s, and aenv is made for %s", path, version, FirecrackerVersion)
	}
	return fine("%s at %s", version, path)
}

func (m *machine) checkQEMU(ctx context.Context, o Options) Finding {
	if o.VMM == VMMFirecracker {
		return fine("not used: the VMM is Firecracker")
	}
	level := Fail
	if _, err := m.findFirecracker(o.BinDir); err == nil && o.VMM != VMMQEMU && m.kvm() == nil {
		level = Warn // only the fallback is lost
	}
	path, err := m.lookPath(qemuProgram)
	if err != nil {
		return problem(level, runSetup, "%s is not on PATH", qemuProgram)
	}
	version, err := programVersion(ctx, path)
	if err != nil {
		return problem(level, "reinstall the package "+qemuPackage, "%v", err)
	}
	return fine("%s at %s", version, path)
}

var versionNumber = regexp.MustCompile(`\d+\.\d+\.\d+\S*`)

func programVersion(ctx context.Context, path string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, versionTimeout)
	defer cancel()
	out, err := run.Cmd{}.Output(ctx, path, "--version")
	if err != nil {
		return "", err
	}
	version := versionNumber.Find(out)
	if version == nil {
		return "", fmt.Errorf("%s does not say its version", path)
	}
	return string(version), nil
}

// device is a kernel feature that shows as a device file.
type device struct {
	module, path string
	// level and loss describe a host without it.
	level Level
	loss  string
}

var (
	ublkDevice = device{"ublk_drv", "/dev/ublk-control", Warn, "disks are served through FUSE"}
	fuseDevice = device{"fuse", "/dev/fuse", Fail, "no snapshot can be restored"}
	tunDevice  = device{"tun", "/dev/net/tun", Fail, "sandboxes have no network"}
)

func (m *machine) checkDevice(ctx context.Context, d device) Finding {
	f, err := os.OpenFile(m.path(d.path), os.O_RDWR, 0)
	if err == nil {
		_ = f.Close() // nothing was written
		return fine("%s", d.path)
	}
	return problem(d.level, m.deviceFix(ctx, d, err), "cannot open %s (%v), so %s", d.path, errors.Unwrap(err), d.loss)
}

// checkUblk knows that the driver is spoken to through io_uring, which hardened hosts turn off.
func (m *machine) checkUblk(ctx context.Context, o Options) Finding {
	d := ublkDevice
	if o.NeedsUblk {
		d.level, d.loss = Fail, "the server will not start while the disk setting is ublk"
	}
	f := m.checkDevice(ctx, d)
	if f.Level == OK && m.sysctl("kernel/io_uring_disabled") == "2" {
		return problem(d.level, "run `sysctl kernel.io_uring_disabled=1`, which allows it to root alone", "io_uring is turned off, so %s", d.loss)
	}
	return f
}

// sysctl is empty for one that cannot be read.
func (m *machine) sysctl(name string) string {
	value, _ := os.ReadFile(m.path("proc/sys/" + name))
	return strings.TrimSpace(string(value))
}

func (m *machine) deviceFix(ctx context.Context, d device, err error) string {
	extra := m.distro.ExtraModules(m.release)
	switch {
	case errors.Is(err, fs.ErrPermission) && m.uid != 0:
		return beRoot
	case errors.Is(err, fs.ErrPermission) || files.Exists(m.path("sys/module/"+d.module)):
		return "in a container, pass that device in"
	case m.modprobe(ctx, "--dry-run", d.module) == nil:
		return fmt.Sprintf("run `modprobe %s`", d.module)
	case d == ublkDevice && extra != "":
		return fmt.Sprintf("for %s, run `apt-get install %s` and `aenv setup`", d.module, extra)
	}
	return fmt.Sprintf("use a kernel that has the module %s", d.module)
}

func (m *machine) checkEBPF(context.Context, Options) Finding {
	err := m.ebpf()
	switch {
	case err == nil:
		return fine("the network programs load")
	case m.uid != 0:
		return problem(Fail, beRoot, "%v", err)
	}
	return problem(Fail, "use the distribution's kernel; run a container privileged", "%v", err)
}

func (m *machine) checkForwarding(context.Context, Options) Finding {
	const name = "net/ipv4/ip_forward"
	if m.sysctl(name) == "1" {
		return fine("IPv4 is forwarded")
	}
	if errors.Is(unix.Access(m.path("proc/sys/"+name), unix.W_OK), unix.EROFS) {
		return problem(Fail, "run the container privileged, or with `--sysctl net.ipv4.ip_forward=1`", "it is off, and /proc/sys is read-only")
	}
	return fine("the server will turn it on")
}

func (m *machine) checkCgroups(context.Context, Options) Finding {
	err := m.cgroups()
	fix := "give a systemd unit Delegate=yes, and a container a writable /sys/fs/cgroup"
	switch {
	case err == nil:
		return fine("each VMM's CPU, memory and tasks are limited")
	case m.uid != 0:
		fix = beRoot
	}
	return problem(Warn, fix, "VMMs would run without these limits: %v", err)
}

func (m *machine) checkRange(_ context.Context, o Options) Finding {
	if o.Serving {
		return fine("the running server has its range")
	}
	if err := m.freeRange(o.Network); err != nil {
		return problem(Fail, "set network to a private range, from /16 to /30, that this host does not use", "%s: %v", o.Network, err)
	}
	return fine("%s is free", o.Network)
}

func (m *machine) checkFirewall(_ context.Context, o Options) Finding {
	if err := m.firewall(o.Network); err != nil {
		return problem(Warn, "let the firewall pass the traffic of "+o.Network.String(), "%v", err)
	}
	return fine("no rule is known to stop %s", o.Network)
}

func (m *machine) checkGuest(_ context.Context, o Options) Finding {
	a, err := m.inspect(o.GuestDir)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return problem(Fail, beRoot, "%v", err)
	case err != nil:
		return problem(Fail, runSetup, "missing or out of date in %s", o.GuestDir)
	case !files.Exists(o.Envd):
		return problem(Fail, "install aenv-envd beside aenv", "there is no envd at %q", o.Envd)
	}
	return fine("Linux %s in %s", a.Release, o.GuestDir)
}

func (m *machine) checkMke2fs(context.Context, Options) Finding {
	path, err := m.lookPath("mke2fs")
	if err != nil {
		return problem(Warn, runSetup, "it is not on PATH, so no image can be converted")
	}
	return fine("%s", path)
}

// filesystemOf describes where a directory is, or would be made.
func filesystemOf(path string) (dir string, st unix.Statfs_t, err error) {
	dir = filepath.Clean(path)
	for !files.Exists(dir) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
	}
	err = unix.Statfs(dir, &st)
	return dir, st, err
}

func (m *machine) checkHome(_ context.Context, o Options) Finding {
	const fix = "remount it, or set AENV_HOME to a directory on another disk"
	switch dir, st, err := filesystemOf(o.Home); {
	case err != nil:
		return problem(Warn, "check that disk", "cannot examine %s: %v", dir, err)
	case st.Flags&unix.ST_RDONLY != 0:
		return problem(Fail, fix, "%s is read-only", dir)
	case st.Flags&unix.ST_NOEXEC != 0 && o.VMM != VMMQEMU && m.kvm() == nil:
		level := Warn // QEMU steps in
		if o.VMM == VMMFirecracker {
			level = Fail
		}
		return problem(level, fix, "%s is mounted noexec, and Firecracker is run from there", dir)
	case st.Type == unix.TMPFS_MAGIC:
		return problem(Warn, "set AENV_HOME to a directory on a disk", "%s is in memory, so paused sandboxes would not outlast a reboot", dir)
	}
	return fine("%s", o.Home)
}

func checkDisk(_ context.Context, o Options) Finding {
	const fix = "free some space, or set AENV_HOME to a directory on a larger disk"
	dir, st, err := filesystemOf(o.Home)
	if err != nil {
		return problem(Warn, "check that disk", "cannot measure %s: %v", dir, err)
	}
	free := st.Bavail * uint64(st.Frsize)
	detail := fmt.Sprintf("%.1f GiB in %s", float64(free)/gib, dir)
	switch {
	case free < leastDisk:
		return problem(Fail, fix, "only %s", detail)
	case free < advisedDisk:
		return problem(Warn, fix, "only %s, which snapshots fill quickly", detail)
	}
	return fine("%s", detail)
}

// checkOpenFiles reads the hard limit, to which Go raises the soft one at start.
func checkOpenFiles(context.Context, Options) Finding {
	fix := fmt.Sprintf("raise it to %d or more with `ulimit -n`, or LimitNOFILE in a systemd unit", advisedFiles)
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return problem(Warn, fix, "cannot read the limit: %v", err)
	}
	if limit.Max < advisedFiles {
		return problem(Warn, fix, "the limit is %d, and every sandbox and connection takes some", limit.Max)
	}
	return fine("the limit is %d", limit.Max)
}
