package httpapi

import (
	"cmp"
	"slices"
	"time"

	"github.com/valyala/fasthttp"
)

type nodeUsageView struct {
	Time      time.Time       `json:"time"`
	Memory    nodeMemoryView  `json:"memory"`
	Sandboxes []footprintView `json:"sandboxes"`
}

type nodeMemoryView struct {
	Total     int64  `json:"totalBytes"`
	Used      int64  `json:"usedBytes"`
	Available int64  `json:"availableBytes"`
	Reserve   int64  `json:"reserveBytes"`
	Cgroup    string `json:"cgroup,omitempty"`
	// Guests is the sum of the running sandboxes' sizes, and Overcommit that over Used.
	Guests     int64   `json:"guestBytes"`
	Overcommit float64 `json:"overcommit"`
	Pressure   string  `json:"pressure"`
	Queued     int     `json:"queued"`
}

type footprintView struct {
	SandboxID  string  `json:"sandboxID"`
	Team       string  `json:"team,omitempty"`
	TemplateID string  `json:"templateID"`
	Alias      string  `json:"alias,omitempty"`
	CPUCount   int     `json:"cpuCount"`
	MemoryMB   int     `json:"memoryMB"`
	CPUSeconds float64 `json:"cpuSeconds"`
	Private    int64   `json:"privateBytes"`
	Shared     int64   `json:"sharedBytes"`
	Swapped    int64   `json:"swappedBytes"`
	Held       bool    `json:"held"`
}

// nodeUsage gives the host's view, for which no guest is woken.
func (n *node) nodeUsage(c *fasthttp.RequestCtx) error {
	status := n.Admission.Status()
	view := nodeUsageView{time.Now().UTC(), nodeMemoryView{
		Total: status.Total, Used: status.Used, Available: status.Available, Reserve: status.Reserve, Cgroup: status.Cgroup,
		Pressure: status.Level.String(), Queued: status.Queued,
	}, []footprintView{}}
	for vm, r := range n.Sandboxes.InService() {
		p, err := vm.Footprint()
		if err != nil { // it has just stopped
			continue
		}
		view.Memory.Guests += r.MemoryBytes()
		view.Sandboxes = append(view.Sandboxes, footprintView{
			SandboxID: r.ID, Team: r.Team, TemplateID: r.TemplateID, Alias: r.Alias, CPUCount: r.CPUs, MemoryMB: r.MemoryMB,
			CPUSeconds: p.CPU.Seconds(), Private: p.Private, Shared: p.Shared, Swapped: p.Swapped, Held: vm.Held(),
		})
	}
	view.Memory.Overcommit = float64(view.Memory.Guests) / float64(max(status.Used, 1))
	slices.SortFunc(view.Sandboxes, func(a, b footprintView) int {
		return cmp.Or(cmp.Compare(b.Private, a.Private), cmp.Compare(a.SandboxID, b.SandboxID))
	})
	return reply(c, fasthttp.StatusOK, view)
}
