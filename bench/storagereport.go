package bench

import (
	"fmt"
	"io"
	"text/tabwriter"

	"agentenv/vmm"
)

// StorageReport is what RunStorage found. A part that was not run is missing.
type StorageReport struct {
	Host   Host        `json:"host"`
	Guest  vmm.Shape   `json:"guest"`
	Load   StorageLoad `json:"load"`
	NotRun []NotRun    `json:"notRun,omitempty"`

	Cold  *ColdReport  `json:"cold,omitempty"`
	Churn *ChurnReport `json:"churn,omitempty"`
	Stack *StackReport `json:"stack,omitempty"`

	Device *DeviceReport `json:"device,omitempty"`
}

// NotRun is a part that could not run here.
type NotRun struct {
	Part   string `json:"part"`
	Reason string `json:"reason"`
}

// Print writes a table for each part.
func (r StorageReport) Print(w io.Writer) error {
	r.Host.print(w, r.Guest)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if r.Cold != nil {
		r.Cold.print(table, r.Load)
	}
	if r.Churn != nil {
		r.Churn.print(table, r.Load)
	}
	if r.Stack != nil {
		r.Stack.print(table)
	}
	if r.Device != nil {
		r.Device.print(table, r.Load)
	}
	for _, n := range r.NotRun {
		fmt.Fprintf(table, "\nNOT RUN: %s: %s\n", n.Part, n.Reason)
	}
	return table.Flush()
}

func mebibytes(n int64) float64 { return float64(n) / (1 << 20) }

func (c ColdReport) print(table io.Writer, load StorageLoad) {
	fmt.Fprintf(table, "\nCold start: create, then `%s`\nA tar of %.0f MiB is a template of %.0f MiB in a store that adds %v to each request.\n",
		load.Command, mebibytes(c.TarBytes), mebibytes(c.StoredBytes), load.Latency)
	fmt.Fprintln(table, "milliseconds\tsamples\tcreate p50\ttotal p50\ttotal p99\t/ kept\t/ again\trequests\tMiB fetched\tof the template")
	for _, row := range []struct {
		name string
		Starts
	}{
		{"cache deleted, never started before", c.First},
		{"cache deleted", c.Cold},
		{"cache kept, server restarted", c.Kept},
		{"again, on the same server", c.Again},
	} {
		total := row.Total.P50
		fmt.Fprintf(table, "%s\t%d\t%.0f\t%.0f\t%.0f\t%.2f\t%.2f\t%d\t%.1f\t%.2f%%\n", row.name, row.Total.Samples, row.Create.P50, total, row.Total.P99,
			total/c.Kept.Total.P50, total/c.Again.Total.P50, row.Requests, mebibytes(row.Bytes), 100*float64(row.Bytes)/float64(c.StoredBytes))
	}
}

func (c ChurnReport) print(table io.Writer, load StorageLoad) {
	last := len(c.RoundsMs)
	fmt.Fprintf(table, "\nChurn: %d rounds of overwriting %d MiB, pausing and resuming\nThe deepest stacks had %d layers of disk and %d of memory.\n",
		last, load.ChurnMB, c.DiskDepth, c.MemoryDepth)
	fmt.Fprintln(table, "stored beyond the template\tbytes\tMiB\t/ compacted")
	for _, row := range []struct {
		name  string
		bytes int64
	}{
		{"one fully compacted snapshot", c.CompactedBytes},
		{"at the peak", c.PeakBytes},
		{"after the last pause", c.LastBytes},
		{"after the kill", c.LeftBytes},
	} {
		fmt.Fprintf(table, "%s\t%d\t%.1f\t%.2f\n", row.name, row.bytes, mebibytes(row.bytes), float64(row.bytes)/float64(c.CompactedBytes))
	}
	fmt.Fprintf(table, "\nmilliseconds\tround %d\tround %d\tratio\n", earlyRound, last)
	row := func(name string, early, late float64) {
		fmt.Fprintf(table, "%s\t%.0f\t%.0f\t%.2f\n", name, early, late, late/early)
	}
	row("that round", c.RoundsMs[earlyRound-1], c.RoundsMs[last-1])
	row(fmt.Sprintf("median of the %d nearest", around), c.medianAround(earlyRound), c.medianAround(last))
}
