// Package firecracker runs guests on an unpatched Firecracker, under its jailer.
//
// Firecracker's state format changes with each release, so the driver keeps a
// copy of every binary that it has run, with its jailer, and restores each state with its own.
package firecracker

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"agentenv/internal/cgroup"
	"agentenv/vmm"
	"agentenv/vmm/jail"
)

// Name is this VMM's name in settings and manifests.
const Name = "firecracker"

// needs are far above the few MiB and four threads that Firecracker has beside its CPUs.
var needs = jail.Needs{MemoryMB: 128, Threads: 16}

// Driver is the vmm.Driver for Firecracker.
type Driver struct {
	keepDir  string
	version  string
	cgroups  *cgroup.Tree
	releases sync.Map // by version
}

// New returns a driver that boots on binary, whose jailer must be beside it, and keeps both in keepDir.
func New(ctx context.Context, binary, keepDir string, cgroups *cgroup.Tree) (_ *Driver, err error) {
	d, jailer := &Driver{keepDir: keepDir, cgroups: cgroups}, filepath.Join(filepath.Dir(binary), jailerName)
	if d.version, err = versionOf(ctx, binary); err != nil {
		return nil, err
	}
	if version, err := versionOf(ctx, jailer); err != nil {
		return nil, err
	} else if version != d.version {
		return nil, fmt.Errorf("%s is of release %s, but the Firecracker beside it is of %s", jailer, version, d.version)
	}
	return d, errors.Join(d.keep(Name, binary), d.keep(jailerName, jailer))
}

// Name implements vmm.Driver.
func (d *Driver) Name() string { return Name }

// Version implements vmm.Driver.
func (d *Driver) Version() string { return d.version }

// Prepare implements vmm.Driver.
func (d *Driver) Prepare(ctx context.Context, site vmm.Site, version string, early bool) (vmm.Spare, error) {
	r, err := d.release(version)
	if err != nil {
		return nil, err
	}
	j, err := jail.New(site, jail.Plan{
		Name: Name, Cgroups: d.cgroups, Needs: needs, Jailer: r.jailer, Static: r.static,
		Files: []jail.File{{Name: jail.Program, Source: r.binary, ReadOnly: true}}, Devices: []string{"/dev/kvm"},
	})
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
func (d *Driver) Adopt(ctx context.Context, site vmm.Site, version string, shape vmm.Shape) (vmm.VM, error) {
	v := &vm{shape: shape, dir: site.Dir, version: version}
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
	p, err := s.jail.Start(jail.Command{Args: []string{jail.Program, "--api-sock", inJail(socketFile), "--level", "Warning"}, Files: files})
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
	return s.start(ctx, spec.Shape, append(jail.FilesOf(spec, false), jail.KernelFiles(kernel)...), bootRequests(spec.Shape)...)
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
	return s.start(ctx, spec.Shape, jail.FilesOf(spec, false), put("/snapshot/load", load))
}

func (s *spare) start(ctx context.Context, shape vmm.Shape, files []jail.File, setup ...request) (vmm.VM, error) {
	err := s.jail.Fit(shape)
	if err == nil && s.vm == nil {
		err = s.spawn(ctx, files)
	} else if err == nil {
		err = s.jail.Add(files...)
	}
	if err != nil {
		s.Discard()
		return nil, err
	}
	s.vm.shape = shape
	s.vm.MarkLoading()
	if err := s.vm.call(ctx, setup...); err != nil {
		return nil, s.vm.Abandon(err)
	}
	return s.vm, nil
}
