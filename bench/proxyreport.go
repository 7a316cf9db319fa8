package bench

import (
	"fmt"
	"io"
	"math"
	"slices"
	"text/tabwriter"
)

// ProxyReport is what RunProxy found.
type ProxyReport struct {
	Load   ProxyLoad         `json:"load"`
	Peers  map[string]string `json:"peerVersions"`
	NotRun []NotRun          `json:"notRun,omitempty"`
	Tables []ProxyTable      `json:"workloads"`
}

// ProxyTable is one workload. It has checks only if a peer ran.
type ProxyTable struct {
	Workload Workload   `json:"workload"`
	Rows     []ProxyRow `json:"rows"`
	Checks   []Check    `json:"checks,omitempty"`
}

// ProxyRow is a contender's turns. Its unit is a GiB, or a thousand requests.
type ProxyRow struct {
	Name string `json:"name"`
	// PerSecond and CPUSeconds, which is the whole host's for a unit, are medians.
	PerSecond  float64 `json:"unitsPerSecond"`
	Slowest    float64 `json:"slowestUnitsPerSecond"`
	Fastest    float64 `json:"fastestUnitsPerSecond"`
	CPUSeconds float64 `json:"cpuSecondsPerUnit"`
	// Bytes is the client's count for bulk, warm-ups included, and FastPathBytes is the programs' own.
	Bytes         int64  `json:"bytes,omitempty"`
	FastPathBytes uint64 `json:"fastPathBytes"`
}

const fastPathCPU = 0.7 // of the better peer's

func (r *ProxyReport) add(work Workload, contenders []contender, samples map[string][]proxySample) {
	table, unit := ProxyTable{Workload: work}, float64(1<<30)
	if work == Requests {
		unit = 1000
	}
	rates, costs := map[string][]float64{}, map[string][]float64{}
	var steered uint64
	for _, c := range contenders {
		row := ProxyRow{Name: c.name}
		for _, s := range samples[c.name] {
			units := float64(s.Done) / unit
			rates[c.name], costs[c.name] = append(rates[c.name], units/s.Seconds), append(costs[c.name], s.Busy/units)
			if row.FastPathBytes += s.steered; work != Requests {
				row.Bytes += s.Total
			}
		}
		own := rates[c.name]
		row.PerSecond, row.Slowest, row.Fastest, row.CPUSeconds = median(own), slices.Min(own), slices.Max(own), median(costs[c.name])
		table.Rows, steered = append(table.Rows, row), steered+row.FastPathBytes
	}
	if len(r.Peers) > 0 {
		rate, cost := math.Inf(1), 0.0
		for peer := range r.Peers {
			rate, cost = min(rate, ratioByRound(rates[ours], rates[peer])), max(cost, ratioByRound(costs[ours], costs[peer]))
		}
		table.Checks = []Check{{fmt.Sprintf("at least the better peer's rate: %.2fx", rate), rate >= 1}}
		if work == Download || work == Tunnel {
			table.Checks = append(table.Checks, Check{
				fmt.Sprintf("fast path under %gx the better peer's CPU: %.2fx", fastPathCPU, cost), cost < fastPathCPU && steered > 0,
			})
		}
	}
	r.Tables = append(r.Tables, table)
}

// ratioByRound sets each turn against its neighbour in time, so that a change in the host's speed cancels out.
func ratioByRound(own, peer []float64) float64 {
	var ratios []float64
	for round := range own {
		ratios = append(ratios, own[round]/max(peer[round], math.SmallestNonzeroFloat32))
	}
	return median(ratios)
}

// Print writes a table for each workload.
func (r *ProxyReport) Print(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "\nProxies, from loopback to a native server behind a sandbox's network: medians of %d turns of %v.\n", r.Load.Rounds, r.Load.Turn)
	fmt.Fprintln(table, "CPU is that of every core in use, the client's and the server's work included. A verdict has the median of the rounds' ratios.")
	for _, t := range r.Tables {
		if t.Workload == Requests {
			fmt.Fprintf(table, "\nrequests of %d bytes, %d at once\tthousand/s\trange\tCPU µs each\n", smallBody, r.Load.Connections)
		} else {
			fmt.Fprintf(table, "\n%s, %d at once\tGiB/s\trange\tCPU ms/GiB\tGiB in all\tby the fast path\n", t.Workload, r.Load.Streams)
		}
		for _, row := range t.Rows {
			fmt.Fprintf(table, "%s %s\t%.2f\t%.2f-%.2f\t%.1f", row.Name, r.Peers[row.Name], row.PerSecond, row.Slowest, row.Fastest, 1000*row.CPUSeconds)
			if t.Workload != Requests {
				fmt.Fprintf(table, "\t%.2f\t%.2f", float64(row.Bytes)/(1<<30), float64(row.FastPathBytes)/(1<<30))
			}
			fmt.Fprintln(table)
		}
		for _, c := range t.Checks {
			fmt.Fprintln(table, c)
		}
	}
	for _, n := range r.NotRun {
		fmt.Fprintf(table, "\nNOT RUN: %s: %s\n", n.Part, n.Reason)
	}
	return table.Flush()
}
