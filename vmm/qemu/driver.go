// Package qemu runs guests on QEMU's microvm machine, emulated, for hosts where
// Firecracker cannot run. It is slow and it is no security boundary.
//
// QEMU has no diff snapshots, so the driver makes them: the guest's memory is a
// private mapping of a file, and what it has changed is the part of that
// mapping which the file no longer backs.
package qemu

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"agentenv/internal/cgroup"
	"agentenv/internal/sock"
	"agentenv/vmm"
	"agentenv/vmm/jail"
)

// Name is this VMM's name in settings and manifests.
const Name = "qemu"

// needs are its translated code, the tables that go with that, and a pool of up to 64 threads for disks.
var needs = jail.Needs{MemoryMB: 384, Threads: 128}

// sandbox is QEMU's own seccomp filter, at its strictest.
const sandbox = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"

// Driver is the vmm.Driver for QEMU.
type Driver struct {
	binary  string
	version string
	cgroups *cgroup.Tree
}

var versionLine = regexp.MustCompile(`version ([0-9]+\.[0-9]+)`)

// New returns a driver for the QEMU on PATH.
func New(ctx context.Context, cgroups *cgroup.Tree) (*Driver, error) {
	binary, err := exec.LookPath("qemu-system-x86_64")
	if err == nil {
		binary, err = filepath.EvalSymlinks(binary)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: run `aenv setup`", err)
	}
	out, err := exec.CommandContext(ctx, binary, "--version").Output()
	if err != nil {
		return nil, fmt.Errorf("%s --version: %w", binary, err)
	}
	match := versionLine.FindSubmatch(out)
	if match == nil {
		return nil, fmt.Errorf("%s --version printed %q, which names no release", binary, out)
	}
	return &Driver{binary: binary, version: string(match[1]), cgroups: cgroups}, nil
}

// Name implements vmm.Driver.
func (d *Driver) Name() string { return Name }

// Version implements vmm.Driver.
func (d *Driver) Version() string { return d.version }

// Releases implements vmm.Driver.
func (d *Driver) Releases() []string { return nil }

// Prepare implements vmm.Driver. QEMU is never started early, since its memory is named on its command line.
func (d *Driver) Prepare(_ context.Context, site vmm.Site, _ string, _ bool) (vmm.Spare, error) {
	var files []jail.File
	if prefix := filepath.Dir(filepath.Dir(d.binary)); !strings.HasPrefix(d.binary, "/usr/") {
		files = append(files, jail.File{Name: prefix, Source: prefix, ReadOnly: true})
	}
	j, err := jail.New(site, jail.Plan{Name: filepath.Base(d.binary), Cgroups: d.cgroups, Needs: needs, Files: files})
	if err != nil {
		return nil, err
	}
	return &spare{d, j, site}, nil
}

// Adopt implements vmm.Driver. QEMU runs one command at a time, so its answer means that the last is over.
func (d *Driver) Adopt(ctx context.Context, site vmm.Site, version string, shape vmm.Shape) (vmm.VM, error) {
	v := &vm{shape: shape, dir: site.Dir, version: version}
	err := jail.Adopt(site, filepath.Base(d.binary), func(p *jail.Process) error {
		v.Process = p
		return v.withMonitor(ctx, func(q *qmp) error {
			status, err := q.status()
			if status == "inmigrate" {
				return jail.ErrNoGuest
			}
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	return v, nil
}

type spare struct {
	*Driver
	jail *jail.Jail
	site vmm.Site
}

func (s *spare) Discard() { s.jail.Close() }

func (s *spare) Boot(ctx context.Context, spec vmm.Spec, kernel vmm.Kernel) (vmm.VM, error) {
	defer s.Discard()
	// An emulated guest on a busy host hangs calibrating its clock, so it is told
	// the rate. It has no speculation to mitigate.
	//
	// QEMU 7.2's cmpxchg16b can leave an earlier operand in the flags, and the kernel's allocator
	// then runs with the trap and direction flags set. Programs still see the instruction in CPUID.
	args := fmt.Sprintf("%s reboot=t tsc_early_khz=%d tsc=reliable no_timer_check mitigations=off clearcpuid=cx16", vmm.KernelArgs, tscKHz())
	return s.start(ctx, spec, "", jail.Command{
		Args:  []string{"-kernel", jail.Kernel, "-initrd", jail.Initramfs, "-append", args},
		Files: jail.KernelFiles(kernel),
	})
}

func (s *spare) Restore(ctx context.Context, spec vmm.Spec, saved vmm.Saved) (vmm.VM, error) {
	defer s.Discard()
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	fed := make(chan struct{})
	go func() {
		defer close(fed)
		defer w.Close()
		_, _ = w.Write(saved.State) // QEMU reports a short state
	}()
	v, err := s.start(ctx, spec, "fd:4", jail.Command{
		// The state has no configuration section, which only a migration writes.
		Args:  []string{"-incoming", "defer", "-global", "migration.send-configuration=off"},
		Extra: []*os.File{r},
	})
	r.Close()
	w.Close()
	<-fed
	if err != nil && saved.Version != s.version {
		err = fmt.Errorf("restore on QEMU %s what QEMU %s saved: %w", s.version, saved.Version, err)
	}
	return v, err
}

// start runs QEMU with c added to what every VM has, has it load the state at
// incoming if there is one, and returns once the guest runs.
func (s *spare) start(ctx context.Context, spec vmm.Spec, incoming string, c jail.Command) (vmm.VM, error) {
	if err := s.jail.Fit(spec.Shape); err != nil {
		return nil, err
	}
	monitor, err := listenForChild(filepath.Join(s.site.Dir, socketFile))
	if err != nil {
		return nil, err
	}
	c.Args = append(s.machineArgs(spec.Shape), c.Args...)
	if !s.site.Unconfined {
		c.Args = append(c.Args, "-sandbox", sandbox)
	}
	c.Extra = append([]*os.File{monitor}, c.Extra...)
	c.Files = append(jail.FilesOf(spec, true), c.Files...)
	p, err := s.jail.Start(c)
	monitor.Close()
	if err != nil {
		return nil, err
	}
	v := &vm{Process: p, shape: spec.Shape, dir: s.site.Dir, version: s.version}
	err = v.withMonitor(ctx, func(q *qmp) error {
		if p.MarkLoading(); incoming != "" {
			if _, err := q.execute("migrate-incoming", map[string]any{"uri": incoming}); err != nil {
				return err
			}
		}
		return q.awaitRunning()
	})
	if err != nil {
		return nil, p.Abandon(err)
	}
	return v, nil
}

// listenForChild makes the monitor's socket, so that it can be dialled before QEMU is up.
func listenForChild(path string) (*os.File, error) {
	l, err := sock.Listen(path)
	if err != nil {
		return nil, err
	}
	defer l.Close()
	return l.File()
}
