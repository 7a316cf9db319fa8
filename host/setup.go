package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"agentenv/host/internal/files"
)

// modulesLoadFile makes the host load ublk_drv and KVM before any service starts. Left to udev, KVM
// may come later than the server, which would then choose QEMU. The others load at their first use.
const modulesLoadFile = "etc/modules-load.d/aenv.conf"

// Setup installs all that the server needs on this machine.
func Setup(ctx context.Context, o Options) error { return thisMachine().setup(ctx, o) }

func (m *machine) setup(ctx context.Context, o Options) error {
	if o.Progress == nil {
		o.Progress = io.Discard
	}
	for _, step := range []func(context.Context, Options) error{
		m.checkBasics, m.installPackages, m.loadModules, m.provideVMM, m.buildGuest,
	} {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := step(ctx, o); err != nil {
			return err
		}
	}
	return nil
}

// checkBasics stops setup before it changes a machine that it cannot help.
func (m *machine) checkBasics(ctx context.Context, o Options) error {
	if err := o.checkVMM(); err != nil {
		return err
	}
	if o.GuestDir == "" || o.BinDir == "" || o.Envd == "" {
		return errors.New("setup needs a guest directory, a directory for programs and the path of envd")
	}
	for _, check := range []check{m.checkRoot, m.checkArchitecture, m.checkKernel} {
		if f := check(ctx, o); f.Level == Fail {
			return fmt.Errorf("%s: %s", f.Detail, f.Fix)
		}
	}
	if _, err := os.Stat(o.Envd); err != nil {
		return fmt.Errorf("find envd: %w", err)
	}
	return nil
}

// loadModules loads what the kernel has. What it lacks is no reason to stop:
// the server has a fallback, or the files may be meant for another machine.
func (m *machine) loadModules(ctx context.Context, o Options) error {
	kvm := device{module: kvmModule(m.path("proc/cpuinfo")), path: "/dev/kvm"}
	if kvm.module != "" && !files.Exists(m.path(kvm.path)) {
		_ = m.modprobe(ctx, kvm.module) // provideVMM reports the outcome
	}
	for _, d := range []device{ublkDevice, fuseDevice, tunDevice} {
		if !files.Exists(m.path(d.path)) {
			_ = m.modprobe(ctx, d.module) // checkDevice reports the outcome
		}
		if f := m.checkDevice(ctx, d); f.Level != OK {
			fmt.Fprintf(o.Progress, "Note: %s; %s\n", f.Detail, f.Fix)
		}
	}
	var lines string
	for _, d := range []device{kvm, ublkDevice} {
		if d.module != "" && files.Exists(m.path(d.path)) {
			lines += d.module + "\n"
		}
	}
	path := m.path(modulesLoadFile)
	if have, _ := os.ReadFile(path); lines == "" || string(have) == lines || !files.Exists(filepath.Dir(path)) {
		return nil
	}
	if err := os.WriteFile(path, []byte(lines), 0o644); err != nil {
		fmt.Fprintf(o.Progress, "Note: the modules will not load at boot: %v\n", err)
	}
	return nil
}

func (m *machine) provideVMM(ctx context.Context, o Options) error {
	if o.VMM == VMMQEMU {
		fmt.Fprintln(o.Progress, "VMM: QEMU")
		return nil
	}
	if noKVM := m.kvm(); noKVM != nil {
		if o.VMM == VMMFirecracker {
			return fmt.Errorf("cannot use Firecracker: %w", noKVM)
		}
		fmt.Fprintf(o.Progress, "VMM: QEMU, emulated, because %v\n", noKVM)
		return nil
	}
	path, err := m.findFirecracker(o.BinDir)
	if err != nil {
		if path, err = downloadFirecracker(ctx, o); err != nil {
			return fmt.Errorf("download Firecracker %s (or put it and its jailer in one directory on PATH): %w", FirecrackerVersion, err)
		}
	}
	fmt.Fprintf(o.Progress, "VMM: Firecracker at %s\n", path)
	return nil
}

func (m *machine) buildGuest(ctx context.Context, o Options) error {
	a, err := m.build(ctx, o.GuestDir, o.Envd, o.Extras, o.Progress)
	if err == nil {
		fmt.Fprintf(o.Progress, "Guest: Linux %s in %s\n", a.Release, o.GuestDir)
	}
	return err
}

func (m *machine) path(name string) string { return filepath.Join(m.root, name) }
