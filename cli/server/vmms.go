package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"agentenv/host"
	"agentenv/internal/cgroup"
	"agentenv/sandbox/machine"
	"agentenv/template/build"
	"agentenv/vmm"
	"agentenv/vmm/firecracker"
	"agentenv/vmm/qemu"
)

// candidate is a VMM that is installed and looks usable, or why it is not.
type candidate struct {
	name    string
	driver  vmm.Driver
	err     error
	cgroups *cgroup.Tree // of its VMMs
}

// findVMMs lists the VMMs, best first. Those that are not chosen for new
// sandboxes still restore their own snapshots.
func (n *node) findVMMs(ctx context.Context) error {
	cgroups, err := n.openCgroups()
	if err != nil {
		return err
	}
	fc, q := candidate{name: firecracker.Name, cgroups: cgroups}, candidate{name: qemu.Name, cgroups: cgroups}
	fc.driver, fc.err = n.openFirecracker(ctx, cgroups)
	q.driver, q.err = qemu.New(ctx, cgroups)
	n.candidates = []candidate{fc, q}
	return nil
}

func (n *node) openCgroups() (*cgroup.Tree, error) {
	cgroups, err := cgroup.Open(filepath.Join(n.home, "run", "cgroups"))
	if err != nil {
		return nil, err
	}
	n.teardown.Push(cgroups.Close)
	if err := cgroups.Lacking(); err != nil {
		slog.Warn("VMMs run without these cgroup limits; give a systemd unit Delegate=yes, and a container a writable /sys/fs/cgroup",
			"why", strings.ReplaceAll(err.Error(), "\n", "; "))
	}
	return cgroups, nil
}

func (n *node) openFirecracker(ctx context.Context, cgroups *cgroup.Tree) (vmm.Driver, error) {
	if err := host.KVM(); err != nil {
		return nil, err
	}
	binary, err := host.FindFirecracker(n.binDir())
	if err != nil {
		return nil, err
	}
	return firecracker.New(ctx, binary, n.keptDir(), cgroups)
}

func (n *node) drivers() (usable []vmm.Driver) {
	for _, c := range n.candidates {
		if c.err == nil {
			usable = append(usable, c.driver)
		}
	}
	return usable
}

// chooseVMM takes the first VMM that is seen to restore the base template.
func (n *node) chooseVMM(ctx context.Context) error {
	var reasons []string
	for _, c := range n.candidates {
		if n.vmm != host.VMMAuto && n.vmm != c.name {
			continue
		}
		if c.err == nil {
			n.runtime.UseGuest(n.guestOn(c.driver))
			c.err = n.builds.EnsureBase(ctx, build.Recipe{Shape: n.base, Disk: n.assets.Base, DiskID: n.assets.BaseID})
		}
		if ctx.Err() != nil {
			return errors.New("interrupted")
		}
		if build.IsOutage(c.err) { // were it to pass meanwhile, the node would emulate its guests for no reason
			return fmt.Errorf("start the base template on %s: %w", c.name, c.err)
		}
		if c.err != nil {
			reasons = append(reasons, fmt.Sprintf("%s cannot run here: %v", c.name, c.err))
			continue
		}
		n.driver = c.driver
		c.cgroups.Sweep() // the orphans have been killed by now
		n.announceVMM(reasons)
		return nil
	}
	return fmt.Errorf("no VMM works, and `aenv doctor` may say why: %s", strings.Join(reasons, "; "))
}

func (n *node) announceVMM(passedOver []string) {
	why := "KVM works, and a guest was restored on it"
	if n.vmm != host.VMMAuto {
		why = "the vmm setting asks for it"
	} else if len(passedOver) > 0 {
		why = strings.Join(passedOver, "; ")
	}
	slog.Info("sandboxes run on "+n.driver.Name(), "version", n.driver.Version(), "why", why)
	if n.driver.Name() == qemu.Name {
		slog.Warn("QEMU emulates its guests: they are slow, and it is no security boundary")
	}
}

func (n *node) guestOn(driver vmm.Driver) machine.Guest {
	a := n.assets
	g := machine.Guest{
		Driver: driver, Kernel: vmm.Kernel{Image: a.Kernel, Initramfs: a.Initramfs}, Tools: a.Tools,
		KernelID: a.BootID, ToolsID: a.ToolsID, HostCPU: cpuModel(),
	}
	if driver.Name() != qemu.Name {
		g.CPU = vmm.HostCPU()
	}
	return g
}

var modelLine = regexp.MustCompile(`(?m)^model name\s*: (.*)$`)

func cpuModel() string {
	info, _ := os.ReadFile("/proc/cpuinfo") // the model is only a label
	if match := modelLine.FindSubmatch(info); match != nil {
		return string(match[1])
	}
	return "unknown"
}
