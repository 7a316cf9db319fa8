package host

import (
	"errors"
	"maps"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"agentenv/ebpf"
	"agentenv/host/internal/files"
	"agentenv/internal/testenv"
)

// problems leaves out the checks that read the real machine.
func (h *testHost) problems() map[string]Level {
	levels := map[string]Level{}
	for _, f := range h.doctor(h.t.Context(), h.options) {
		if f.Detail == "" || (f.Fix == "") != (f.Level == OK) {
			h.t.Errorf("unhelpful: %+v", f)
		}
		if f.Level != OK && f.Name != "home" && f.Name != "free disk" && f.Name != "open files" {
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
	routed := netip.MustParsePrefix("10.9.0.0/16")
	route := &netlink.Route{Type: unix.RTN_BLACKHOLE, Dst: &net.IPNet{IP: net.IP{10, 9, 8, 0}, Mask: net.CIDRMask(24, 32)}}
	testenv.Must(t, netlink.RouteAdd(route))
	defer func() { testenv.Must(t, netlink.RouteDel(route)) }()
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
		"no cgroups":         {func(h *testHost) { h.cgroups = func() error { return errors.New("not delegated") } }, map[string]Level{"cgroups": Warn}},
		"no io_uring":        {func(h *testHost) { h.put("proc/sys/kernel/io_uring_disabled", "2\n") }, map[string]Level{"ublk": Warn}},
		"ublk is required":   {func(h *testHost) { remove(h, ublkDevice.path); h.options.NeedsUblk = true }, map[string]Level{"ublk": Fail}},
		"routed range":       {func(h *testHost) { h.options.Network, h.freeRange = routed, ebpf.CheckRange }, map[string]Level{"network": Fail}},
		"free range":         {func(h *testHost) { h.options.Network, h.freeRange = ebpf.DefaultCIDR, ebpf.CheckRange }, nil},
		"its own range":      {func(h *testHost) { h.options.Network, h.freeRange, h.options.Serving = routed, ebpf.CheckRange, true }, nil},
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
	if f := checkDisk(t.Context(), Options{Home: dir + "/not/made/yet"}); f.Level != Fail || !strings.HasSuffix(f.Detail, dir) {
		t.Errorf("got %+v", f)
	}
}

func TestDoctorReadsHowThingsAreMounted(t *testing.T) {
	h := newTestHost(t)
	testenv.Must(t, unix.Mount("none", h.root, "tmpfs", 0, ""))
	defer func() { testenv.Must(t, unix.Unmount(h.root, 0)) }()
	h.put("proc/sys/net/ipv4/ip_forward", "0\n")
	for _, c := range []struct {
		flags      uintptr
		home       string
		forwarding Level
	}{{0, "in memory", OK}, {unix.MS_NOEXEC, "noexec", OK}, {unix.MS_RDONLY, "read-only", Fail}} {
		testenv.Must(t, unix.Mount("", h.root, "", unix.MS_REMOUNT|c.flags, ""))
		home, forwarding := h.checkHome(t.Context(), h.options), h.checkForwarding(t.Context(), h.options)
		if home.Level == OK || !strings.Contains(home.Detail, c.home) || forwarding.Level != c.forwarding {
			t.Errorf("mounted %s, it finds %+v and %+v", c.home, home, forwarding)
		}
	}
}
