package boot

import (
	"os"
	"strconv"
	"strings"
	"time"
)

// caches are the bytes of file data, names and inodes that the kernel holds.
type caches struct{ size, dirty int64 }

func readCaches() (caches, error) {
	text, err := os.ReadFile("/proc/meminfo")
	return parseCaches(string(text)), err
}

func parseCaches(meminfo string) (c caches) {
	for line := range strings.Lines(meminfo) {
		name, rest, _ := strings.Cut(line, ":")
		kib, _ := strconv.ParseInt(strings.Trim(rest, " kB\n"), 10, 64)
		switch name {
		case "Active(file)", "Inactive(file)", "SReclaimable":
			c.size += kib << 10
		case "Dirty", "Writeback":
			c.dirty += kib << 10
		}
	}
	return c
}

// freeBlocks counts the free blocks of each order.
type freeBlocks []int

func readFreeBlocks() (freeBlocks, error) {
	text, err := os.ReadFile("/proc/buddyinfo")
	return parseFreeBlocks(string(text)), err
}

func parseFreeBlocks(buddyinfo string) (free freeBlocks) {
	const label = 4 // Node 0, zone DMA
	for line := range strings.Lines(buddyinfo) {
		fields := strings.Fields(line)
		for order, field := range fields[min(label, len(fields)):] {
			if order == len(free) {
				free = append(free, 0)
			}
			n, _ := strconv.Atoi(field)
			free[order] += n
		}
	}
	return free
}

// from counts the blocks of an order and above.
func (f freeBlocks) from(order int) (n int) {
	for _, count := range f[min(order, len(f)):] {
		n += count
	}
	return n
}

// finestOrder is the lowest that adds no more than ranges to what is usually reported.
func (f freeBlocks) finestOrder(ranges int) (order int) {
	for order < usualOrder && f.from(order)-f.from(usualOrder) > ranges {
		order++
	}
	return order
}

// readUserTime is how long programs have run for. It is zero if that cannot be read.
func readUserTime() time.Duration {
	const tick = 10 * time.Millisecond
	text, _ := os.ReadFile("/proc/stat")
	total, _, _ := strings.Cut(string(text), "\n")
	fields := strings.Fields(total)
	if len(fields) < 3 {
		return 0
	}
	user, _ := strconv.Atoi(fields[1])
	nice, _ := strconv.Atoi(fields[2])
	return time.Duration(user+nice) * tick
}
