package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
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

// sysctl is empty for one that cannot be read.
func (m *machine) sysctl(name string) string {
	value, _ := os.ReadFile(m.path("proc/sys/" + name))
	return strings.TrimSpace(string(value))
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
