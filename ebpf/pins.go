package ebpf

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"agentenv/internal/undo"
)

// pins is a range's directory in a bpffs, or empty if nothing is pinned:
//
//	10_117_0_0_16/programs/aenv_from_guest
//	10_117_0_0_16/maps/aenv_rules
//	10_117_0_0_16/links/10_117_0_2_from_guest
//
// A slot's address names its links and gives its key in every map, so the pins
// alone say which slots there are and what each enforces.
type pins string

const (
	pinnedPrograms = "programs"
	pinnedMaps     = "maps"
	pinnedLinks    = "links"
)

// pinName replaces what a name in a bpffs cannot hold.
var pinName = strings.NewReplacer(".", "_", "/", "_").Replace

// mountPins empties cidr's directory in the bpffs at root, which it mounts unless an earlier server left it.
func mountPins(root string, cidr netip.Prefix, teardown *undo.Stack) (pins, error) {
	if root == "" {
		return "", nil
	}
	var mounted unix.Statfs_t
	if err := errors.Join(os.MkdirAll(root, 0o700), unix.Statfs(root, &mounted)); err != nil {
		return "", err
	}
	if mounted.Type != unix.BPF_FS_MAGIC {
		if err := unix.Mount("aenv", root, "bpf", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=700"); err != nil {
			return "", fmt.Errorf("mount a bpffs on %s: %w", root, err)
		}
	}
	dir := filepath.Join(root, pinName(cidr.String()))
	// A copy of the mount in another namespace would keep the pins, so they are removed first.
	teardown.Push(func() error { return errors.Join(os.RemoveAll(dir), unix.Unmount(root, unix.MNT_DETACH)) })
	if err := os.RemoveAll(dir); err != nil {
		return "", err
	}
	for _, kind := range []string{pinnedPrograms, pinnedMaps, pinnedLinks} {
		if err := os.MkdirAll(filepath.Join(dir, kind), 0o700); err != nil {
			return "", err
		}
	}
	return pins(dir), nil
}

func (p pins) pin(object interface{ Pin(string) error }, kind, name string) error {
	if p == "" {
		return nil
	}
	if err := object.Pin(filepath.Join(string(p), kind, pinName(name))); err != nil {
		return fmt.Errorf("pin %s: %w", name, err)
	}
	return nil
}
