package snapshot

import (
	"slices"
	"time"

	"agentenv/repo"
	"agentenv/vmm"
)

// manifestVersion is the newest manifest format that this build reads, and the one it writes.
const manifestVersion = 1

// Manifest describes a snapshot. It never changes.
type Manifest struct {
	ID        string    `json:"id"`
	Parent    string    `json:"parent,omitempty"` // what the VM was restored from or last captured as; it may be gone
	CreatedAt time.Time `json:"createdAt"`

	vmm.Shape
	DiskMB int `json:"diskMB"` // of the filesystem

	// What it takes to restore.
	VMM        string `json:"vmm"`
	VMMVersion string `json:"vmmVersion"`
	Guest      string `json:"guest"`   // identifies the kernel and envd in its memory
	Envd       string `json:"envd"`    // the E2B version that its envd implements
	HostCPU    string `json:"hostCPU"` // the model that it was booted on

	// Layers by name, bottom first.
	Memory     []string `json:"memory"`
	Disk       []string `json:"disk"`
	Tools      []string `json:"tools"`
	ToolsBytes int64    `json:"toolsBytes"`
}

func (m *Manifest) layers() []string { return slices.Concat(m.Disk, m.Tools, m.Memory) }

// document is a manifest as it is stored.
type document struct {
	Version int `json:"version"`
	Manifest
	// Node made the snapshot, and alone may delete it for want of a user.
	Node string `json:"node"`

	// In the repository only.
	State  repo.Info            `json:"state,omitzero"`
	Layers map[string]repo.Info `json:"layers,omitempty"`

	// In staging only.
	StagedState []byte `json:"stagedState,omitempty"`
}
