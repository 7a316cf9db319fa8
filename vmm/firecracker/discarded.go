package firecracker

import (
	"fmt"
	"os"
	"strings"

	"agentenv/vmm/jail"
)

// MostZeros is the part of the guest's memory that its file no longer backs. Firecracker maps
// fresh memory over what it discards, and leaves those pages in its dirty set.
func (v *vm) MostZeros(memoryBytes int64) (int64, error) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", v.PID()))
	if err != nil {
		return memoryBytes, err
	}
	for line := range strings.Lines(string(maps)) {
		var start, end int64
		if strings.HasSuffix(line, " "+jail.Memory+"\n") {
			if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err != nil {
				return 0, err
			}
		}
		memoryBytes -= end - start
	}
	return max(0, memoryBytes), nil
}
