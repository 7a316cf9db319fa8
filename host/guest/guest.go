// Package guest makes and finds the files that every sandbox starts from: a
// kernel, an initramfs, the tools drive and the base template's disk. All come
// from packages of the host's own distribution, which are never installed.
//
// Invariants:
//   - An asset's name holds its fingerprint, and it never changes once it has
//     that name. It is durable before the manifest names it.
//   - Only the holder of the directory's lock writes. Readers take no lock.
package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"agentenv/host/internal/files"
)

// Assets are the files that a guest starts from. Paths are absolute.
type Assets struct {
	// Kernel is an uncompressed ELF vmlinux, and Release its `uname -r`.
	Kernel  string
	Release string
	// Modules is the directory lib/modules/<Release>, with modules.dep. The
	// modules are not compressed.
	Modules string
	// Initramfs is an uncompressed cpio archive whose /init is envd.
	Initramfs string
	// Tools is the ext4 image of the tools drive, laid out as envd/api says.
	Tools string
	// Base is the sparse ext4 image of the base template.
	Base string
	// BootID changes with Kernel and Initramfs, ToolsID with Tools and BaseID
	// with Base. Hosts that built from the same packages share the first two.
	BootID, ToolsID, BaseID string
	// Interpreter is the like of Base for the code interpreter, and InterpreterID
	// changes with it. Both are empty if it was not built, or is out of date.
	Interpreter, InterpreterID string
}

// Extras are the assets that are made only on request. Once one has been made,
// Build keeps it current until its file is deleted.
type Extras struct {
	Interpreter bool
}

// Build makes the assets in dir that are missing or stale. If none is, it uses
// no network. Otherwise it needs root and the programs in BuildPrograms.
// progress may be nil.
func Build(ctx context.Context, dir, envdPath string, extras Extras, progress io.Writer) (_ Assets, err error) {
	if progress == nil {
		progress = io.Discard
	}
	if err := checkInit(envdPath); err != nil {
		return Assets{}, err
	}
	d, err := files.Lock(ctx, dir, progress)
	if err != nil {
		return Assets{}, err
	}
	defer func() { err = errors.Join(err, d.Close()) }()
	m, err := readManifest(d.Path)
	if err != nil {
		return Assets{}, err
	}
	b := &builder{dir: d, manifest: m, progress: progress}
	wanted := steps
	if extras.Interpreter || files.Exists(m.interpreterPath()) {
		wanted = append(slices.Clip(steps), interpreterStep)
	}
	if err := b.build(ctx, wanted); err != nil {
		return Assets{}, err
	}
	if err := m.refreshInitramfs(d, envdPath); err != nil {
		return Assets{}, err
	}
	return m.assets(), m.sweep()
}

// Load returns the assets that Build left in dir, with a new initramfs if envd
// has changed. It uses no network and no packages.
func Load(dir, envdPath string) (_ Assets, err error) {
	m, err := readComplete(dir)
	if err != nil {
		return Assets{}, err
	}
	if m.hasInitramfs(envdPath) {
		return m.assets(), nil
	}
	d, err := files.Lock(context.Background(), dir, io.Discard)
	if err != nil {
		// A read-only directory serves as long as envd's content is one it knows.
		if m.adoptEnvd(envdPath) == nil && m.hasInitramfs(envdPath) {
			return m.assets(), nil
		}
		return Assets{}, fmt.Errorf("make an initramfs for this envd: %w", err)
	}
	defer func() { err = errors.Join(err, d.Close()) }()
	if m, err = readComplete(dir); err != nil { // the last holder may have changed it
		return Assets{}, err
	}
	if err := m.refreshInitramfs(d, envdPath); err != nil {
		return Assets{}, err
	}
	return m.assets(), m.sweep()
}

// Inspect returns the assets in dir as they are, and changes nothing. Their
// initramfs is that of the envd last given to Build or Load.
func Inspect(dir string) (Assets, error) {
	m, err := readComplete(dir)
	if err != nil {
		return Assets{}, err
	}
	return m.assets(), nil
}
