package balloon

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// AvoidHugePages keeps transparent huge pages from this process and all that it starts. Memory
// that Firecracker has discarded is anonymous, and one write to it would take back 2 MiB.
// They would speed nothing up, since KVM maps small pages while it tracks dirty ones.
func AvoidHugePages() error {
	return os.NewSyscallError("turn huge pages off", unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0))
}

// AllowMerging lets KSM merge the identical private pages of this process and all that it starts.
func AllowMerging() error {
	if err := unix.Prctl(unix.PR_SET_MEMORY_MERGE, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("the ksm setting needs a kernel with KSM: %w", err)
	}
	return nil
}

// Merging reports whether KSM is running. root is put before its path in /sys.
func Merging(root string) (bool, error) {
	run, err := os.ReadFile(filepath.Join("/", root, "sys/kernel/mm/ksm/run"))
	return bytes.HasPrefix(run, []byte("1")), err
}
