package main

import (
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/cavaliergopher/cpio"
	"golang.org/x/sys/unix"

	"agentenv/host/guest"
	"agentenv/test/lab/internal/inside"
)

const scratchSize = 1 << 40

// loadAssets brings the guest's initramfs up to date with the envd beside this
// program, if there is one. Done in the machine, that work would be thrown away.
func loadAssets() (guest.Assets, error) {
	dir := os.Getenv("AENV_GUEST_DIR")
	if dir == "" {
		return guest.Assets{}, errors.New("set AENV_GUEST_DIR to the directory of the guest's kernel")
	}
	self, err := os.Executable()
	if err != nil {
		return guest.Assets{}, err
	}
	envd := filepath.Join(filepath.Dir(self), "aenv-envd")
	if _, err := os.Stat(envd); errors.Is(err, fs.ErrNotExist) {
		return guest.Inspect(dir)
	}
	return guest.Load(dir, envd)
}

// fillInitramfs writes an initramfs whose init is this program.
func fillInitramfs(w io.Writer, assets guest.Assets) error {
	const self = "/proc/self/exe"
	loader, err := loaderOf(self)
	if err != nil {
		return err
	}
	if loader == "" {
		return guest.WriteInitramfs(w, assets, self, inside.BootModules...)
	}
	// Unless cgo is off, Go links this program to the C library. Its loader then
	// stands in as the static init, and a second archive replaces it.
	if err := guest.WriteInitramfs(w, assets, loader, inside.BootModules...); err != nil {
		return err
	}
	files, err := loadedLibraries()
	if err != nil {
		return err
	}
	files["/init"], files[loader] = self, loader
	return writeArchive(w, files)
}

// loaderOf returns the dynamic loader that a program needs, if any.
func loaderOf(path string) (string, error) {
	f, err := elf.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	for _, p := range f.Progs {
		if p.Type == elf.PT_INTERP {
			name, err := io.ReadAll(p.Open())
			return unix.ByteSliceToString(name), err
		}
	}
	return "", nil
}

// loadedLibraries maps the path of each library in this process to itself.
func loadedLibraries() (map[string]string, error) {
	maps, err := os.ReadFile("/proc/self/maps")
	files := map[string]string{}
	for field := range strings.FieldsSeq(string(maps)) {
		if filepath.IsAbs(field) && strings.Contains(filepath.Base(field), ".so") {
			files[field] = field
		}
	}
	return files, err
}

// writeArchive writes each source under its name, after its directories.
func writeArchive(w io.Writer, sources map[string]string) error {
	archive := cpio.NewWriter(w)
	for name, source := range sources {
		data, err := os.ReadFile(source)
		if err != nil {
			return err
		}
		for i := 1; i < len(name); i++ {
			if name[i] == '/' {
				err = errors.Join(err, archive.WriteHeader(&cpio.Header{Name: name[1:i], Mode: cpio.TypeDir | 0o755}))
			}
		}
		err = errors.Join(err, archive.WriteHeader(&cpio.Header{Name: name[1:], Mode: cpio.TypeReg | 0o755, Size: int64(len(data))}))
		if err != nil {
			return err
		}
		if _, err := archive.Write(data); err != nil {
			return err
		}
	}
	return archive.Close()
}

// namelessFile returns a file that goes when it is closed. /tmp is often in memory.
func namelessFile() (*os.File, error) {
	dir := os.Getenv("TMPDIR")
	if dir == "" {
		dir = "/var/tmp"
	}
	f, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if !errors.Is(err, unix.EOPNOTSUPP) {
		return f, err
	}
	if f, err = os.CreateTemp(dir, "lab"); err != nil {
		return nil, err
	}
	return f, os.Remove(f.Name())
}

// formatScratch makes an ext4 that is quick to make and use, and safe against nothing.
func formatScratch(disk *os.File) error {
	if err := disk.Truncate(scratchSize); err != nil {
		return err
	}
	mkfs, err := findProgram("e2fsprogs", "mke2fs", "/sbin/mke2fs")
	if err != nil {
		return err
	}
	cmd := exec.Command(mkfs, "-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0", "-N", "4000000",
		"-O", "^has_journal,^resize_inode,^metadata_csum,uninit_bg,sparse_super2",
		"-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0,packed_meta_blocks=1")
	cmd.Args = append(cmd.Args, fdPath(inherit(cmd, disk)))
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

// findProgram returns the first of the names that can be run.
func findProgram(pkg string, names ...string) (string, error) {
	for _, name := range names {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is missing: install the package %s", filepath.Base(names[0]), pkg)
}

// inherit passes f to cmd, and returns its number there.
func inherit(cmd *exec.Cmd, f *os.File) int {
	cmd.ExtraFiles = append(cmd.ExtraFiles, f)
	return unix.Stderr + len(cmd.ExtraFiles)
}

func fdPath(fd int) string { return fmt.Sprint("/proc/self/fd/", fd) }
