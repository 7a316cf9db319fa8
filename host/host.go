// Package host makes a machine ready to run the server (Setup) and says what a
// machine lacks (Doctor).
//
// Setup does only what is still to be done, so a second run is quick and uses
// no network. Several may run at once, and any may be interrupted: whatever it
// installs appears whole or not at all. Doctor changes nothing.
//
// Setup locks Options.BinDir and Options.GuestDir, never both at once.
package host

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"

	"agentenv/balloon"
	"agentenv/ebpf"
	"agentenv/host/guest"
	"agentenv/host/internal/distro"
	"agentenv/host/internal/run"
	"agentenv/internal/cgroup"
)

// The values of Options.VMM.
const (
	VMMAuto        = "auto"
	VMMFirecracker = "firecracker"
	VMMQEMU        = "qemu"
)

// Options say where things go and which VMM the server will use.
type Options struct {
	// Home holds the server's state, GuestDir the guest's assets, and BinDir the downloaded programs.
	Home, GuestDir, BinDir string
	// Envd is the path of the static aenv-envd binary.
	Envd string
	// VMM is auto (also when empty), firecracker or qemu.
	VMM string
	// FirecrackerURL is the base of Firecracker's releases. It defaults to the official one.
	FirecrackerURL string
	// Network, if set, is the address range of sandboxes. Doctor then checks
	// that it is free, and that the host's firewall lets their traffic through.
	Network netip.Prefix
	// Serving says that the server is running, and so holds that range.
	Serving bool
	// NeedsUblk says that the server may not fall back on FUSE for disks.
	NeedsUblk bool
	// Swap and KSM are the server's settings for reclaim.
	Swap balloon.Swap
	KSM  bool
	// Extras are the guest's assets that are wanted beyond the usual ones.
	Extras guest.Extras
	// Progress, if set, is told of each step.
	Progress io.Writer
}

func (o Options) checkVMM() error {
	switch o.VMM {
	case "", VMMAuto, VMMFirecracker, VMMQEMU:
		return nil
	}
	return fmt.Errorf("unknown VMM %q: choose auto, firecracker or qemu", o.VMM)
}

// machine is all that Setup and Doctor learn from the host or do to it.
type machine struct {
	uid           int
	arch, release string
	distro        distro.Distro
	// root is put before the paths of devices and of files in /etc, /proc and /sys.
	root string

	kvm        func() error
	ebpf       func() error
	cgroups    func() error
	freeRange  func(netip.Prefix) error
	firewall   func(netip.Prefix) error
	lookPath   func(program string) (string, error) // on PATH
	findSystem func(program string) (string, error) // in the system's directories
	modprobe   func(ctx context.Context, args ...string) error
	install    func(ctx context.Context, packages []string, progress io.Writer) error
	inspect    func(dir string) (guest.Assets, error)
	build      func(ctx context.Context, dir, envd string, extras guest.Extras, progress io.Writer) (guest.Assets, error)
}

func thisMachine() *machine {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only for a bad pointer
	return &machine{
		uid:        os.Geteuid(),
		arch:       unix.ByteSliceToString(name.Machine[:]),
		release:    unix.ByteSliceToString(name.Release[:]),
		distro:     distro.Host(),
		root:       "/",
		kvm:        KVM,
		ebpf:       ebpf.Check,
		cgroups:    cgroup.Check,
		freeRange:  ebpf.CheckRange,
		firewall:   ebpf.CheckFirewall,
		lookPath:   exec.LookPath,
		findSystem: run.Find,
		modprobe: func(ctx context.Context, args ...string) error {
			return run.Cmd{}.Run(ctx, "modprobe", args...)
		},
		install: aptInstall,
		inspect: guest.Inspect,
		build:   guest.Build,
	}
}
