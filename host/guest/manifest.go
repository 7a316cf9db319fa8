package guest

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"agentenv/host/internal/files"
	"agentenv/internal/format"
)

const (
	manifestName    = "manifest.json"
	manifestVersion = 1
	// spareInitramfs is how many unused ones stay: a server that started with
	// another envd may yet boot from its own.
	spareInitramfs = 4
)

var assetName = regexp.MustCompile(`^(kernel|tools|base|interpreter|initramfs)-[0-9a-f]{16}(\.ext4|\.cpio)?$`)

func kernelName(id string) string      { return "kernel-" + id }
func toolsName(id string) string       { return "tools-" + id + ".ext4" }
func baseName(id string) string        { return "base-" + id + ".ext4" }
func interpreterName(id string) string { return "interpreter-" + id + ".ext4" }
func initramfsName(id string) string   { return "initramfs-" + id + ".cpio" }

// part records one asset.
type part struct {
	ID string `json:"id"`
	// Recipe stands for how and from what it was made. Another recipe makes it stale.
	Recipe string `json:"recipe"`
}

// manifest names the current assets of a directory.
type manifest struct {
	Version int    `json:"version"`
	Release string `json:"release"`
	Kernel  part   `json:"kernel"`
	Tools   part   `json:"tools"`
	Base    part   `json:"base"`
	Boot    part   `json:"boot"`
	// Interpreter is made only on request.
	Interpreter part `json:"interpreter,omitzero"`

	dir string
}

// readManifest takes a missing or damaged manifest for an empty one.
func readManifest(dir string) (*manifest, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	text, err := os.ReadFile(filepath.Join(dir, manifestName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	m := &manifest{dir: dir}
	damaged := json.Unmarshal(text, m) != nil // even so it has a version, if only other fields have changed their types
	if err := format.Check(m.Version, manifestVersion); err != nil {
		return nil, fmt.Errorf("cannot read %s: %w", filepath.Join(dir, manifestName), err)
	}
	if damaged {
		m = &manifest{dir: dir}
	}
	m.Version = manifestVersion
	return m, nil
}

// readComplete fails unless all that comes from packages is there and current.
func readComplete(dir string) (*manifest, error) {
	m, err := readManifest(dir)
	if err != nil {
		return nil, err
	}
	var lacking []string
	for _, s := range steps {
		if !s.done(m) {
			lacking = append(lacking, s.name)
		}
	}
	if lacking != nil {
		return nil, fmt.Errorf("guest files in %s are missing or out of date (%s): run `aenv setup`",
			m.dir, strings.Join(lacking, ", "))
	}
	return m, nil
}

func (m *manifest) write(d *files.Dir) error {
	return d.Write(manifestName, func(w io.Writer) error {
		enc := json.NewEncoder(w)
		enc.SetIndent("", "  ")
		return enc.Encode(m)
	})
}

func (m *manifest) assets() Assets {
	kernel := filepath.Join(m.dir, kernelName(m.Kernel.ID))
	a := Assets{
		Kernel:    filepath.Join(kernel, kernelFile),
		Release:   m.Release,
		Modules:   filepath.Join(kernel, modulesDir, m.Release),
		Initramfs: filepath.Join(m.dir, initramfsName(m.Boot.ID)),
		Tools:     filepath.Join(m.dir, toolsName(m.Tools.ID)),
		Base:      filepath.Join(m.dir, baseName(m.Base.ID)),
		BootID:    m.Boot.ID,
		ToolsID:   m.Tools.ID,
		BaseID:    m.Base.ID,
	}
	if m.hasInterpreter() {
		a.Interpreter, a.InterpreterID = m.interpreterPath(), m.Interpreter.ID
	}
	return a
}

// sweep removes the assets that m does not name, but for the
// initramfs files used last. The caller holds the directory's lock.
func (m *manifest) sweep() error {
	entries, err := os.ReadDir(m.dir)
	if err != nil {
		return err
	}
	current := []string{
		kernelName(m.Kernel.ID), toolsName(m.Tools.ID), baseName(m.Base.ID), initramfsName(m.Boot.ID),
		interpreterName(m.Interpreter.ID),
	}
	entries = slices.DeleteFunc(entries, func(e fs.DirEntry) bool {
		return !assetName.MatchString(e.Name()) || slices.Contains(current, e.Name())
	})
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return modTime(b).Compare(modTime(a)) })
	spare := spareInitramfs
	for _, e := range entries {
		if filepath.Ext(e.Name()) == ".cpio" && spare > 0 {
			spare--
			continue
		}
		if err := os.RemoveAll(filepath.Join(m.dir, e.Name())); err != nil {
			return err
		}
	}
	return nil
}

func modTime(e fs.DirEntry) time.Time {
	info, err := e.Info()
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// fingerprint is a short hash of some values.
func fingerprint(values ...any) string {
	sum := sha256.Sum256(fmt.Appendln(nil, values...))
	return hex.EncodeToString(sum[:8])
}
