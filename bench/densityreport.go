package bench

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"agentenv/balloon"
	"agentenv/vmm"
	"agentenv/vmm/firecracker"
)

const (
	rowFirstTests = "tests, first run"
	rowWarmTests  = "tests, again at once"
	rowVerify     = "verifying the data, after reclaim and resume"
	rowLaterTests = "tests, after reclaim and resume"
)

// The targets are set for at least targetGuests Firecracker guests of targetMB.
const targetGuests, targetMB = 16, 1024

// DensityReport is what RunDensity found. Each Memory is over the baseline, but Forks is over their source.
type DensityReport struct {
	Host   Host         `json:"host"`
	Guest  vmm.Shape    `json:"guest"`
	Guests int          `json:"guests"`
	Swap   balloon.Swap `json:"hostSwap"`
	KSM    bool         `json:"ksm"`
	// AsSpecified says that the run had the VMM and the guests that the targets are set for.
	AsSpecified bool         `json:"asSpecified"`
	Rows        []DensityRow `json:"rows"`
	Times       []Row        `json:"times"`

	Server  Memory `json:"server"`
	Forks   Memory `json:"forks"`
	Worked  Rest   `json:"worked"`
	Resumed Rest   `json:"resumed"`
}

// Rest is a count as soon as the last guest is idle, and once they have all been for a while.
type Rest struct {
	AtOnce      Memory  `json:"atOnce"`
	Memory      Memory  `json:"atRest"`
	IdleSeconds float64 `json:"idleSeconds"`
}

// DensityRow is a figure and its target.
type DensityRow struct {
	Name   string  `json:"name"`
	Unit   string  `json:"unit"`
	Value  float64 `json:"value"`
	Target float64 `json:"target"`
	Met    bool    `json:"met"`
}

func newDensityReport(cfg DensityConfig, host Host) DensityReport {
	return DensityReport{
		Host: host, Guest: cfg.Guest, Guests: cfg.Guests, Swap: balloon.HostSwap(""), KSM: cfg.KSM,
		AsSpecified: cfg.Guests >= targetGuests && cfg.Guest.MemoryMB == targetMB && strings.HasPrefix(host.VMM, firecracker.Name),
	}
}

// judge meets no target with a count of nothing or less, which means that something else has freed memory.
func (r *DensityReport) judge() {
	fork := r.Forks.Total / float64(r.Guests)
	overcommit := func(name string, m Memory, target float64) DensityRow {
		row := DensityRow{Name: name, Unit: "x", Target: target}
		if m.Total > 0 {
			row.Value = float64(r.Guests*r.Guest.MemoryMB) / m.Total
		}
		row.Met = row.Value >= target
		return row
	}
	r.Rows = []DensityRow{
		{Name: "each further idle fork", Unit: "MiB", Value: fork, Target: 8, Met: fork > 0 && fork <= 8},
		overcommit("overcommit, idle after the work", r.Worked.Memory, 20),
		overcommit("overcommit, idle after a pause and resume", r.Resumed.Memory, 15),
	}
}

// Print writes the report as tables.
func (r DensityReport) Print(w io.Writer) error {
	r.Host.print(w, r.Guest)
	swap := map[balloon.Swap]string{balloon.SwapNone: "no swap", balloon.SwapCompressed: "compressed swap", balloon.SwapAny: "swap on a disk"}[r.Swap]
	fmt.Fprintf(w, "%d guests; the host has %s; KSM is %s\n", r.Guests, swap, map[bool]string{false: "off", true: "on"}[r.KSM])
	if !r.AsSpecified {
		fmt.Fprintf(w, "The targets are set for %d or more Firecracker guests of %d MiB.\n", targetGuests, targetMB)
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\ndensity\tfound\ttarget")
	for _, row := range r.Rows {
		fmt.Fprintf(table, "%s\t%.1f %s\t%g %[3]s\t%[5]s\n", row.Name, row.Value, row.Unit, row.Target, map[bool]string{false: "MISSED", true: "met"}[row.Met])
	}
	fmt.Fprintln(table, "\nmilliseconds\tsamples\tp50\tp99")
	for _, row := range r.Times {
		fmt.Fprintf(table, "%s\t%d\t%.0f\t%.0f\n", row.Operation, row.Aenv.Samples, row.Aenv.P50, row.Aenv.P99)
	}
	fmt.Fprintf(table, "\nMiB of the host's memory\tserver\tforks\tworked\t%.0f s later\tresumed\t%.0f s later\n", r.Worked.IdleSeconds, r.Resumed.IdleSeconds)
	for i, name := range memoryFieldNames {
		fmt.Fprint(table, name)
		for _, m := range []Memory{r.Server, r.Forks, r.Worked.AtOnce, r.Worked.Memory, r.Resumed.AtOnce, r.Resumed.Memory} {
			fmt.Fprintf(table, "\t%.1f", *m.fields()[i])
		}
		fmt.Fprintln(table)
	}
	return table.Flush()
}
