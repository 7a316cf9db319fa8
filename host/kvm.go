package host

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// From linux/kvm.h.
const (
	kvmGetAPIVersion = 0xae00
	kvmCreateVM      = 0xae01
	kvmAPIVersion    = 12
)

// KVM returns nil if hardware virtualization looks usable, and otherwise a
// short reason. Only booting a guest proves that it is.
func KVM() error { return probeKVM("/proc/cpuinfo", "/dev/kvm") }

// probeKVM asks the CPU first, because a software KVM such as PVM opens and
// makes VMs too, but cannot run a stock guest.
func probeKVM(cpuinfo, device string) error {
	if kvmModule(cpuinfo) == "" {
		return errors.New("the CPU offers no hardware virtualization (no vmx or svm flag)")
	}
	fd, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("cannot open %s: %w", device, err)
	}
	defer unix.Close(fd)
	if version, err := unix.IoctlRetInt(fd, kvmGetAPIVersion); err != nil || version != kvmAPIVersion {
		return fmt.Errorf("%s does not speak the KVM API", device)
	}
	for {
		vm, err := unix.IoctlRetInt(fd, kvmCreateVM)
		if err == nil {
			return unix.Close(vm)
		}
		if !errors.Is(err, unix.EINTR) {
			return fmt.Errorf("KVM cannot make a VM: %w", err)
		}
	}
}

// kvmModule names the module that drives this CPU's virtualization, if it has any.
func kvmModule(cpuinfo string) string {
	text, _ := os.ReadFile(cpuinfo) // unread, it shows no flags
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(line, ":")
		if strings.TrimSpace(key) != "flags" {
			continue
		}
		switch flags := strings.Fields(value); {
		case slices.Contains(flags, "vmx"):
			return "kvm_intel"
		case slices.Contains(flags, "svm"):
			return "kvm_amd"
		}
		break
	}
	return ""
}
