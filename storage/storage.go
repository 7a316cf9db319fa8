// Package storage is the process that serves every VM's disk and memory, and
// the API daemon's client for it. It is a process of its own because no process
// may map or read a FUSE file that it serves itself.
//
// A layer has one name for life. A capture stages it: memory pages on the
// staging tmpfs, disk blocks in the work directory. It can be read at once.
// Commit packs it into the repository, moves its readers over, and removes the
// staged file. The packed copy may also hold layers from below it, which is how
// stacks are compacted: laid over them or not, it reads the same.
//
// Invariants:
//   - A layer's staged file is removed only after its packed copy is durable.
//   - Staged files are not synced, so they are trusted only while the staging
//     tmpfs that was mounted with them is. They outlive both processes.
//   - A capture takes the memory diff, cuts the disk and keeps its note, or does none of these.
//   - The process and its VMs outlive the daemon, and the next one takes them over.
//
// Lock order: service.takeover, then attachment.mu or view.open, then layerEntry.commit, then
// layerEntry.open. The tables' own mutexes come last and are never held across I/O.
package storage

import (
	"path/filepath"

	"agentenv/layer"
	"agentenv/repo"
)

// DiskSize is the size of every root device, so that any disk fits any
// snapshot's idea of it. The filesystem on it is smaller.
const DiskSize = 256 << 30

// The ways to serve a disk.
const (
	FrontendAuto = "auto"
	FrontendUblk = "ublk"
	FrontendFUSE = "fuse"
)

// Dirs is where one node keeps its data, all under the directory that it names.
type Dirs string

// Repo is the repository.
func (d Dirs) Repo() string { return filepath.Join(string(d), "repo") }

// Cache is where the cache is, unless a setting says otherwise.
func (d Dirs) Cache() string { return filepath.Join(string(d), "cache") }

// Log is the storage process's log.
func (d Dirs) Log() string { return filepath.Join(string(d), "storage.log") }

// Staged is where captures wait, on the staging tmpfs, to become durable.
func (d Dirs) Staged() string { return filepath.Join(d.staging(), "captures") }

func (d Dirs) run() string     { return filepath.Join(string(d), "run") }
func (d Dirs) socket() string  { return filepath.Join(d.run(), "storage.sock") }
func (d Dirs) lock() string    { return filepath.Join(d.run(), "storage.lock") }
func (d Dirs) pid() string     { return filepath.Join(d.run(), "storage.pid") }
func (d Dirs) fuse() string    { return filepath.Join(d.run(), "fuse") }
func (d Dirs) staging() string { return filepath.Join(d.run(), "staging") }
func (d Dirs) vms() string     { return filepath.Join(d.staging(), "vms") }
func (d Dirs) pages() string   { return filepath.Join(d.staging(), "layers") }
func (d Dirs) work() string    { return filepath.Join(string(d), "work") }
func (d Dirs) heads() string   { return filepath.Join(d.work(), "heads") }
func (d Dirs) cuts() string    { return filepath.Join(d.work(), "layers") }

// Stack is a list of layers, bottom first, and the size of what they make.
type Stack struct {
	Size   int64
	Layers []Layer
	// Traced has what a start reads of it recorded, to be fetched ahead of the next.
	Traced bool
}

// Layer is a layer's name, and what is known of its durable copy.
type Layer struct {
	Name string
	Stored
}

// Stored describes a durable layer, as manifests record it. It is zero for one that is only staged.
type Stored struct {
	repo.Info
	// Seal lets any part of the layer be verified without the rest. A foreign layer has none.
	Seal layer.Seal `json:"seal,omitzero"`
	// Over, if set, says that the layer has absorbed all between it and the layer of that name.
	Over string `json:"over,omitempty"`
	// Source, if set, is where the layer is instead of the repository.
	Source Source `json:"source,omitzero"`
}

// Durable reports whether s describes anything.
func (s Stored) Durable() bool { return s.Size > 0 }

// Foreign reports whether the layer is a registry's, and so neither in the repository nor ours to delete.
func (s Stored) Foreign() bool { return s.Source != Source{} }

// Source is a blob in a registry.
type Source struct {
	Repository string `json:"repository"` // as in docker.io/library/ubuntu, whatever mirror serves it
	Digest     string `json:"digest"`
	// Anonymous says that it is read without the server's logins, as a team's is.
	Anonymous bool `json:"anonymous,omitempty"`
}

// AttachArgs asks for what one VM needs.
type AttachArgs struct {
	VM                  string // the client fills it in
	Disk, Tools, Memory Stack
	// Quota bounds the bytes that the VM may write between captures.
	Quota int64
	// Keep leaves the stacks open and cached after their last user has gone, for
	// a template that will be asked for again.
	Keep bool
	// Note is kept for a daemon that takes the VM over.
	Note []byte
}

// Paths are the host's names for what a VM was given.
type Paths struct {
	Disk, Tools, Memory string
	DiskIsDevice        bool
}

// CaptureArgs names the layers that a capture makes. With no Diff it only cuts the disk.
type CaptureArgs struct {
	VM                     string
	Diff                   string // the VMM's sparse file of changed pages
	MemoryLayer, DiskLayer string
	// Note is kept likewise, if the capture succeeds.
	Note []byte
}

// ImportArgs asks for a file to be stored as a layer.
type ImportArgs struct {
	Layer, Path string
	Overlaybd   bool // it is a layer file, and not a sparse image
}

// CommitArgs asks for a staged layer to be made durable.
type CommitArgs struct {
	Name string
	// Below are the durable layers that it may absorb, nearest first. Floor is the one under those.
	Below []Below
	Floor string
}

// Below is a layer that another may absorb.
type Below struct {
	Layer
	Common bool // other lines of snapshots may stand on it
}

// Committed is the answer to a commit.
type Committed struct {
	Stored
	Missing bool // the layer is neither staged nor in the repository
}

// Status describes the storage process.
type Status struct {
	Frontend string // FrontendUblk or FrontendFUSE
	Reason   string // why not ublk
	Protocol int
	PID      int
	Settings string // its Config, in JSON
}

// Empty is the argument or reply of a call that has none.
type Empty struct{}
