package host

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"agentenv/host/guest"
	"agentenv/host/internal/files"
	"agentenv/host/internal/run"
)

const (
	qemuProgram = "qemu-system-x86_64"
	qemuPackage = "qemu-system-x86"
	caBundle    = "etc/ssl/certs/ca-certificates.crt"
)

func (m *machine) installPackages(ctx context.Context, o Options) error {
	missing := m.missingPackages(o)
	if len(missing) == 0 {
		return nil
	}
	names := strings.Join(missing, ", ")
	if _, err := m.distro.Archive(); err != nil {
		return fmt.Errorf("this host lacks %s: %w", names, err)
	}
	fmt.Fprintf(o.Progress, "Installing %s\n", names)
	if err := m.install(ctx, missing, o.Progress); err != nil {
		return fmt.Errorf("install %s: %w", names, err)
	}
	return nil
}

// missingPackages looks for files and not at dpkg's records, which is quicker
// and accepts a QEMU from elsewhere.
func (m *machine) missingPackages(o Options) []string {
	var missing []string
	programs := map[string]string{}
	if a, err := m.inspect(o.GuestDir); err != nil || o.Extras.Interpreter && a.Interpreter == "" {
		programs = guest.BuildPrograms()
	}
	programs["modprobe"] = "kmod"
	programs["mke2fs"] = "e2fsprogs" // the server makes the disks of images with it
	for program, pkg := range programs {
		if _, err := m.findSystem(program); err != nil {
			missing = append(missing, pkg)
		}
	}
	if _, err := m.lookPath(qemuProgram); err != nil && o.VMM != VMMFirecracker {
		missing = append(missing, qemuPackage)
	}
	if !files.Exists(m.path(caBundle)) {
		missing = append(missing, "ca-certificates")
	}
	slices.Sort(missing)
	return slices.Compact(missing)
}

// aptInstall downloads first, which may be interrupted, and then lets dpkg
// finish whatever happens: stopped half-way, it would need repair by hand.
func aptInstall(ctx context.Context, packages []string, progress io.Writer) error {
	args := append([]string{
		"install", "-q", "--yes", "--no-install-recommends", "--no-remove",
		"-o", "Dpkg::Options::=--force-confold",
	}, packages...)
	download := func() error {
		return run.Cmd{}.Run(ctx, "apt-get", append([]string{"--download-only"}, args...)...)
	}
	fmt.Fprintln(progress, "    downloading")
	if err := run.WhenAptIsFree(ctx, progress, download); err != nil {
		if ctx.Err() != nil {
			return err
		}
		// The lists are absent, or name versions that the mirror has dropped. If a
		// source cannot be updated, the download shows whether that matters.
		if err := run.AptUpdate(ctx, progress); err != nil {
			fmt.Fprintf(progress, "Note: %v\n", err)
		}
		if err := run.WhenAptIsFree(ctx, progress, download); err != nil {
			return err
		}
	}
	fmt.Fprintln(progress, "    unpacking and configuring")
	return run.WhenAptIsFree(ctx, progress, func() error {
		// Ubuntu's needrestart would restart services that are none of our business.
		return run.Cmd{Env: []string{"NEEDRESTART_SUSPEND=1"}}.Finish("apt-get", args...)
	})
}
