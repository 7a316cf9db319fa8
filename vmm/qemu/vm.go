package qemu

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"agentenv/internal/fsutil"
	"agentenv/vmm"
	"agentenv/vmm/jail"
)

// The files in a VM's directory.
const (
	socketFile = "qmp.sock"
	stateFile  = "state"
	diffFile   = "diff"
	fullFile   = "full"
)

// maxState is far above the tens of KiB that a state takes.
const maxState = 16 << 20

type vm struct {
	*jail.Process
	shape   vmm.Shape
	version string
	dir     string
}

func (v *vm) Freeze(ctx context.Context) error { return v.execute(ctx, "stop", nil) }

func (v *vm) Thaw(ctx context.Context) error { return v.execute(ctx, "cont", nil) }

func (v *vm) Save(ctx context.Context) (vmm.Diff, error) {
	diff := vmm.Diff{Saved: vmm.Saved{Version: v.version}, Base: vmm.SinceStart}
	var err error
	if diff.Path, err = v.save(ctx, diffFile, (*mapping).changed); err != nil {
		return vmm.Diff{}, err
	}
	diff.State, err = jail.ReadStaged(filepath.Join(v.dir, stateFile), maxState)
	return diff, err
}

func (v *vm) MostZeros(int64) (int64, error) { return 0, nil }

func (v *vm) SaveFull(ctx context.Context) (string, error) {
	return v.save(ctx, fullFile, (*mapping).all)
}

// save writes the state file, and the pages that choose picks to a new file.
func (v *vm) save(ctx context.Context, name string, choose func(*mapping) ([]span, error)) (string, error) {
	// In spite of its name this needs no Xen. It is the one command that leaves RAM out.
	err := v.execute(ctx, "xen-save-devices-state", map[string]any{
		"filename": filepath.Join(jail.Stage, stateFile), "live": false,
	})
	if err != nil {
		return "", err
	}
	memory, err := findMapping(v.PID(), v.shape.MemoryBytes())
	if err != nil {
		return "", err
	}
	spans, err := choose(memory)
	if err != nil {
		return "", err
	}
	path := filepath.Join(v.dir, name)
	if err := fsutil.Remove(path); err != nil {
		return "", err
	}
	f, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o600)
	if err != nil {
		return "", err
	}
	if err := errors.Join(memory.copyTo(ctx, f, spans), f.Close()); err != nil {
		return "", errors.Join(err, os.Remove(path))
	}
	return path, nil
}
