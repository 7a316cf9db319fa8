package firecracker

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"agentenv/internal/fsutil"
	"agentenv/vmm"
	"agentenv/vmm/jail"
)

// The files in a VM's directory.
const (
	socketFile = "api.sock"
	stateFile  = "state"
	diffFile   = "diff"
	fullFile   = "full"
)

// maxState is far above the tens of KiB that a state takes.
const maxState = 16 << 20

// noSpace is how Firecracker words ENOSPC.
const noSpace = "(os error 28)"

func inJail(file string) string { return filepath.Join(jail.Stage, file) }

type vm struct {
	*jail.Process
	shape   vmm.Shape
	dir     string
	version string
	conn    net.Conn // to its API; nil after a failure
}

func (v *vm) Freeze(ctx context.Context) error { return v.setState(ctx, models.VMStatePaused) }

func (v *vm) Thaw(ctx context.Context) error { return v.setState(ctx, models.VMStateResumed) }

func (v *vm) setState(ctx context.Context, state string) error {
	return v.call(ctx, request{method: http.MethodPatch, path: "/vm", body: models.VM{State: &state}})
}

// Save relies on Firecracker writing a diff into an existing file of the right
// size without clearing it: that is what keeps the pages of an untaken diff.
func (v *vm) Save(ctx context.Context) (vmm.Diff, error) {
	path := filepath.Join(v.dir, diffFile)
	_, pendingErr := os.Lstat(path)
	if err := v.snapshot(ctx, models.SnapshotCreateParamsSnapshotTypeDiff, diffFile); err != nil {
		// When it runs out of room Firecracker keeps its dirty set, so a file that holds
		// only this attempt can go, and must: it would leave other VMs no room either.
		if errors.Is(pendingErr, fs.ErrNotExist) && strings.Contains(err.Error(), noSpace) {
			err = errors.Join(err, fsutil.Remove(path))
		}
		return vmm.Diff{}, err
	}
	state, err := jail.ReadStaged(filepath.Join(v.dir, stateFile), maxState)
	return vmm.Diff{
		Saved: vmm.Saved{Version: v.version, State: state},
		Path:  path,
		Base:  vmm.SinceTaken,
	}, err
}

func (v *vm) SaveFull(ctx context.Context) (string, error) {
	return filepath.Join(v.dir, fullFile), v.snapshot(ctx, models.SnapshotCreateParamsSnapshotTypeFull, fullFile)
}

func (v *vm) snapshot(ctx context.Context, kind, memoryFile string) error {
	if err := v.AllowSave(needs, v.shape); err != nil {
		return err
	}
	return v.call(ctx, put("/snapshot/create", models.SnapshotCreateParams{
		SnapshotType: kind, SnapshotPath: new(inJail(stateFile)), MemFilePath: new(inJail(memoryFile)),
	}))
}
