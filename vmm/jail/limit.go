package jail

import (
	"bytes"
	"fmt"
	"os/exec"
	"strconv"
	"sync"

	"agentenv/internal/cgroup"
	"agentenv/vmm"
)

const (
	// fewFiles is what Firecracker's own jailer allows, and a table for manyFiles is still small.
	fewFiles, manyFiles = 2048, 32768

	prlimit = "/usr/bin/prlimit"
)

// inheritsManyFiles asks a child, since Go gives those the limit that this process began with, and does not tell it.
var inheritsManyFiles = sync.OnceValue(func() bool {
	out, _ := exec.Command(prlimit, "--nofile", "--noheadings", "--output=SOFT").Output() // without prlimit nothing can be done
	limit, _ := strconv.Atoi(string(bytes.TrimSpace(out)))
	return limit > manyFiles
})

// withFewFiles has a command run under a low limit on open files. Firecracker makes its table of
// descriptors as large as the limit allows, which under systemd or Docker can be 8 MiB for each VM.
func withFewFiles(args []string) []string {
	if !inheritsManyFiles() {
		return args
	}
	return append([]string{prlimit, "--nofile=" + strconv.Itoa(fewFiles), "--"}, args...)
}

// Needs is what a VMM takes for itself, whatever its guest's shape.
type Needs struct {
	MemoryMB int
	Threads  int
}

// limits has a CPU for the VMM's devices. Its memory is the guest's, as much again for the file's
// pages that the guest has read before writing them, and the kernel's tables for both. A cache
// beyond that is evicted, so only a VMM that takes what is not its guest's can be killed.
func (n Needs) limits(shape vmm.Shape) cgroup.Limits {
	return cgroup.Limits{
		CPUs:   shape.CPUs + 1,
		Memory: 2*shape.MemoryBytes() + shape.MemoryBytes()/32 + int64(n.MemoryMB)<<20,
		Tasks:  shape.CPUs + n.Threads,
	}
}

// Fit sets the VMM's limits, before it is given its guest.
func (j *Jail) Fit(shape vmm.Shape) error {
	if err := j.group.Limit(j.plan.Needs.limits(shape)); err != nil {
		return fmt.Errorf("limit the VMM: %w", err)
	}
	return nil
}

// AllowSave makes room for the VMM to write all its guest's memory to a file, however many of its earlier ones are still staged.
func (p *Process) AllowSave(needs Needs, shape vmm.Shape) error {
	if err := p.group.Allow(needs.limits(shape).Memory + shape.MemoryBytes()); err != nil {
		return fmt.Errorf("raise the VMM's memory limit: %w", err)
	}
	return nil
}
