package template

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"time"

	"agentenv/envd/api"
	"agentenv/internal/e2b"
	"agentenv/internal/ident"
	"agentenv/internal/undo"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/vmm"
)

// Base is the name of the built-in template.
const Base = "base"

const prepareTimeout = 3 * time.Minute

// warmUp puts what nearly every sandbox runs in the template's page cache, where
// all of them share it. It must not read boot_id, which is made at its first read.
const warmUp = "python3 -c 'import json, os, re, subprocess' && git --version && cat /etc/os-release && ls / && id"

// Recipe is what the base template is made from.
type Recipe struct {
	Driver      vmm.Driver
	Shape       vmm.Shape
	Kernel      vmm.Kernel
	Tools, Disk string // sparse ext4 images
	// The fingerprints of Kernel, Tools and Disk.
	KernelID, ToolsID, DiskID string
	HostCPU                   string
}

func (r Recipe) id() string {
	return fmt.Sprintf("%s %s; %d CPUs, %d MiB; kernel %s, tools %s, disk %s; %s",
		r.Driver.Name(), r.Driver.Version(), r.Shape.CPUs, r.Shape.MemoryMB, r.KernelID, r.ToolsID, r.DiskID, r.HostCPU)
}

// Builder makes templates.
type Builder struct {
	Catalog *Catalog
	Runtime *machine.Runtime
	Storage *storage.Client
}

// EnsureBase sees that the base template is the one that recipe makes, and
// proves that the recipe's VMM works by restoring it.
func (b Builder) EnsureBase(ctx context.Context, recipe Recipe) error {
	entry, snap, err := b.Catalog.Resolve(Ref{Name: Base})
	defer func() { snap.Release() }()
	if err == nil && entry.Recipe == recipe.id() {
		if err = b.prove(ctx, snap); err == nil || ctx.Err() != nil {
			return err
		}
		slog.Warn("the base template does not start", "error", err)
	}
	snap.Release()
	slog.Info("building the base template", "vmm", recipe.Driver.Name())
	if snap, err = b.buildBase(ctx, recipe); err != nil {
		return err
	}
	if err := snap.Durability.Wait(ctx); err != nil {
		return err
	}
	if err := b.prove(ctx, snap); err != nil {
		return err
	}
	_, err = b.Catalog.Put(Ref{Name: Base}, snap, Build{Recipe: recipe.id()})
	return err
}

func (b Builder) prove(ctx context.Context, snap *snapshot.Snapshot) error {
	vm, err := b.Runtime.Restore(ctx, snap, api.Init{}, true)
	if err == nil {
		vm.Stop()
	}
	return err
}

func (b Builder) buildBase(ctx context.Context, recipe Recipe) (_ *snapshot.Snapshot, err error) {
	var u undo.Stack
	defer u.OnError(&err)
	from := snapshot.Manifest{
		Shape: recipe.Shape, VMM: recipe.Driver.Name(), Guest: recipe.KernelID, Envd: api.Version, HostCPU: recipe.HostCPU,
	}
	if from.Tools, from.ToolsBytes, err = b.importImage(recipe.Tools, ".tools", &u); err != nil {
		return nil, err
	}
	var diskBytes int64
	if from.Disk, diskBytes, err = b.importImage(recipe.Disk, ".disk", &u); err != nil {
		return nil, err
	}
	from.DiskMB = int(diskBytes >> 20)

	vm, err := b.Runtime.Boot(ctx, from, recipe.Kernel)
	if err != nil {
		return nil, err
	}
	defer vm.Stop()
	if err := prepare(ctx, vm); err != nil {
		return nil, vm.Explain(err)
	}
	return vm.Capture(ctx, machine.StayFrozen)
}

func (b Builder) importImage(path, suffix string, u *undo.Stack) (layers []string, size int64, err error) {
	st, err := os.Stat(path)
	if err != nil {
		return nil, 0, err
	}
	name := ident.New() + suffix
	u.Push(func() error { return b.Storage.Drop(name) })
	return []string{name}, st.Size(), b.Storage.Import(name, path)
}

// prepare brings a guest that has just booted to the state that sandboxes start in.
func prepare(ctx context.Context, vm *machine.Machine) error {
	ctx, cancel := context.WithTimeout(ctx, prepareTimeout)
	defer cancel()
	ctx, cancel = vm.WhileAlive(ctx)
	defer cancel()
	identity := api.Init{AccessToken: ident.Secret(), DefaultUser: "user"}
	if err := vm.Init(ctx, identity); err != nil {
		return err
	}
	transport := &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return vm.Dial(ctx, api.Port) },
	}
	envd := e2b.Envd{HTTP: &http.Client{Transport: transport}, URL: "http://envd", Token: identity.AccessToken}
	_, err := envd.Run(ctx, warmUp)
	return errors.Join(err, vm.Sync(ctx))
}
