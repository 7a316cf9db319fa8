package guest

import (
	"context"
	"fmt"
	"os"

	"agentenv/host/internal/run"
)

const (
	emptyUUID = "61656e76-726f-4f6f-8000-000000000000"
	// minDiskMB is well above the least that has room for a journal.
	minDiskMB = 16
	// bytesPerInode is half of the usual, for trees such as node_modules.
	bytesPerInode = "8192"
)

// EmptyDisk makes path a sparse file that holds an empty ext4. With one version
// of mke2fs, one size always gives the same bytes.
func EmptyDisk(ctx context.Context, path string, sizeMB int) error {
	if sizeMB < minDiskMB {
		return fmt.Errorf("a disk of %d MiB is too small: the least is %d", sizeMB, minDiskMB)
	}
	err := makeExt4(ctx, run.Cmd{Env: []string{toolsTime}}, path, int64(sizeMB)<<20,
		"root_owner=0:0,hash_seed="+emptyUUID, "-O", "has_journal", "-L", "root", "-U", emptyUUID, "-i", bytesPerInode)
	if err != nil {
		_ = os.Remove(path) // it may never have been made
		return fmt.Errorf("make an empty disk: %w", err)
	}
	return nil
}
