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
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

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

// Prepare implements vmm.Driver.
func (d *Driver) Prepare(ctx context.Context, site vmm.Site, version string, early bool) (vmm.Spare, error) {
	if _, err := os.Stat(d.binary(version)); err != nil {
		return nil, fmt.Errorf("only Firecracker %s can restore this snapshot: %w", version, err)
	}
	j, err := jail.New(site, jail.File{Name: "/firecracker", Source: d.binary(version), ReadOnly: true}, jail.File{Name: "/dev/kvm", Source: "/dev/kvm"})
	if err != nil {
		return nil, err
	}
	s := &spare{jail: j, site: site, version: version}
	if early {
		if err := s.spawn(ctx, nil); err != nil {
			j.Close()
			return nil, err
		}
	}
	return s, nil
}

// Adopt implements vmm.Driver. Firecracker serves one call at a time, so its answer means that the last is over.
func (d *Driver) Adopt(ctx context.Context, site vmm.Site, version string, _ vmm.Shape) (vmm.VM, error) {
	v := &vm{dir: site.Dir, version: version}
	err := jail.Adopt(site, Name, func(p *jail.Process) error {
		v.Process = p
		var info struct{ State string }
		err := v.call(ctx, request{method: http.MethodGet, path: "/", reply: &info})
		if info.State == models.InstanceInfoStateNotStarted {
			return jail.ErrNoGuest
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return v, nil
}

type spare struct {
	jail    *jail.Jail
	site    vmm.Site
	version string
	vm      *vm // nil until its process has started
}

// spawn returns once the process listens.
func (s *spare) spawn(ctx context.Context, files []jail.File) error {
	p, err := s.jail.Start(jail.Command{Args: []string{"/firecracker", "--api-sock", inJail(socketFile), "--level", "Warning"}, Files: files})
	if err != nil {
		return err
	}
	s.vm = &vm{Process: p, dir: s.site.Dir, version: s.version}
	if s.vm.conn, err = s.vm.dial(ctx); err != nil {
		return p.Abandon(err)
	}
	return nil
}

func (s *spare) Discard() {
	s.jail.Close()
	if s.vm != nil {
		s.vm.Kill()
		<-s.vm.Done()
	}
}

func (s *spare) Boot(ctx context.Context, spec vmm.Spec, kernel vmm.Kernel) (vmm.VM, error) {
	return s.start(ctx, append(jail.FilesOf(spec, false), jail.KernelFiles(kernel)...), bootRequests(spec.Shape)...)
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

func (s *spare) Restore(ctx context.Context, spec vmm.Spec, saved vmm.Saved) (vmm.VM, error) {
	state := filepath.Join(s.site.Dir, stateFile)
	if err := errors.Join(os.WriteFile(state, saved.State, 0o600), os.Chown(state, s.site.UID, s.site.UID)); err != nil {
		s.Discard()
		return nil, err
	}
	load := loadParams{SnapshotPath: inJail(stateFile), TrackDirtyPages: true, Resume: true}
	load.MemBackend.Type, load.MemBackend.Path = "File", jail.Memory
	return s.start(ctx, jail.FilesOf(spec, false), put("/snapshot/load", load))
}

func (s *spare) start(ctx context.Context, files []jail.File, setup ...request) (_ vmm.VM, err error) {
	if s.vm == nil {
		err = s.spawn(ctx, files)
	} else {
		err = s.jail.Add(files...)
	}
	if err != nil {
		s.Discard()
		return nil, err
	}
	s.jail.Close()
	s.vm.MarkLoading()
	if err := s.vm.call(ctx, setup...); err != nil {
		return nil, s.vm.Abandon(err)
	}
	return s.vm, nil
}
