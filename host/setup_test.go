package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"agentenv/host/guest"
	"agentenv/host/internal/distro"
	"agentenv/host/internal/files"
	"agentenv/internal/isolate"
)

func TestMain(m *testing.M) { isolate.Main(m) }

var (
	bookworm = distro.Distro{ID: "debian", Version: "12", Codename: "bookworm"}
	noble    = distro.Distro{ID: "ubuntu", Version: "24.04", Codename: "noble"}
	errNoKVM = errors.New("no vmx or svm flag")
)

// testHost is a fresh Debian 12 machine in a directory, with a 6.12 kernel that
// has every module, KVM, and a release server of its own.
type testHost struct {
	*machine
	t       *testing.T
	options Options
	log     strings.Builder
	server  *releaseServer

	kvmErr    error
	modules   map[string]string // what modprobe knows, and the device that each makes
	installed []string
	built     bool
}

func newTestHost(t *testing.T) *testHost {
	h := &testHost{t: t, server: serveRelease(t, goodRelease(t)), modules: map[string]string{"kvm_amd": "/dev/kvm"}}
	for _, d := range []device{ublkDevice, fuseDevice, tunDevice} {
		h.modules[d.module] = d.path
	}
	find := func(program string) (string, error) { return exec.LookPath(h.path("usr/bin/" + program)) }
	h.machine = &machine{
		arch: "x86_64", release: "6.12.0-1-amd64", distro: bookworm, root: t.TempDir(),
		kvm: func() error { return h.kvmErr }, ebpf: func() error { return nil }, cgroups: func() error { return nil },
		freeRange: func(netip.Prefix) error { return nil }, firewall: func(netip.Prefix) error { return nil },
		lookPath: find, findSystem: find,
		modprobe: h.loadModule, install: h.addPackages, inspect: h.inspectGuest,
		build: func(context.Context, string, string, guest.Extras, io.Writer) (guest.Assets, error) {
			h.built = true
			return guest.Assets{}, nil
		},
	}
	h.put("proc/cpuinfo", "flags\t\t: fpu svm lm\n")
	h.put("proc/swaps", swapsHead+"/dev/zram0 partition 1000 0 100\n")
	h.put("proc/pressure/memory", "")
	h.put("usr/bin/jailer", "")
	h.put("etc/modules-load.d/modules.conf", "")
	h.options = Options{
		Home: h.path("home"), GuestDir: h.path("home/guest"), BinDir: h.path("home/bin"), Envd: h.put("envd", ""),
		FirecrackerURL: h.server.URL, Progress: &h.log,
	}
	return h
}

func (h *testHost) put(name, text string) string {
	if err := files.Create(h.path(name), 0o755, files.From(strings.NewReader(text))); err != nil {
		h.t.Fatal(err)
	}
	return h.path(name)
}

func (h *testHost) loadModule(_ context.Context, args ...string) error {
	device, ok := h.modules[args[len(args)-1]]
	if !ok {
		return errors.New("module not found")
	}
	if args[0] != "--dry-run" {
		h.put(device, "")
	}
	return nil
}

func (h *testHost) addPackages(_ context.Context, packages []string, _ io.Writer) error {
	h.installed = append(h.installed, packages...)
	programs := guest.BuildPrograms()
	programs["modprobe"], programs[qemuProgram] = "kmod", qemuPackage
	for program, pkg := range programs {
		if slices.Contains(packages, pkg) {
			h.put("usr/bin/"+program, script(program+" version 7.2.0"))
		}
	}
	h.put(caBundle, "")
	return nil
}

func (h *testHost) inspectGuest(string) (guest.Assets, error) {
	if !h.built {
		return guest.Assets{}, errors.New("not built")
	}
	return guest.Assets{}, nil
}

func (h *testHost) mustSetup() {
	h.t.Helper()
	if err := h.setup(h.t.Context(), h.options); err != nil {
		h.t.Fatal(err)
	}
}

func script(says string) string { return fmt.Sprintf("#!/bin/sh\necho %s\n", says) }

func TestSetupOfAFreshMachineAndAgain(t *testing.T) {
	h := newTestHost(t)
	h.put("usr/bin/mount", "")
	h.mustSetup()
	want := []string{"ca-certificates", "e2fsprogs", "kmod", "mmdebstrap", "qemu-system-x86", "xz-utils"}
	if !slices.Equal(h.installed, want) || !h.built {
		t.Errorf("installed %q, built the guest: %v", h.installed, h.built)
	}
	for module, device := range h.modules {
		if !files.Exists(h.path(device)) {
			t.Errorf("%s is not loaded", module)
		}
	}
	if text, err := os.ReadFile(h.path(modulesLoadFile)); string(text) != "kvm_amd\nublk_drv\n" {
		t.Errorf("at boot it loads %q, %v", text, err)
	}
	requests := h.server.requests.Load()
	h.mustSetup()
	if !slices.Equal(h.installed, want) || h.server.requests.Load() != requests {
		t.Errorf("the second run did more:\n%s", &h.log)
	}
}

func TestSetupStopsBeforeChangingAnything(t *testing.T) {
	for want, spoil := range map[string]func(*testHost){
		"sudo":                     func(h *testHost) { h.uid = 1000 },
		"aarch64":                  func(h *testHost) { h.arch = "aarch64" },
		"linux-image-6.12-amd64":   func(h *testHost) { h.release = "6.1.0-37-amd64" },
		"linux-image-generic":      func(h *testHost) { h.release, h.distro = "6.5.0-9-generic", noble },
		"move to Ubuntu 24.04":     func(h *testHost) { h.release, h.distro = "5.15.0", distro.Distro{ID: "ubuntu", Version: "22.04"} },
		"this is fedora 42":        func(h *testHost) { h.distro = distro.Distro{ID: "fedora", Version: "42"} },
		`unknown VMM "virtualbox"`: func(h *testHost) { h.options.VMM = "virtualbox" },
		"find envd":                func(h *testHost) { h.options.Envd += ".absent" },
		"needs a guest directory":  func(h *testHost) { h.options.GuestDir = "" },
	} {
		h := newTestHost(t)
		spoil(h)
		if err := h.setup(t.Context(), h.options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if h.installed != nil || h.built || files.Exists(h.path("dev")) || h.server.requests.Load() != 0 {
			t.Errorf("%s: the machine was changed", want)
		}
	}
}

func TestSetupChoosesTheVMM(t *testing.T) {
	for _, c := range []struct {
		vmm         string
		kvm         error
		onPath      bool
		download    bool
		installQEMU bool
		says        string
	}{
		{VMMAuto, nil, false, true, true, "home/bin/firecracker-v1.16.1/firecracker"},
		{"", nil, true, false, true, "usr/bin/firecracker"},
		{VMMAuto, errNoKVM, false, false, true, "emulated, because no vmx"},
		{VMMQEMU, nil, false, false, true, "VMM: QEMU"},
		{VMMFirecracker, nil, false, true, false, "VMM: Firecracker"},
		{VMMFirecracker, errNoKVM, true, false, false, "failed: cannot use Firecracker: no vmx"},
	} {
		h := newTestHost(t)
		h.options.VMM, h.kvmErr = c.vmm, c.kvm
		if c.onPath {
			h.put("usr/bin/firecracker", "")
		}
		if err := h.setup(t.Context(), h.options); err != nil {
			fmt.Fprintln(&h.log, "failed:", err)
		}
		if !strings.Contains(h.log.String(), c.says) ||
			(h.server.requests.Load() > 0) != c.download || slices.Contains(h.installed, qemuPackage) != c.installQEMU {
			t.Errorf("%+v:\n%s", c, &h.log)
		}
	}
}

func TestSetupSuppliesAMissingJailer(t *testing.T) {
	h := newTestHost(t)
	h.put("usr/bin/firecracker", "")
	if err := os.Remove(h.path("usr/bin/jailer")); err != nil {
		t.Fatal(err)
	}
	if _, err := h.findFirecracker(h.options.BinDir); err == nil || !strings.Contains(err.Error(), "has no jailer beside it") {
		t.Errorf("before setup, got %v", err)
	}
	if err := h.setup(t.Context(), h.options); err != nil || !strings.Contains(h.log.String(), "home/bin/firecracker-v1.16.1/firecracker") {
		t.Errorf("got %v:\n%s", err, &h.log)
	}
}

func TestSetupWithoutUblk(t *testing.T) {
	for d, want := range map[distro.Distro]string{
		noble:    "apt-get install linux-modules-extra-6.12.0-1-amd64",
		bookworm: "use a kernel that has the module ublk_drv",
	} {
		h := newTestHost(t)
		h.distro = d
		delete(h.modules, "ublk_drv")
		h.mustSetup()
		if atBoot, _ := os.ReadFile(h.path(modulesLoadFile)); !strings.Contains(h.log.String(), want) || string(atBoot) != "kvm_amd\n" {
			t.Errorf("%s:\n%s", d, &h.log)
		}
	}
}

func TestKVMProbe(t *testing.T) {
	cpuinfo := filepath.Join(t.TempDir(), "cpuinfo")
	for _, c := range []struct{ cpu, device, want string }{
		{"flags\t: fpu hypervisor svm_lock\nbugs\t: vmx\n", os.DevNull, "no vmx or svm flag"},
		{"flags\t: fpu vmx\n", cpuinfo + ".absent", "cannot open"},
		{"flags\t: svm\n", os.DevNull, "does not speak the KVM API"},
	} {
		if err := os.WriteFile(cpuinfo, []byte(c.cpu), 0o644); err != nil {
			t.Fatal(err)
		}
		if err := probeKVM(cpuinfo, c.device); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}
