package ebpf

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	cilium "github.com/cilium/ebpf"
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

func pinsOf(root string, cidr netip.Prefix) pins {
	if root == "" {
		return ""
	}
	return pins(filepath.Join(root, pinName(cidr.String())))
}

func (p pins) path(kind, name string) string { return filepath.Join(string(p), kind, name) }

// linkPins names the links of a slot's tap and of its veth.
func linkPins(addr netip.Addr) [2]string {
	name := pinName(addr.String())
	return [2]string{name + "_from_guest", name + "_to_guest"}
}

// mountPins clears cidr's directory in the bpffs at root, which it mounts unless an
// earlier server left it. That, and its undoing, spare the links of the slots that kept lists.
func mountPins(root string, cidr netip.Prefix, kept func() []netip.Addr, teardown *undo.Stack) (pins, error) {
	p := pinsOf(root, cidr)
	if p == "" {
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
	teardown.Push(func() error {
		if keep := kept(); len(keep) > 0 {
			return p.clear(keep)
		}
		// A copy of the mount in another namespace would keep the pins, so they are removed first.
		return errors.Join(os.RemoveAll(string(p)), unix.Unmount(root, unix.MNT_DETACH))
	})
	if err := p.clear(kept()); err != nil {
		return "", err
	}
	for _, kind := range []string{pinnedPrograms, pinnedMaps, pinnedLinks} {
		if err := os.MkdirAll(p.path(kind, ""), 0o700); err != nil {
			return "", err
		}
	}
	return p, nil
}

// clear removes every pin but the links of some slots. Those hold their own programs and maps.
func (p pins) clear(keep []netip.Addr) error {
	spared := map[string]bool{}
	for _, addr := range keep {
		for _, name := range linkPins(addr) {
			spared[p.path(pinnedLinks, name)] = true
		}
	}
	err := filepath.WalkDir(string(p), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || spared[path] {
			return err
		}
		return os.Remove(path)
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (p pins) removeLinks(addr netip.Addr) error {
	if p == "" {
		return nil
	}
	names := linkPins(addr)
	return errors.Join(os.RemoveAll(p.path(pinnedLinks, names[0])), os.RemoveAll(p.path(pinnedLinks, names[1])))
}

// resolvedAddresses reads an earlier server's rules, by slot number. If it cannot, guests must ask about their names again.
func (p pins) resolvedAddresses() map[uint16][]inherited {
	if p == "" {
		return nil
	}
	rules, err := cilium.LoadPinnedMap(p.path(pinnedMaps, bpfMapAenvRules), nil)
	if err != nil {
		return nil
	}
	defer rules.Close()
	var (
		key    bpfRuleKey
		rule   bpfRule
		opened = map[uint16][]inherited{}
	)
	for all := rules.Iterate(); all.Next(&key, &rule); {
		if rule.Action == bpfActionACTION_RESOLVED {
			opened[key.Slot] = append(opened[key.Slot], inherited{fromWire(key.Addr), rule.Pattern})
		}
	}
	return opened
}

func (p pins) pin(object interface{ Pin(string) error }, kind, name string) error {
	if p == "" {
		return nil
	}
	if err := object.Pin(p.path(kind, name)); err != nil {
		return fmt.Errorf("pin %s: %w", name, err)
	}
	return nil
}
