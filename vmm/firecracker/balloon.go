package firecracker

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
)

// balloonDevice is PUT /balloon, whose model in the SDK predates reporting. It has no
// statistics, since Firecracker would wake the guest for them on a timer that cannot be stopped.
type balloonDevice struct {
	AmountMiB         int  `json:"amount_mib"`
	DeflateOnOOM      bool `json:"deflate_on_oom"`
	FreePageReporting bool `json:"free_page_reporting"`
}

// SpareRanges counts mappings. Firecracker discards a range by mapping anonymous memory
// over it, which may split one mapping into three, and it dies if it cannot map
// memory of its own. So half of the kernel's limit is left alone.
func (v *vm) SpareRanges() (int, error) {
	text, err := os.ReadFile("/proc/sys/vm/max_map_count")
	if err != nil {
		return 0, err
	}
	limit, err := strconv.Atoi(string(bytes.TrimSpace(text)))
	if err != nil {
		return 0, err
	}
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", v.PID()))
	if err != nil {
		return 0, err
	}
	return max(0, limit/2-bytes.Count(maps, []byte("\n"))) / 2, nil
}
