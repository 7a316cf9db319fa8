package envd

import (
	"fmt"
	"net/http"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/envd/wire"
)

// usage is the reply of /metrics. Sizes are bytes unless named otherwise.
type usage struct {
	Time        int64   `json:"ts"`
	CPUCount    int     `json:"cpu_count"`
	CPUUsedPct  float64 `json:"cpu_used_pct"`
	MemTotal    uint64  `json:"mem_total"`
	MemUsed     uint64  `json:"mem_used"`
	MemCache    uint64  `json:"mem_cache"`
	MemTotalMiB uint64  `json:"mem_total_mib"`
	MemUsedMiB  uint64  `json:"mem_used_mib"`
	DiskUsed    uint64  `json:"disk_used"`
	DiskTotal   uint64  `json:"disk_total"`
}

// meter serves /metrics. Nothing samples in the background, so CPU use is the
// average since the previous request.
type meter struct {
	mu          sync.Mutex
	busy, total uint64
	percent     float64
}

func (m *meter) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	u := usage{Time: time.Now().Unix(), CPUCount: runtime.NumCPU()}
	for _, read := range []func(*usage) error{m.readCPU, readMemory, readDisk} {
		if err := read(&u); err != nil {
			wire.Refuse(w, http.StatusInternalServerError, err.Error())
			return
		}
	}
	wire.Reply(w, http.StatusOK, u)
}

func (m *meter) readCPU(u *usage) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	stat, err := os.ReadFile("/proc/stat")
	if err != nil {
		return err
	}
	var user, nice, system, idle, iowait, irq, softirq, steal uint64
	if _, err := fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d %d",
		&user, &nice, &system, &idle, &iowait, &irq, &softirq, &steal); err != nil {
		return fmt.Errorf("parse /proc/stat: %w", err)
	}
	busy := user + nice + system + irq + softirq
	if total := busy + idle + iowait + steal; total > m.total && busy >= m.busy {
		m.percent = min(100, float64(10000*(busy-m.busy)/(total-m.total))/100)
		m.busy, m.total = busy, total
	}
	u.CPUUsedPct = m.percent
	return nil
}

func readMemory(u *usage) error {
	info, err := os.ReadFile("/proc/meminfo")
	if err != nil {
		return err
	}
	bytes := map[string]uint64{}
	for line := range strings.Lines(string(info)) {
		if f := strings.Fields(line); len(f) == 3 {
			kib, err := strconv.ParseUint(f[1], 10, 64)
			if err != nil {
				return fmt.Errorf("parse /proc/meminfo: %w", err)
			}
			bytes[f[0]] = kib << 10
		}
	}
	u.MemTotal, u.MemCache = bytes["MemTotal:"], bytes["Cached:"]
	u.MemUsed = u.MemTotal - min(u.MemTotal, bytes["MemAvailable:"])
	u.MemTotalMiB, u.MemUsedMiB = u.MemTotal>>20, u.MemUsed>>20
	return nil
}

func readDisk(u *usage) error {
	var fs unix.Statfs_t
	if err := unix.Statfs("/", &fs); err != nil {
		return os.NewSyscallError("statfs", err)
	}
	u.DiskTotal, u.DiskUsed = fs.Blocks*uint64(fs.Bsize), (fs.Blocks-fs.Bfree)*uint64(fs.Bsize)
	return nil
}
