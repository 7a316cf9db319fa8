package guest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sync/errgroup"

	"agentenv/host/internal/distro"
	"agentenv/host/internal/files"
	"agentenv/host/internal/run"
)

const (
	// kernelRecipe changes whenever makeKernel would make something else.
	kernelRecipe = "1"

	kernelFile = "vmlinux"
	modulesDir = "lib/modules"
	ublkModule = "kernel/drivers/block/ublk_drv.ko"
)

func (m *manifest) hasKernel() bool {
	a := m.assets()
	return m.Kernel.Recipe == kernelRecipe && files.Exists(a.Kernel) && files.Exists(filepath.Join(a.Modules, "modules.dep"))
}

func (b *builder) makeKernel(ctx context.Context, work string) error {
	packages, err := b.apt.kernelPackages(ctx)
	if err != nil {
		return err
	}
	root, err := b.apt.unpack(ctx, work, b.progress, packages...)
	if err != nil {
		return err
	}
	packed, err := findOne(root, "lib/modules/*", "usr/lib/modules/*")
	if err != nil {
		return err
	}
	release := filepath.Base(packed)
	if !distro.AtLeast(release, distro.MinKernel) {
		return fmt.Errorf("%s is Linux %s, and guests need %s or later", packages[0], release, distro.MinKernel)
	}
	fmt.Fprintf(b.progress, "    unpacking Linux %s\n", release)
	out := filepath.Join(work, "kernel")
	modules := filepath.Join(out, modulesDir, release)
	if err := unpackKernel(ctx, root, filepath.Join(out, kernelFile)); err != nil {
		return err
	}
	if err := unpackModules(ctx, packed, modules); err != nil {
		return err
	}
	if err := b.addUblk(ctx, work, release, modules); err != nil {
		return err
	}
	if err := indexModules(ctx, out, release); err != nil {
		return err
	}
	content, err := fingerprintFile(filepath.Join(out, kernelFile))
	if err != nil {
		return err
	}
	id := fingerprint(kernelRecipe, content)
	b.manifest.Release, b.manifest.Kernel = release, part{ID: id, Recipe: kernelRecipe}
	return b.dir.Publish(out, kernelName(id))
}

func unpackKernel(ctx context.Context, root, to string) error {
	path, err := findOne(root, "boot/vmlinuz-*", "usr/lib/modules/*/vmlinuz")
	if err != nil {
		return err
	}
	image, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	vmlinux, err := extractELF(ctx, image)
	if err != nil {
		return fmt.Errorf("%s: %w", filepath.Base(path), err)
	}
	return files.Create(to, 0o644, files.From(bytes.NewReader(vmlinux)))
}

// unpackModules copies a module tree without its compression, which busybox
// may not know and a guest would spend time on.
func unpackModules(ctx context.Context, from, to string) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	err := fs.WalkDir(os.DirFS(from), ".", func(name string, e fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if e.Type().IsRegular() && (strings.Contains(e.Name(), ".ko") || strings.HasPrefix(name, "modules.")) {
			group.Go(func() error { return unpackModule(ctx, filepath.Join(from, name), filepath.Join(to, name)) })
		}
		return ctx.Err()
	})
	if failure := group.Wait(); failure != nil {
		return failure
	}
	return err
}

// unpackModule copies a file. A compressed one loses its compression and its suffix.
func unpackModule(ctx context.Context, from, to string) error {
	data, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	switch ext := filepath.Ext(from); ext {
	case ".xz", ".zst", ".gz":
		if data, err = decompress(ctx, data); err != nil {
			return fmt.Errorf("%s: %w", filepath.Base(from), err)
		}
		to = strings.TrimSuffix(to, ext)
	}
	return files.Create(to, 0o644, files.From(bytes.NewReader(data)))
}

// addUblk takes ublk_drv, which a guest needs to be a host itself, from the
// package of extra modules. The rest of that package drives real hardware.
func (b *builder) addUblk(ctx context.Context, work, release, modules string) error {
	extra := b.apt.distro.ExtraModules(release)
	if extra == "" || files.Exists(filepath.Join(modules, ublkModule)) {
		return nil
	}
	if offered, err := b.apt.has(ctx, extra); err != nil || !offered {
		return err
	}
	root, err := b.apt.unpack(ctx, work, b.progress, extra)
	if err != nil {
		return err
	}
	pattern := filepath.Join(modulesDir, "*", ublkModule+"*")
	if from, err := findOne(root, pattern, "usr/"+pattern); err == nil {
		return unpackModule(ctx, from, filepath.Join(modules, ublkModule))
	}
	fmt.Fprintln(b.progress, "    this kernel has no ublk_drv; sandboxes do not need it")
	return nil
}

// indexModules writes modules.dep and the other indexes under root.
func indexModules(ctx context.Context, root, release string) error {
	usr := filepath.Join(root, "usr") // depmod can be built to look in usr/lib/modules
	if err := os.Symlink(".", usr); err != nil {
		return err
	}
	err := run.Cmd{}.Run(ctx, "depmod", "--config", os.DevNull, "--basedir", root, release)
	return errors.Join(err, os.Remove(usr))
}
