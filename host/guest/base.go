package guest

import (
	"context"
	_ "embed"
	"fmt"
	"path/filepath"
	"strings"

	"agentenv/envd/api"
	"agentenv/host/internal/files"
	"agentenv/host/internal/run"
)

const (
	// baseVersion changes whenever makeBase would make something else for a
	// reason that baseRecipe does not see.
	baseVersion = "1"
	baseSize    = 16 << 30
)

// basePackages go on top of the distribution's required ones, which bring bash,
// apt and the common terminfo entries.
var basePackages = []string{
	"ca-certificates", "curl", "git", "iproute2", "netbase", "procps", "sudo",
	"python3", "python-is-python3", "python3-pip", "python3-venv",
}

var baseDpkgOptions = []string{
	"path-exclude=/usr/share/doc/*",
	"path-include=/usr/share/doc/*/copyright",
	"path-exclude=/usr/share/info/*",
	"path-exclude=/usr/share/locale/*",
	"path-exclude=/usr/share/man/*",
	"force-unsafe-io", // base.sh takes this out again
}

//go:embed base.sh
var baseScript string

func baseRecipe() string {
	return fingerprint(baseVersion, baseSize, basePackages, baseDpkgOptions, baseScript, api.GatewayAddr)
}

func (m *manifest) hasBase() bool {
	return m.Base.Recipe == baseRecipe() && files.Exists(m.assets().Base)
}

func (b *builder) makeBase(ctx context.Context, work string) error {
	root := filepath.Join(work, "root")
	if err := b.bootstrap(ctx, root, basePackages); err != nil {
		return err
	}
	id, err := b.finishRoot(ctx, root, baseName)
	b.manifest.Base = part{ID: id, Recipe: baseRecipe()}
	return err
}

// finishRoot makes a bootstrapped tree fit for sandboxes, and publishes it as an image.
func (b *builder) finishRoot(ctx context.Context, root string, name func(id string) string) (string, error) {
	configure := run.Cmd{Contain: true, Env: []string{
		"SOURCES=" + publicSources(b.apt.distro, b.apt.archive),
		"NAMESERVER=" + api.GatewayAddr.String(),
	}}
	if err := configure.Run(ctx, "chroot", root, "/bin/sh", "-c", baseScript); err != nil {
		return "", err
	}
	image := root + ".ext4"
	fmt.Fprintln(b.progress, "    writing the filesystem")
	if err := makeExt4(ctx, run.Cmd{}, image, baseSize, "root_owner=0:0", "-O", "has_journal", "-L", "root", "-d", root); err != nil {
		return "", err
	}
	return b.publishImage(image, name)
}

// bootstrap installs the packages into root. mmdebstrap mounts /proc, /sys and
// parts of /dev there; contained, it cannot leave them behind.
func (b *builder) bootstrap(ctx context.Context, root string, packages []string) error {
	args := []string{
		"--mode=root", "--format=directory", "--variant=minbase",
		"--include=" + strings.Join(packages, ","),
		"--aptopt=" + b.apt.options,
	}
	for _, option := range baseDpkgOptions {
		args = append(args, "--dpkgopt="+option)
	}
	args = append(args, b.apt.distro.Codename, root, b.apt.sources)
	cmd := run.Cmd{Contain: true, Progress: b.progress, Env: []string{"TMPDIR=" + filepath.Dir(root)}}
	return cmd.Run(ctx, "mmdebstrap", args...)
}
