// Package firecracker runs guests on an unpatched Firecracker.
//
// Firecracker's state format changes with each release, so the driver keeps a
// copy of every binary that it has run and restores each state with its own.
package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"

	"agentenv/internal/fsutil"
	"agentenv/vmm"
	"agentenv/vmm/jail"
)

// Name is this VMM's name in settings and manifests.
const Name = "firecracker"

// Driver is the vmm.Driver for Firecracker.
type Driver struct {
	keepDir string
	version string
}

var versionLine = regexp.MustCompile(`^Firecracker v([0-9][0-9A-Za-z.+-]*)`)

// New returns a driver that boots on binary, and keeps binaries in keepDir.
func New(ctx context.Context, binary, keepDir string) (*Driver, error) {
	out, err := exec.CommandContext(ctx, binary, "--version").Output()
	if err != nil {
		return nil, fmt.Errorf("%s --version: %w", binary, err)
	}
	match := versionLine.FindSubmatch(out)
	if match == nil {
		return nil, fmt.Errorf("%s --version printed %q, which names no Firecracker release", binary, out)
	}
	d := &Driver{keepDir: keepDir, version: string(match[1])}
	if _, err := os.Stat(d.binary(d.version)); err == nil {
		return d, nil
	}
	if err := os.MkdirAll(keepDir, 0o755); err != nil {
		return nil, err
	}
	return d, fsutil.Replace(d.binary(d.version), keepDir, 0o755, func(w io.Writer) error {
		f, err := os.Open(binary)
		if err != nil {
			return err
		}
		_, err = io.Copy(w, f)
		return errors.Join(err, f.Close())
	})
}

func (d *Driver) binary(version string) string {
	return filepath.Join(d.keepDir, "firecracker-"+filepath.Base(version))
}

// Name implements vmm.Driver.
func (d *Driver) Name() string { return Name }

// Version implements vmm.Driver.
func (d *Driver) Version() string { return d.version }

// Boot implements vmm.Driver.
func (d *Driver) Boot(ctx context.Context, spec vmm.Spec, kernel vmm.Kernel) (vmm.VM, error) {
	files := map[string]string{jail.Kernel: kernel.Image, jail.Initramfs: kernel.Initramfs}
	return d.start(ctx, spec, d.version, files, bootRequests(spec.Shape)...)
}

// loadParams is PUT /snapshot/load, whose model in the SDK predates mem_backend.
type loadParams struct {
	SnapshotPath string `json:"snapshot_path"`
	MemBackend   struct {
		Type string `json:"backend_type"`
		Path string `json:"backend_path"`
	} `json:"mem_backend"`
	TrackDirtyPages bool `json:"track_dirty_pages"` // not part of the state: needed on every load
	Resume          bool `json:"resume_vm"`
}

// Restore implements vmm.Driver.
func (d *Driver) Restore(ctx context.Context, spec vmm.Spec, saved vmm.Saved) (vmm.VM, error) {
	if _, err := os.Stat(d.binary(saved.Version)); err != nil {
		return nil, fmt.Errorf("only Firecracker %s can restore this snapshot: %w", saved.Version, err)
	}
	state := filepath.Join(spec.Dir, stateFile)
	if err := errors.Join(os.WriteFile(state, saved.State, 0o600), os.Chown(state, spec.UID, spec.UID)); err != nil {
		return nil, err
	}
	load := loadParams{SnapshotPath: inJail(stateFile), TrackDirtyPages: true, Resume: true}
	load.MemBackend.Type, load.MemBackend.Path = "File", jail.Memory
	return d.start(ctx, spec, saved.Version, map[string]string{}, put("/snapshot/load", load))
}

func (d *Driver) start(ctx context.Context, spec vmm.Spec, version string, files map[string]string, setup ...request) (vmm.VM, error) {
	files["/firecracker"], files["/dev/kvm"] = d.binary(version), "/dev/kvm"
	p, err := jail.Start(spec, jail.Command{
		Args:  []string{"/firecracker", "--api-sock", inJail(socketFile), "--level", "Warning"},
		Files: files,
	})
	if err != nil {
		return nil, err
	}
	v := &vm{Process: p, dir: spec.Dir, version: version}
	if err := v.call(ctx, setup...); err != nil {
		return nil, p.Abandon(err)
	}
	return v, nil
}
