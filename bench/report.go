package bench

import (
	"fmt"
	"io"
	"math"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/vmm"
	"agentenv/vmm/qemu"
)

// Report is what a run found.
type Report struct {
	Host  Host      `json:"host"`
	Guest vmm.Shape `json:"guest"`
	Load  Load      `json:"load"`
	Rows  []Row     `json:"rows"`
}

// Host is what it ran on.
type Host struct {
	CPU    string `json:"cpu"`
	CPUs   int    `json:"cpus"`
	Kernel string `json:"kernel"`
	VMM    string `json:"vmm"`
	Disk   string `json:"disk"`
	// Emulated timings cannot be set against hardware's.
	Emulated bool `json:"emulated"`
}

// Row is one operation. Floor and Naive are missing where there is no such step.
type Row struct {
	Operation string  `json:"operation"`
	Aenv      *Timing `json:"aenv"`
	Floor     *Timing `json:"floor,omitempty"`
	Naive     *Timing `json:"naive,omitempty"`
}

// Timing sums up samples by nearest rank, so with under 100 of them P99 is the slowest.
type Timing struct {
	Samples int     `json:"samples"`
	P50     float64 `json:"p50Ms"`
	P99     float64 `json:"p99Ms"`
}

func summarize(durations []time.Duration) *Timing {
	if len(durations) == 0 {
		return nil
	}
	sorted := slices.Sorted(slices.Values(durations))
	rank := func(percent float64) float64 {
		return milliseconds(sorted[int(math.Ceil(percent*float64(len(sorted))/100))-1])
	}
	return &Timing{Samples: len(sorted), P50: rank(50), P99: rank(99)}
}

func milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

// median is by nearest rank too.
func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[(len(values)-1)/2] }

// NewHost describes this host. driver is nil if no guest has run.
func NewHost(cpu string, driver vmm.Driver, frontend string) Host {
	var system unix.Utsname
	_ = unix.Uname(&system) // fails only on a bad pointer
	h := Host{CPU: cpu, CPUs: runtime.NumCPU(), Kernel: unix.ByteSliceToString(system.Release[:]), Emulated: strings.Contains(cpu, "QEMU TCG")}
	if driver != nil {
		h.VMM, h.Disk, h.Emulated = driver.Name()+" "+driver.Version(), frontend, h.Emulated || driver.Name() == qemu.Name
	}
	return h
}

func (h Host) print(w io.Writer, guest vmm.Shape) {
	if h.VMM != "" {
		fmt.Fprintf(w, "%s, disks on %s; guests of %d CPUs and %d MiB\n", h.VMM, h.Disk, guest.CPUs, guest.MemoryMB)
	}
	fmt.Fprintf(w, "host: %d x %s, Linux %s\n", h.CPUs, h.CPU, h.Kernel)
	if h.Emulated {
		fmt.Fprintln(w, "EMULATED: compare these times with their floors, never with hardware's")
	}
}

func newReport(cfg Config, ours, floor, naive samples) Report {
	r := Report{Guest: cfg.Snapshot.Shape, Load: cfg.Load, Host: NewHost(cfg.Snapshot.HostCPU, cfg.Driver, cfg.Frontend)}
	for _, row := range []string{rowCreate, rowCommand, rowSnapshot, cfg.rowDirty(), rowPause, rowDurable, rowResume, cfg.rowFork()} {
		r.Rows = append(r.Rows, Row{row, summarize(ours[row]), summarize(floor[row]), summarize(naive[row])})
	}
	return r
}

// Print writes the report as a table.
func (r Report) Print(w io.Writer) error {
	r.Host.print(w, r.Guest)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nmilliseconds\tsamples\tp50\tp99\tfloor p50\tp50/floor\tnaive p50")
	for _, row := range r.Rows {
		floor, ratio, naive := "-", "-", "-"
		if row.Floor != nil {
			floor, ratio = fmt.Sprintf("%.1f", row.Floor.P50), fmt.Sprintf("%.2f", row.Aenv.P50/row.Floor.P50)
		}
		if row.Naive != nil {
			naive = fmt.Sprintf("%.1f", row.Naive.P50)
		}
		fmt.Fprintf(table, "%s\t%d\t%.1f\t%.1f\t%s\t%s\t%s\n", row.Operation, row.Aenv.Samples, row.Aenv.P50, row.Aenv.P99, floor, ratio, naive)
	}
	return table.Flush()
}
