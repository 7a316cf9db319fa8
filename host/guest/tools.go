package guest

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"agentenv/envd/api"
	"agentenv/host/internal/files"
	"agentenv/host/internal/run"
)

// toolsVersion changes whenever makeTools would make something else.
const toolsVersion = "1"

// A snapshot restores only beside the very bytes of its tools drive. With one
// time and one UUID, every host makes the same drive from the same packages.
const (
	toolsTime = "E2FSPROGS_FAKE_TIME=1700000000"
	toolsUUID = "61656e76-746f-4f6c-8000-000000000000"
)

func (m *manifest) toolsRecipe() string { return fingerprint(toolsVersion, m.Kernel.ID) }

func (m *manifest) hasTools() bool {
	return m.Tools.Recipe == m.toolsRecipe() && files.Exists(m.assets().Tools)
}

func (b *builder) makeTools(ctx context.Context, work string) error {
	root, err := b.apt.unpack(ctx, work, b.progress, "bash-static", "busybox-static")
	if err != nil {
		return err
	}
	bash, err := findOne(root, "bin/bash-static", "usr/bin/bash-static")
	if err != nil {
		return err
	}
	busybox, err := findOne(root, "bin/busybox", "usr/bin/busybox")
	if err != nil {
		return err
	}
	applets, err := run.Cmd{}.Output(ctx, busybox, "--list")
	if err != nil {
		return err
	}
	if !slices.Contains(strings.Fields(string(applets)), "modprobe") {
		return fmt.Errorf("the busybox of %s has no modprobe", b.apt.distro)
	}
	image := filepath.Join(work, "tools.ext4")
	if err := writeTools(ctx, image, bash, busybox, b.manifest.assets().Modules); err != nil {
		return err
	}
	id, err := b.publishImage(image, toolsName)
	b.manifest.Tools = part{ID: id, Recipe: b.manifest.toolsRecipe()}
	return err
}

// writeTools fills the image with debugfs, since mke2fs -d would copy each
// file's change time and so make a different image every time.
func writeTools(ctx context.Context, image, bash, busybox, modules string) error {
	s := debugfsScript{dirs: map[string]bool{".": true}}
	s.copy(bash, api.ToolsBin+"/bash", 0o755)
	s.copy(busybox, api.ToolsBin+"/busybox", 0o755)
	s.command("symlink", "modprobe", "busybox")
	err := fs.WalkDir(os.DirFS(modules), ".", func(name string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			s.copy(filepath.Join(modules, name), filepath.Join(api.ToolsModules, filepath.Base(modules), name), 0o644)
		}
		return err
	})
	if err != nil {
		return err
	}
	const mib = 1 << 20
	size := (s.bytes/mib*9/8 + 16) * mib
	cmd := run.Cmd{Env: []string{toolsTime}}
	err = makeExt4(ctx, cmd, image, size, "hash_seed="+toolsUUID,
		"-O", "^has_journal,^resize_inode", "-U", toolsUUID, "-L", "tools", "-N", fmt.Sprint(s.inodes+64))
	if err != nil {
		return err
	}
	return s.run(ctx, cmd, image)
}

// debugfsScript collects the commands that fill an image, and the room they need.
type debugfsScript struct {
	text          strings.Builder
	dirs          map[string]bool
	inodes, bytes int64
}

func (s *debugfsScript) command(name string, args ...string) {
	s.text.WriteString(name)
	for _, arg := range args {
		s.text.WriteString(` "` + strings.ReplaceAll(arg, `"`, `""`) + `"`)
	}
	s.text.WriteByte('\n')
}

func (s *debugfsScript) mkdirAll(dir string) {
	if !s.dirs[dir] {
		s.mkdirAll(filepath.Dir(dir))
		s.dirs[dir] = true
		s.command("cd", "/"+filepath.Dir(dir))
		s.command("mkdir", filepath.Base(dir))
		s.reserve(0)
	}
}

// copy adds a file, and leaves the script in that file's directory.
func (s *debugfsScript) copy(from, to string, perm uint32) {
	s.mkdirAll(filepath.Dir(to))
	s.command("cd", "/"+filepath.Dir(to))
	s.command("write", from, filepath.Base(to))
	s.command("set_inode_field", filepath.Base(to), "mode", fmt.Sprintf("010%04o", perm))
	if info, err := os.Stat(from); err == nil { // if not, debugfs will say so
		s.reserve(info.Size())
	}
}

func (s *debugfsScript) reserve(size int64) {
	s.inodes++
	s.bytes += size + 4096
}

// run applies the script. debugfs exits with 0 even when a command fails, but
// otherwise writes only its version to standard error.
func (s *debugfsScript) run(ctx context.Context, cmd run.Cmd, image string) error {
	var stderr strings.Builder
	cmd.Stdin, cmd.Progress = strings.NewReader(s.text.String()), &stderr
	if _, err := cmd.Output(ctx, "debugfs", "-w", "-f", "-", image); err != nil {
		return err
	}
	for line := range strings.Lines(stderr.String()) {
		if line = strings.TrimSpace(line); !strings.HasPrefix(line, "debugfs 1.") {
			return fmt.Errorf("debugfs: %s", line)
		}
	}
	return nil
}
