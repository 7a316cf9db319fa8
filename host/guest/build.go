package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"agentenv/host/internal/distro"
	"agentenv/host/internal/files"
	"agentenv/host/internal/run"
)

// BuildPrograms maps the programs that Build runs, beyond those that every
// Debian or Ubuntu system has, to their packages.
func BuildPrograms() map[string]string {
	return map[string]string{
		"mmdebstrap": "mmdebstrap",
		"mount":      "mount",
		"mke2fs":     "e2fsprogs",
		"debugfs":    "e2fsprogs",
		"depmod":     "kmod",
		"xz":         "xz-utils",
	}
}

// step makes one asset from packages.
type step struct {
	name string
	done func(*manifest) bool
	// make works in an empty directory, publishes the asset and notes it in the manifest.
	make func(b *builder, ctx context.Context, work string) error
}

// steps make what every server needs.
var steps = []step{
	{"kernel", (*manifest).hasKernel, (*builder).makeKernel},
	{"tools drive", (*manifest).hasTools, (*builder).makeTools},
	{"base image", (*manifest).hasBase, (*builder).makeBase},
}

// builder is one run of Build.
type builder struct {
	dir      *files.Dir
	manifest *manifest
	progress io.Writer
	apt      *apt // nil until a step has work to do
}

// build commits after every step, so a run that was interrupted loses only one.
func (b *builder) build(ctx context.Context, steps []step) error {
	for _, s := range steps {
		if s.done(b.manifest) {
			continue
		}
		if err := b.openApt(ctx); err != nil {
			return err
		}
		fmt.Fprintf(b.progress, "Making the guest's %s\n", s.name)
		work, err := os.MkdirTemp(b.dir.Scratch, "")
		if err != nil {
			return err
		}
		if err := s.make(b, ctx, work); err != nil {
			return fmt.Errorf("make the guest's %s: %w", s.name, err)
		}
		if err := errors.Join(b.manifest.write(b.dir), os.RemoveAll(work)); err != nil {
			return err
		}
	}
	return nil
}

func (b *builder) openApt(ctx context.Context) (err error) {
	if b.apt != nil {
		return nil
	}
	if os.Geteuid() != 0 {
		return errors.New("making the guest's files needs root")
	}
	for program, pkg := range BuildPrograms() {
		if _, err := run.Find(program); err != nil {
			return fmt.Errorf("%w: run `aenv setup`, or install the package %s", err, pkg)
		}
	}
	b.apt, err = newApt(ctx, distro.Host(), filepath.Join(b.dir.Scratch, "apt"), b.progress)
	return err
}

// publishImage names an image after its content and returns its fingerprint.
func (b *builder) publishImage(path string, name func(id string) string) (string, error) {
	id, err := fingerprintFile(path)
	if err != nil {
		return "", err
	}
	return id, b.dir.Publish(path, name(id))
}

// makeExt4 formats a new sparse file. Its zeros are declared to mke2fs, which
// then leaves them as holes and marks the inode tables as initialised, so that
// no guest writes them in the background.
func makeExt4(ctx context.Context, cmd run.Cmd, path string, size int64, extended string, args ...string) error {
	if err := files.Create(path, 0o644, func(io.Writer) error { return os.Truncate(path, size) }); err != nil {
		return err
	}
	args = append([]string{
		"-q", "-t", "ext4", "-T", "default", "-b", "4096", "-I", "256", "-m", "0",
		"-E", "assume_storage_prezeroed=1,nodiscard," + extended,
	}, args...)
	return cmd.Run(ctx, "mke2fs", append(args, path)...)
}

// findOne returns the file under root that the first fruitful pattern matches.
func findOne(root string, patterns ...string) (string, error) {
	for _, pattern := range patterns {
		found, err := globIn(root, pattern)
		switch {
		case err != nil:
			return "", err
		case len(found) > 1:
			return "", fmt.Errorf("the packages hold more than one %s", pattern)
		case len(found) == 1:
			return found[0], nil
		}
	}
	return "", fmt.Errorf("the packages hold no %s", patterns[0])
}

// globIn is filepath.Glob for a root whose own name may look like a pattern.
func globIn(root, pattern string) ([]string, error) {
	found, err := fs.Glob(os.DirFS(root), pattern)
	for i, name := range found {
		found[i] = filepath.Join(root, name)
	}
	return found, err
}
