package bench

import (
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"

	"agentenv/vmm"
)

const (
	rowReport    = "a node's report, when idle"
	rowPlace     = "create"
	rowOffer     = "offer, at a pause"
	rowMove      = "move to another node"
	rowWithdraw  = "withdrawal, at a resume"
	rowRoute     = "get one sandbox"
	rowPage      = "list a page"
	rowWholeList = "list all at once"

	targetRate, targetTracked = 5000, 400_000
	// targetBalance bounds the fullest node's sandboxes, as a multiple of the mean.
	targetBalance = 1.2
)

func floorOf(row string) string { return row + ", floor" }

// ClusterReport is what RunCluster found.
type ClusterReport struct {
	Host Host        `json:"host"`
	Load ClusterLoad `json:"load"`
	// Simulated is always true: the nodes have no guests.
	Simulated bool             `json:"simulated"`
	Rows      []*ClusterRow    `json:"rows"`
	Placement ClusterPlacement `json:"placement"`
	Memory    []ClusterMemory  `json:"memory"`
	Checks    []Check          `json:"checks"`
}

// ClusterRow is one operation, over all its rounds.
type ClusterRow struct {
	Operation string  `json:"operation"`
	Count     int     `json:"count"`
	PerSecond float64 `json:"perSecond"`
	Latency   *Timing `json:"latency,omitempty"`
	// CPU is each part's time meanwhile, in microseconds for each operation.
	CPU  map[string]float64 `json:"cpuMicroseconds"`
	Etcd *EtcdCost          `json:"etcd,omitempty"`

	took      time.Duration
	latencies []time.Duration
	used      map[string]time.Duration
}

// EtcdCost is what one operation adds to etcd, before any compaction.
type EtcdCost struct {
	Writes float64 `json:"writes"`
	Bytes  float64 `json:"bytes"`
}

// ClusterPlacement is how well the sandboxes were placed.
type ClusterPlacement struct {
	ColdBytes int64 `json:"coldBytes"`
	// RoundRobinBytes is what the same caches fetch if the same creates are dealt to them in turn.
	RoundRobinBytes int64 `json:"roundRobinBytes"`
	// LeastBytes is each template's size, once.
	LeastBytes int64 `json:"leastBytes"`
	// The sandboxes of two nodes.
	Emptiest int `json:"emptiest"`
	Fullest  int `json:"fullest"`
	// ReportsPerSecond is how well the scheduler kept up its polling meanwhile.
	ReportsPerSecond float64 `json:"reportsPerSecond"`
}

// ClusterMemory is one process with all the sandboxes there. Only the peak includes the list of them all.
type ClusterMemory struct {
	Part          string `json:"part"`
	ResidentBytes uint64 `json:"residentBytes"`
	PeakBytes     uint64 `json:"peakBytes"`
	Descriptors   int    `json:"descriptors"`
}

func (r *ClusterReport) row(name string) *ClusterRow {
	i := slices.IndexFunc(r.Rows, func(row *ClusterRow) bool { return row.Operation == name })
	if i < 0 {
		i, r.Rows = len(r.Rows), append(r.Rows, &ClusterRow{Operation: name, CPU: map[string]float64{}, used: map[string]time.Duration{}})
	}
	return r.Rows[i]
}

func (row *ClusterRow) add(t clusterTally, used map[string]time.Duration) {
	row.Count, row.took, row.latencies = row.Count+t.Count, row.took+t.Took, append(row.latencies, t.Latencies...)
	row.PerSecond, row.Latency = float64(row.Count)/row.took.Seconds(), summarize(row.latencies)
	for part, more := range used {
		row.used[part] += more
		row.CPU[part] = float64(row.used[part].Microseconds()) / float64(max(row.Count, 1))
	}
}

func (r *ClusterReport) judge() {
	p, rate, found, stated := r.Placement, r.row(rowPlace).PerSecond, r.row(rowRoute).Count, DefaultClusterLoad().Nodes
	cold, fullest := float64(p.ColdBytes)/float64(p.RoundRobinBytes), float64(p.Fullest*r.Load.Nodes)/float64(r.Load.Sandboxes)
	r.Checks = []Check{
		{fmt.Sprintf("%d creates a second on %d nodes: %.0f on %d", targetRate, stated, rate, r.Load.Nodes), rate >= targetRate && r.Load.Nodes >= stated},
		{fmt.Sprintf("%d sandboxes each found and listed: %d", targetTracked, found), found >= targetTracked},
		{fmt.Sprintf("under half the cold bytes of round-robin: %.2fx", cold), cold < 0.5},
		{fmt.Sprintf("the fullest node within %gx the mean: %.2fx", targetBalance, fullest), fullest <= targetBalance},
	}
}

// Print writes the report as tables.
func (r ClusterReport) Print(w io.Writer) error {
	l, p := r.Load, r.Placement
	r.Host.print(w, vmm.Shape{})
	fmt.Fprintf(w, "SIMULATED: the %d nodes have no guests. The gateway, the scheduler and etcd are real, and all share this host.\n", l.Nodes)
	fmt.Fprintf(w, "%d requests at once, but lists one at a time. A floor is the same client straight at one simulated node.\n", l.Connections)
	fmt.Fprintln(w, "CPU is all that a process used meanwhile, polling included, in microseconds for each operation.")
	fmt.Fprintf(w, "The scheduler had %.0f reports a second while it placed.\n", p.ReportsPerSecond)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\noperation\tcount\ta second\tp50 ms\tp99 ms\tCPU: client\tgateway\tscheduler\tnodes\tetcd\tetcd's writes\tbytes")
	for _, row := range r.Rows {
		latency, etcd := "-\t-", "-\t-"
		if row.Latency != nil {
			latency = fmt.Sprintf("%.1f\t%.1f", row.Latency.P50, row.Latency.P99)
		}
		if row.Etcd != nil {
			etcd = fmt.Sprintf("%.1f\t%.0f", row.Etcd.Writes, row.Etcd.Bytes)
		}
		fmt.Fprintf(table, "%s\t%d\t%.1f\t%s\t", row.Operation, row.Count, row.PerSecond, latency)
		for _, part := range []string{partClient, partGateway, partScheduler, partNodes, partEtcd} {
			if used, ok := row.CPU[part]; ok {
				fmt.Fprintf(table, "%.0f\t", used)
			} else {
				fmt.Fprint(table, "-\t")
			}
		}
		fmt.Fprintln(table, etcd)
	}
	fmt.Fprintf(table, "\n%d sandboxes, %d away from home\tresident MiB\tpeak, with the list of all\tdescriptors\n", l.Sandboxes, l.Moved)
	for _, m := range r.Memory {
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\n", m.Part, m.ResidentBytes>>20, m.PeakBytes>>20, m.Descriptors)
	}
	fmt.Fprintf(table, "\n%d templates by Zipf's law, caches of %d GiB\tGiB fetched\n", l.Templates, l.CacheGB)
	fmt.Fprintf(table, "the scheduler, with %d to %d sandboxes on a node\t%d\nround-robin\t%d\neach template once\t%d\n\n",
		p.Emptiest, p.Fullest, p.ColdBytes>>30, p.RoundRobinBytes>>30, p.LeastBytes>>30)
	for _, c := range r.Checks {
		fmt.Fprintln(table, c)
	}
	return table.Flush()
}
