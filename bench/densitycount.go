package bench

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const mib = 1 << 20

// Memory is an amount of the host's, in MiB. Total is all that is not free, whoever
// holds it and whether or not the kernel could take it back, and what is in swap on a disk.
type Memory struct {
	Total float64 `json:"totalMiB"`
	// Its parts.
	VMMs       float64 `json:"vmmsMiB"`      // their private pages, and so the guests'
	Processes  float64 `json:"processesMiB"` // all other private pages
	PageCache  float64 `json:"pageCacheMiB"`
	Staging    float64 `json:"stagingMiB"` // all of tmpfs
	PageTables float64 `json:"pageTablesMiB"`
	Slab       float64 `json:"slabMiB"`
	Swap       float64 `json:"swapMiB"` // as stored
	Other      float64 `json:"otherMiB"`
}

func (m *Memory) fields() []*float64 {
	return []*float64{&m.VMMs, &m.Processes, &m.PageCache, &m.Staging, &m.PageTables, &m.Slab, &m.Swap, &m.Other, &m.Total}
}

var memoryFieldNames = []string{"guests and VMMs", "other processes", "page cache", "staging", "page tables", "slab", "swap as stored", "other kernel memory", "total"}

func (m Memory) String() string {
	var parts []string
	for i, field := range m.fields() {
		if field != &m.Total && math.Abs(*field) >= 0.5 {
			parts = append(parts, fmt.Sprintf("%s %.0f", memoryFieldNames[i], *field))
		}
	}
	return fmt.Sprintf("%.0f MiB (%s)", m.Total, strings.Join(parts, ", "))
}

func (m Memory) minus(o Memory) Memory {
	for i, field := range m.fields() {
		*field -= *o.fields()[i]
	}
	return m
}

func readMemory() (Memory, error) {
	meminfo, err := os.ReadFile("/proc/meminfo")
	if err != nil {
		return Memory{}, err
	}
	zoneinfo, err := os.ReadFile("/proc/zoneinfo")
	if err != nil {
		return Memory{}, err
	}
	info := sumByName(string(meminfo), 1<<10)
	// Each CPU keeps some free pages at hand, which MemFree leaves out.
	free := info["MemFree"] + sumByName(string(zoneinfo), float64(os.Getpagesize()))["count"]
	zram, inZram := readZram()
	onDisk := max(0, info["SwapTotal"]-info["SwapFree"]-info["Zswapped"]-inZram)
	m := Memory{
		Total: info["MemTotal"] - free + onDisk, VMMs: vmmsPrivate(),
		PageCache: info["Cached"] + info["Buffers"] - info["Shmem"], Staging: info["Shmem"],
		PageTables: info["PageTables"] + info["SecPageTables"], Slab: info["Slab"], Swap: zram + info["Zswap"] + onDisk,
	}
	m.Processes = info["AnonPages"] - m.VMMs
	m.Other = m.Total - info["AnonPages"] - m.PageCache - m.Staging - m.PageTables - m.Slab - m.Swap
	return m, nil
}

// sumByName adds up, in MiB, the lines "name: number" whose numbers count units of so many bytes.
func sumByName(text string, unit float64) map[string]float64 {
	sums := map[string]float64{}
	for line := range strings.Lines(text) {
		if name, rest, ok := strings.Cut(line, ":"); ok {
			n, _ := strconv.ParseFloat(strings.Trim(rest, " \tkB\n"), 64)
			sums[strings.TrimSpace(name)] += n * unit / mib
		}
	}
	return sums
}

// readZram gives the memory that zram's swap takes, and how much is swapped out to it.
func readZram() (takes, holds float64) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, 0
	}
	areas, _ := proc.Swaps() // a kernel without swap has no such file
	for _, area := range areas {
		stat, _ := os.ReadFile(filepath.Join("/sys/block", filepath.Base(area.Filename), "mm_stat"))
		if fields := strings.Fields(string(stat)); len(fields) > 2 {
			bytes, _ := strconv.ParseFloat(fields[2], 64)
			takes, holds = takes+bytes/mib, holds+float64(area.Used)/1024
		}
	}
	return takes, holds
}

// vmmsPrivate counts a merged page once.
func vmmsPrivate() (total float64) {
	processes, _ := procfs.AllProcs() // it only divides the total
	for _, p := range processes {
		if name, _ := p.Comm(); name == "firecracker" || strings.HasPrefix(name, "qemu-system") {
			rollup, _ := os.ReadFile("/proc/" + strconv.Itoa(p.PID) + "/smaps_rollup")
			total += sumByName(string(rollup), 1<<10)["Pss_Anon"]
		}
	}
	return total
}

// memoryWithoutUs leaves out this process and its program, which are about to be the server.
func memoryWithoutUs() (Memory, error) {
	debug.FreeOSMemory()
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return Memory{}, err
	}
	own := sumByName(string(status), 1<<10)
	now, err := readMemory()
	return now.minus(Memory{Total: own["RssAnon"] + own["RssFile"], Processes: own["RssAnon"], PageCache: own["RssFile"]}), err
}

// evictTree writes out the files under dir and frees their cached pages.
func evictTree(dir string) error {
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		return errors.Join(f.Sync(), unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close())
	})
}
