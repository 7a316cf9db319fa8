package bench

import (
	"cmp"
	"fmt"
	"io"
	"maps"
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
	Host    Host           `json:"host"`
	Guest   vmm.Shape      `json:"guest"`
	Load    Load           `json:"load"`
	Rows    []Row          `json:"rows"`
	Density *DensityReport `json:"density,omitempty"`
	Paused  *PausedReport  `json:"paused,omitempty"`
	Network *NetworkReport `json:"network,omitempty"`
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
	Checks    []Check `json:"checks,omitempty"`
	// Stages has the p50 of each stage of the call, in milliseconds.
	Stages map[string]float64 `json:"stagesP50Ms,omitempty"`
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
	h := Host{CPU: cpu, CPUs: runtime.NumCPU(), Kernel: unix.ByteSliceToString(system.Release[:]), Emulated: emulates(cpu)}
	if driver != nil {
		h.VMM, h.Disk, h.Emulated = driver.Name()+" "+driver.Version(), frontend, h.Emulated || driver.Name() == qemu.Name
	}
	return h
}

func emulates(cpu string) bool { return strings.Contains(cpu, "QEMU TCG") }

func (h Host) print(w io.Writer, guest vmm.Shape) {
	if h.VMM != "" {
		fmt.Fprintf(w, "%s, disks on %s; guests of %d CPUs and %d MiB\n", h.VMM, h.Disk, guest.CPUs, guest.MemoryMB)
	}
	fmt.Fprintf(w, "host: %d x %s, Linux %s\n", h.CPUs, h.CPU, h.Kernel)
	if h.Emulated {
		fmt.Fprintln(w, "EMULATED: compare these times with their floors, never with hardware's")
	}
}

func newReport(cfg Config, ours *served, floor *bare) Report {
	r := Report{Guest: cfg.Snapshot.Shape, Load: cfg.Load, Host: NewHost(cfg.Snapshot.HostCPU, cfg.Driver, cfg.Frontend)}
	for _, spec := range cfg.rows(r.Host) {
		key := cmp.Or(spec.floor, spec.name)
		row := Row{Operation: spec.name, Aenv: summarize(ours.samples[spec.name]), Floor: summarize(floor.samples[key]), Naive: summarize(floor.naive[key])}
		if row.Aenv == nil && spec.name == cfg.rowBurst() && slices.Contains(cfg.Parts, PartBurst) {
			row.Aenv = new(Timing) // every create failed
		}
		if row.Aenv == nil {
			continue
		}
		for _, target := range spec.targets {
			row.Checks = append(row.Checks, target(row))
		}
		if stages := ours.stages[spec.name]; stages != nil {
			row.Stages = map[string]float64{}
			for name, spent := range stages {
				row.Stages[name] = summarize(spent).P50
			}
		}
		r.Rows = append(r.Rows, row)
	}
	return r
}

// Print writes the report as tables.
func (r Report) Print(w io.Writer) error {
	r.Host.print(w, r.Guest)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nmilliseconds\tsamples\tp50\tp99\tfloor p50\tp50/floor\tnaive p50\ttargets")
	for _, row := range r.Rows {
		floor, ratio, naive := "-", "-", "-"
		if row.Floor != nil {
			floor, ratio = fmt.Sprintf("%.1f", row.Floor.P50), fmt.Sprintf("%.2f", row.Aenv.P50/row.Floor.P50)
		}
		if row.Naive != nil {
			naive = fmt.Sprintf("%.1f", row.Naive.P50)
		}
		var checks []string
		for _, c := range row.Checks {
			checks = append(checks, c.String())
		}
		fmt.Fprintf(table, "%s\t%d\t%.1f\t%.1f\t%s\t%s\t%s\t%s\n", row.Operation, row.Aenv.Samples, row.Aenv.P50, row.Aenv.P99, floor, ratio, naive, strings.Join(checks, "; "))
	}
	fmt.Fprintln(table, "\nwhere the time goes\tp50 of each stage")
	for _, row := range r.Rows {
		if row.Stages != nil {
			fmt.Fprintf(table, "%s\t%s\n", row.Operation, largestFirst(row.Stages))
		}
	}
	err := table.Flush()
	if err == nil && r.Density != nil {
		fmt.Fprintln(w)
		err = r.Density.Print(w)
	}
	if err == nil && r.Paused != nil {
		fmt.Fprintln(w)
		err = r.Paused.Print(w)
	}
	if err == nil && r.Network != nil {
		fmt.Fprintln(w)
		err = r.Network.Print(w)
	}
	return err
}

func largestFirst(stages map[string]float64) string {
	var parts []string
	for _, name := range slices.SortedFunc(maps.Keys(stages), func(a, b string) int { return cmp.Compare(stages[b], stages[a]) }) {
		if stages[name] >= 0.05 {
			parts = append(parts, fmt.Sprintf("%s %.1f", name, stages[name]))
		}
	}
	return strings.Join(parts, ", ")
}
