package snapshot

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"agentenv/internal/ident"
	"agentenv/vmm"
)

// Manifest describes a snapshot. It never changes. One with no memory layers is a
// disk alone, and needs nothing in particular to restore.
type Manifest struct {
	ID        string    `json:"id"`
	Parent    string    `json:"parent,omitempty"` // what the VM was restored from or last captured as; it may be gone
	CreatedAt time.Time `json:"createdAt"`

	vmm.Shape
	DiskMB int `json:"diskMB"` // of the filesystem

	Defaults Defaults `json:"defaults,omitzero"`
	// Synced says that the guest had written out its files, so the disk is whole without the memory.
	Synced bool `json:"synced,omitempty"`

	// What it takes to restore.
	VMM        string `json:"vmm,omitempty"`
	VMMVersion string `json:"vmmVersion,omitempty"`
	Guest      string `json:"guest,omitempty"`   // identifies the kernel and envd in its memory
	Envd       string `json:"envd,omitempty"`    // the E2B version that its envd implements
	HostCPU    string `json:"hostCPU,omitempty"` // the model that it was booted on
	CPU        string `json:"cpu,omitempty"`     // what the guest was shown of that, unless its CPU is emulated

	// Layers by name, bottom first.
	Memory     []string `json:"memory,omitempty"`
	Disk       []string `json:"disk,omitempty"`
	Tools      []string `json:"tools,omitempty"`
	ToolsBytes int64    `json:"toolsBytes,omitempty"`
}

// Defaults are what a guest's processes start with. envd has them in its memory,
// and is told them again when it starts from the disk alone.
type Defaults struct {
	Env     map[string]string `json:"env,omitempty"`
	User    string            `json:"user,omitempty"`
	Workdir string            `json:"workdir,omitempty"`
}

// With returns d with what over sets laid over it.
func (d Defaults) With(over Defaults) Defaults {
	if len(over.Env) > 0 {
		env := make(map[string]string, len(d.Env)+len(over.Env))
		maps.Copy(env, d.Env)
		maps.Copy(env, over.Env)
		d.Env = env
	}
	d.User, d.Workdir = cmp.Or(over.User, d.User), cmp.Or(over.Workdir, d.Workdir)
	return d
}

// DiskOnly reports whether the snapshot has no memory, and so no processes.
func (m *Manifest) DiskOnly() bool { return len(m.Memory) == 0 }

// Needs is what a node must have to restore the snapshot whole.
func (m *Manifest) Needs() vmm.Needs {
	if m.DiskOnly() {
		return vmm.Needs{}
	}
	return vmm.Needs{VMM: m.VMM, Version: m.VMMVersion, CPU: m.CPU}
}

// DiskAlone returns the manifest of a new snapshot that has only m's disk.
func (m *Manifest) DiskAlone() Manifest {
	return Manifest{
		ID: ident.New(), Parent: m.ID, CreatedAt: time.Now().UTC(),
		Shape: m.Shape, DiskMB: m.DiskMB, Defaults: m.Defaults, Synced: true, Disk: slices.Clip(m.Disk),
	}
}

func (m *Manifest) layers() []string { return slices.Concat(m.Disk, m.Tools, m.Memory) }

func (m *Manifest) stacks() []*[]string { return []*[]string{&m.Disk, &m.Tools, &m.Memory} }
