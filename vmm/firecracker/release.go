package firecracker

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"agentenv/internal/fsutil"
)

const jailerName = "jailer"

var versionLine = regexp.MustCompile(`^(?:Firecracker|Jailer) v([0-9][0-9A-Za-z.+-]*)`)

func versionOf(ctx context.Context, program string) (string, error) {
	out, err := exec.CommandContext(ctx, program, "--version").Output()
	if err != nil {
		return "", fmt.Errorf("%s --version: %w", program, err)
	}
	match := versionLine.FindSubmatch(out)
	if match == nil {
		return "", fmt.Errorf("%s --version printed %q, which names no Firecracker release", program, out)
	}
	return string(match[1]), nil
}

// release is where a Firecracker and its jailer are kept.
type release struct {
	binary, jailer string
	static         bool // both are, as in the official releases
}

func (d *Driver) kept(program, version string) string {
	return filepath.Join(d.keepDir, program+"-"+filepath.Base(version))
}

// Releases implements vmm.Driver.
func (d *Driver) Releases() (versions []string) {
	entries, _ := os.ReadDir(d.keepDir) // New has made it
	for _, e := range entries {
		if version, ok := strings.CutPrefix(e.Name(), Name+"-"); ok {
			versions = append(versions, version)
		}
	}
	return versions
}

// keep copies a program of d's release, unless that has been done.
func (d *Driver) keep(name, path string) error {
	if _, err := os.Stat(d.kept(name, d.version)); err == nil {
		return nil
	}
	if err := os.MkdirAll(d.keepDir, 0o755); err != nil {
		return err
	}
	return fsutil.Replace(d.kept(name, d.version), d.keepDir, 0o755, func(w io.Writer) error {
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		_, err = io.Copy(w, f)
		return errors.Join(err, f.Close())
	})
}

func (d *Driver) release(version string) (release, error) {
	if known, ok := d.releases.Load(version); ok {
		return known.(release), nil
	}
	r := release{binary: d.kept(Name, version), jailer: d.kept(jailerName, version), static: true}
	for _, program := range []string{r.binary, r.jailer} {
		f, err := elf.Open(program)
		if err != nil {
			return r, fmt.Errorf("only Firecracker %s can restore this snapshot: %w", version, err)
		}
		r.static = r.static && !slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
		f.Close()
	}
	d.releases.Store(version, r)
	return r, nil
}
