package guest

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"agentenv/host/internal/files"
)

func TestEmptyDisk(t *testing.T) {
	needPrograms(t, "mke2fs", "debugfs", "e2fsck")
	dir := t.TempDir()
	first, second, tiny := filepath.Join(dir, "first"), filepath.Join(dir, "second"), filepath.Join(dir, "tiny")
	check(t, EmptyDisk(t.Context(), first, 16<<10))
	check(t, EmptyDisk(t.Context(), second, 16<<10))
	expect(t, first, map[string]string{
		"stats -h": `(?s)has_journal.*Inode count: +2097152\nBlock count: +4194304\nReserved block count: +0\n`,
		"stat /":   `(?s)Mode: +0755.*User: +0 +Group: +0 `,
	})
	if must(fingerprintFile(first)) != must(fingerprintFile(second)) {
		t.Error("one size gave two disks")
	}
	if used := must(os.Stat(first)).Sys().(*syscall.Stat_t).Blocks * 512; used > 8<<20 {
		t.Errorf("the disk takes %d bytes", used)
	}
	if err := EmptyDisk(t.Context(), tiny, minDiskMB-1); err == nil || !strings.Contains(err.Error(), "too small") || files.Exists(tiny) {
		t.Errorf("a tiny disk gave %v", err)
	}
	check(t, EmptyDisk(t.Context(), tiny, minDiskMB))
	expect(t, tiny, map[string]string{"features": "has_journal"})
}
