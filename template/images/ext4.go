package images

import (
	"context"
	"encoding/binary"
	"fmt"

	"agentenv/image"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
)

// superblock is the first sector of ext4's, which is all that the host reads of any filesystem.
type superblock [512]byte

const (
	superblockAt = 1024

	// Byte offsets in it.
	atBlocks       = 0x04
	atLogBlockSize = 0x18 // in KiB
	atMagic        = 0x38
	atIncompatible = 0x60
	atBlocksHigh   = 0x150

	ext4Magic       = 0xef53
	maxLogBlockSize = 2 // the guest mounts no block larger than a page
	featureRecover  = 0x04
	feature64Bit    = 0x80
)

var errNotExt4 = fmt.Errorf("%w: its overlaybd layers hold no ext4 filesystem", image.ErrInvalid)

// filesystem is what a superblock says.
type filesystem struct {
	sizeMB      int
	needsReplay bool // it was mounted when it was saved, so its latest changes are in its journal
}

func (s *superblock) describe() (filesystem, error) {
	word := func(at int) uint32 { return binary.LittleEndian.Uint32(s[at:]) }
	if uint16(word(atMagic)) != ext4Magic {
		return filesystem{}, errNotExt4
	}
	if word(atLogBlockSize) > maxLogBlockSize {
		return filesystem{}, fmt.Errorf("%w: its filesystem has blocks of more than 4 KiB", image.ErrInvalid)
	}
	blocks := uint64(word(atBlocks))
	if word(atIncompatible)&feature64Bit != 0 {
		blocks |= uint64(word(atBlocksHigh)) << 32
	}
	perMB := uint64(1024) >> word(atLogBlockSize)
	sizeMB := blocks/perMB + min(blocks%perMB, 1)
	if sizeMB < MinDiskMB || sizeMB > MaxDiskMB {
		return filesystem{}, fmt.Errorf("%w: its filesystem has %d MiB, and a disk must have from %d to %d", image.ErrInvalid, sizeMB, MinDiskMB, MaxDiskMB)
	}
	return filesystem{int(sizeMB), word(atIncompatible)&featureRecover != 0}, nil
}

// replay returns a transient snapshot of disk with nothing left in its journal, and
// no orphans. Until then it can be neither adapted nor mounted from a read-only device.
func (l *Library) replay(ctx context.Context, disk *snapshot.Snapshot) (*snapshot.Snapshot, error) {
	replayed, _, err := l.Snapshots.Derive(ctx, disk, snapshot.Step{Recipe: "replay the journal", Make: func() (*snapshot.Snapshot, error) {
		shaped := disk.Vary(func(m *snapshot.Manifest) { m.Shape = l.Shape })
		defer shaped.Release()
		vm, err := l.Runtime.Restore(ctx, shaped, machine.Owner{}, false)
		if err != nil {
			return nil, err
		}
		defer vm.Stop()
		return vm.Cut(ctx, machine.StayFrozen)
	}})
	if err != nil {
		return nil, fmt.Errorf("replay the disk's journal: %w", err)
	}
	return replayed, nil
}
