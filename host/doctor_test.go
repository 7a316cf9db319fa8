package host

import (
	"errors"
	"maps"
	"net/netip"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/host/internal/files"
)

// problems leaves out the checks that read the real machine.
func (h *testHost) problems() map[string]Level {
	levels := map[string]Level{}
	for _, f := range h.doctor(h.t.Context(), h.options) {
		if f.Detail == "" || (f.Fix == "") != (f.Level == OK) {
			h.t.Errorf("unhelpful: %+v", f)
		}
		if f.Level != OK && f.Name != "free disk" && f.Name != "open files" {
			levels[f.Name] = f.Level
		}
	}
	return levels
}

func TestDoctorOnAFreshMachine(t *testing.T) {
	h := newTestHost(t)
	h.uid, h.release = 1000, "6.1.0"
	want := map[string]Level{
		"root": Fail, "kernel": Fail, "Firecracker": Warn, "QEMU": Fail,
		"ublk": Warn, "FUSE": Fail, "tun": Fail, "guest assets": Fail, "mke2fs": Warn,
	}
	if got := h.problems(); !maps.Equal(got, want) {
		t.Errorf("got %v", got)
	}
	if files.Exists(h.path("dev")) || files.Exists(h.path("home")) {
		t.Error("doctor changed the machine")
	}
}

func TestDoctorAfterSetup(t *testing.T) {
	remove := func(h *testHost, name string) {
		if err := os.RemoveAll(h.path(name)); err != nil {
			t.Fatal(err)
		}
	}
	for name, c := range map[string]struct {
		spoil func(*testHost)
		want  map[string]Level
	}{
		"nothing":            {func(*testHost) {}, nil},
		"no KVM":             {func(h *testHost) { h.kvmErr = errNoKVM }, map[string]Level{"KVM": Warn}},
		"KVM is required":    {func(h *testHost) { h.kvmErr, h.options.VMM = errNoKVM, VMMFirecracker }, map[string]Level{"KVM": Fail}},
		"other Firecracker":  {func(h *testHost) { h.put("usr/bin/firecracker", script("Firecracker v1.16.10")) }, map[string]Level{"Firecracker": Warn}},
		"broken Firecracker": {func(h *testHost) { h.put("usr/bin/firecracker", "junk"); h.options.VMM = VMMFirecracker }, map[string]Level{"Firecracker": Fail}},
		"no fallback":        {func(h *testHost) { remove(h, "usr/bin/"+qemuProgram) }, map[string]Level{"QEMU": Warn}},
		"no eBPF":            {func(h *testHost) { h.ebpf = func() error { return errors.New("no tcx") } }, map[string]Level{"eBPF": Fail}},
		"no PSI":             {func(h *testHost) { remove(h, "proc/pressure") }, map[string]Level{"PSI": Warn}},
		"no envd":            {func(h *testHost) { remove(h, "envd") }, map[string]Level{"guest assets": Fail}},
		"closed firewall": {func(h *testHost) {
			h.options.Network = netip.MustParsePrefix("192.0.2.0/24")
			h.firewall = func(netip.Prefix) error { return errors.New("forwarding is dropped") }
		}, map[string]Level{"firewall": Warn}},
		"unknown VMM": {func(h *testHost) { h.options.VMM = "xen" }, map[string]Level{"VMM": Fail}},
	} {
		h := newTestHost(t)
		h.mustSetup()
		c.spoil(h)
		if got := h.problems(); !maps.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestDoctorSeesAFullDisk(t *testing.T) {
	dir := t.TempDir()
	if err := unix.Mount("none", dir, "tmpfs", 0, "size=1m"); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Unmount(dir, 0) }()
	if f := checkDisk(t.Context(), Options{GuestDir: dir + "/not/made/yet"}); f.Level != Fail || !strings.HasSuffix(f.Detail, dir) {
		t.Errorf("got %+v", f)
	}
}
