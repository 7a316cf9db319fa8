package team

import (
	"errors"
	"fmt"
)

// ErrQuota means that a request would take a team past one of its limits.
var ErrQuota = errors.New("over quota")

// Resource is something that a quota can limit.
type Resource string

// The resources. CPUs and memory are those of the running sandboxes.
const (
	Running   Resource = "runningSandboxes"
	CPUs      Resource = "cpuCount"
	MemoryMB  Resource = "memoryMB"
	Paused    Resource = "pausedSandboxes"
	Templates Resource = "templates"
)

// Resources is every resource.
var Resources = []Resource{Running, CPUs, MemoryMB, Paused, Templates}

var wording = map[Resource]struct{ unit, remedy string }{
	Running:   {"running sandboxes", "pause or kill a sandbox"},
	CPUs:      {"CPUs in running sandboxes", "pause or kill a sandbox"},
	MemoryMB:  {"MiB of memory in running sandboxes", "pause or kill a sandbox"},
	Paused:    {"paused sandboxes", "kill a paused sandbox"},
	Templates: {"templates and snapshots", "delete one"},
}

// Quota is the most that a team may have of each resource that is limited.
type Quota map[Resource]int

// Allow returns ErrQuota, with the figures, unless a team that has so much may have more.
func (q Quota) Allow(r Resource, has, more int) error {
	limit, limited := q[r]
	if !limited || has+more <= limit {
		return nil
	}
	needs := ""
	if more > 0 {
		needs = fmt.Sprintf(", and this needs %d more", more)
	}
	return fmt.Errorf("%w: the team's limit on %s is %d, it has %d%s; %s, or ask the operator to raise the quota",
		ErrQuota, wording[r].unit, limit, has, needs, wording[r].remedy)
}
