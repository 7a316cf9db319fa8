package ebpf

import (
	"fmt"
	"time"

	cilium "github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// Cost is what a program took, by the kernel's own count. Time includes the counting.
type Cost struct {
	Program string
	Runs    uint64
	Time    time.Duration
}

// Profile measures the programs while work runs. The kernel times every program on the machine for that long.
func (n *Network) Profile(work func() error) ([]Cost, error) {
	timing, err := cilium.EnableStats(unix.BPF_STATS_RUN_TIME)
	if err != nil {
		return nil, fmt.Errorf("time the eBPF programs: %w", err)
	}
	defer timing.Close()
	before, err := n.datapath.costs()
	if err != nil {
		return nil, err
	}
	if err := work(); err != nil {
		return nil, err
	}
	costs, err := n.datapath.costs()
	for i := range costs {
		costs[i].Runs -= before[i].Runs
		costs[i].Time -= before[i].Time
	}
	return costs, err
}

func (d *datapath) costs() ([]Cost, error) {
	costs := []Cost{{Program: bpfProgAenvFromGuest}, {Program: bpfProgAenvToGuest}}
	for i, program := range []*cilium.Program{d.AenvFromGuest, d.AenvToGuest} {
		stats, err := program.Stats()
		if err != nil {
			return nil, err
		}
		costs[i].Runs, costs[i].Time = stats.RunCount, stats.Runtime
	}
	return costs, nil
}
