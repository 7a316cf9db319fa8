package guest

import (
	"bufio"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/envd/api"
	"agentenv/host/internal/files"
)

// initramfsRecipe changes whenever WriteInitramfs would write something else.
const initramfsRecipe = "1"

// bootModules are what envd needs to reach its disks and the network, and to give memory back.
var bootModules = []string{"virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon"}

// WriteInitramfs writes an uncompressed newc archive for a's kernel. It holds
// the static program initPath as /init, /dev/console, and the named modules
// with their dependencies as api.InitramfsModules/NN-name.ko, in load order.
// The same inputs give the same bytes.
func WriteInitramfs(w io.Writer, a Assets, initPath string, modules ...string) error {
	if err := checkInit(initPath); err != nil {
		return err
	}
	order, err := loadOrder(a.Modules, modules)
	if err != nil {
		return err
	}
	c := &cpioWriter{w: bufio.NewWriter(w)}
	c.add("dev", unix.S_IFDIR|0o755, 0, nil)
	c.add("dev/console", unix.S_IFCHR|0o600, unix.Mkdev(5, 1), nil)
	if err := c.addFile("init", 0o755, initPath); err != nil {
		return err
	}
	c.add(api.InitramfsModules, unix.S_IFDIR|0o755, 0, nil)
	digits := max(2, len(fmt.Sprint(len(order))))
	for i, path := range order {
		name := fmt.Sprintf("%s/%0*d-%s.ko", api.InitramfsModules, digits, i, moduleName(path))
		if err := c.addFile(name, 0o644, filepath.Join(a.Modules, path)); err != nil {
			return err
		}
	}
	c.add("TRAILER!!!", 0, 0, nil)
	return c.w.Flush()
}

// checkInit fails unless the kernel can run path with no other file at hand.
func checkInit(path string) error {
	f, err := elf.Open(path)
	if err != nil {
		return fmt.Errorf("read the guest's init program %q: %w", path, err)
	}
	defer f.Close()
	if f.Machine != elf.EM_X86_64 {
		return fmt.Errorf("the guest's init program %s is not for x86-64", path)
	}
	for _, p := range f.Progs {
		if p.Type == elf.PT_INTERP {
			return fmt.Errorf("the guest's init program %s is not static: build it with CGO_ENABLED=0", path)
		}
	}
	return nil
}

// cpioWriter writes the newc format, which is done here because the cpio
// library cannot give a device its number. Write errors wait for w.Flush.
type cpioWriter struct {
	w     *bufio.Writer
	inode int
}

func (c *cpioWriter) addFile(name string, perm uint32, path string) error {
	data, err := os.ReadFile(path)
	if err == nil {
		c.add(name, unix.S_IFREG|perm, 0, data)
	}
	return err
}

func (c *cpioWriter) add(name string, mode uint32, dev uint64, data []byte) {
	c.inode++
	header := []byte("070701")
	for _, field := range []any{
		c.inode, mode, 0, 0, 1, 0, len(data), // ..., uid, gid, links, mtime, size
		0, 0, unix.Major(dev), unix.Minor(dev), len(name) + 1, 0, // its own device, ..., checksum
	} {
		header = fmt.Appendf(header, "%08X", field)
	}
	for _, piece := range [][]byte{append(header, name+"\x00"...), data} {
		_, _ = c.w.Write(piece)
		_, _ = c.w.Write(make([]byte, -len(piece)&3))
	}
}

// bootRecipe stands for an initramfs' inputs without reading envd.
func (m *manifest) bootRecipe(envdPath string) (string, error) {
	var st unix.Stat_t
	if err := unix.Stat(envdPath, &st); err != nil {
		return "", fmt.Errorf("find envd at %q: %w", envdPath, err)
	}
	return fingerprint(initramfsRecipe, bootModules, m.Kernel.ID, st.Ino, st.Size, st.Mtim, st.Ctim), nil
}

func (m *manifest) hasInitramfs(envdPath string) bool {
	recipe, err := m.bootRecipe(envdPath)
	return err == nil && m.Boot.Recipe == recipe && files.Exists(m.assets().Initramfs)
}

// adoptEnvd makes m name the initramfs of this envd, which may not exist yet.
// The name depends on envd's content alone, so a fresh copy changes nothing.
func (m *manifest) adoptEnvd(envdPath string) error {
	recipe, err := m.bootRecipe(envdPath)
	if err != nil {
		return err
	}
	content, err := fingerprintFile(envdPath)
	m.Boot = part{ID: fingerprint(initramfsRecipe, bootModules, m.Kernel.ID, content), Recipe: recipe}
	return err
}

// refreshInitramfs makes the initramfs of this envd if need be, and commits m.
func (m *manifest) refreshInitramfs(d *files.Dir, envdPath string) error {
	if m.hasInitramfs(envdPath) {
		return nil
	}
	if err := m.adoptEnvd(envdPath); err != nil {
		return err
	}
	err := os.Chtimes(m.assets().Initramfs, time.Time{}, time.Now()) // sweep spares the latest
	if errors.Is(err, fs.ErrNotExist) {
		err = d.Write(initramfsName(m.Boot.ID), func(w io.Writer) error {
			if err := WriteInitramfs(w, m.assets(), envdPath, bootModules...); err != nil {
				return err
			}
			if now, _ := m.bootRecipe(envdPath); now != m.Boot.Recipe {
				return fmt.Errorf("%s changed while it was read", envdPath)
			}
			return nil
		})
	}
	if err != nil {
		return fmt.Errorf("make the guest's initramfs: %w", err)
	}
	return m.write(d)
}
