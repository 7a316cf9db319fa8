// Package vmm is the interface to a virtual machine monitor. Its two
// implementations, vmm/firecracker and vmm/qemu, pass one contract suite, and
// nothing above this package knows which is in use.
//
// A VM's methods are called one at a time, except Kill, Done and Explain.
package vmm

import (
	"context"
	"errors"
	"os"
	"time"
)

// Shape is the size of a machine.
type Shape struct {
	CPUs     int `json:"cpus"`
	MemoryMB int `json:"memoryMB"`
}

// The limits of a shape. Firecracker takes no more CPUs, and the kernel needs the memory.
const (
	MaxCPUs     = 32
	MinMemoryMB = 256
	MaxMemoryMB = 1 << 20
)

// MemoryBytes is the size of the guest's memory and of its memory file.
func (s Shape) MemoryBytes() int64 { return int64(s.MemoryMB) << 20 }

// Site is what a VM has before it is known what it will run. Paths are the
// host's; the VMM sees them under fixed names, because names are baked into saved state.
type Site struct {
	UID int      // runs the VMM, and no other process
	Net *os.File // network namespace that holds Tap
	Dir string   // empty directory on a tmpfs without huge pages, for the VM's own files
	// Unconfined leaves out the jailer, the cgroup and QEMU's sandbox, for the floor of a benchmark.
	Unconfined bool
}

// Spec is the rest of what the host gives one VM.
type Spec struct {
	Shape
	Disk   string // writable file or block device
	Tools  string // read-only drive
	Memory string // the guest's memory, mapped privately; all zeros for a boot
}

// Tap is the name of the guest's link in Site.Net.
const Tap = "tap0"

// Saved is the VMM's part of a snapshot.
type Saved struct {
	Version string // of the VMM that saved it
	State   []byte
}

// Base says what a memory diff must be laid over.
type Base int

const (
	// SinceTaken diffs hold what changed since the last one that was moved away.
	SinceTaken Base = iota
	// SinceStart diffs hold all that differs from Spec.Memory.
	SinceStart
)

// Diff is a frozen VM, less the memory that it has not changed.
type Diff struct {
	Saved
	// Path is a sparse file in Site.Dir, as long as the guest's memory, whose
	// data is the changed pages. The caller takes it by moving it away. If it is
	// left, its pages are part of the next Diff, so a failed capture loses none.
	Path string
	Base Base
}

// Driver starts VMs on one VMM.
type Driver interface {
	Name() string
	// Version is that of the VMM that boots guests.
	Version() string
	// Releases are those whose states it can restore, or nil if it tries any.
	Releases() []string
	// Prepare makes a jail for a release of the VMM. With early it also starts the
	// VMM's process, if the VMM can wait to be told what to run.
	Prepare(ctx context.Context, site Site, version string, early bool) (Spare, error)
	// Adopt takes over the VM that a server which has since died or left started for site, of
	// which only Dir is needed. It waits for any call that the VMM is still serving, and returns
	// the VM frozen or not, as it was. A diff that was left is part of the next.
	//
	// The error wraps ErrGone, and gives what is known of the cause, if the VMM has exited
	// or had no guest yet. After any other error the VMM is left as it was.
	Adopt(ctx context.Context, site Site, version string, shape Shape) (VM, error)
}

// ErrGone means that there is no VM to adopt.
var ErrGone = errors.New("the VM has gone")

// Spare is a VMM that has no guest yet. One of its methods is called, once.
type Spare interface {
	Boot(ctx context.Context, spec Spec, kernel Kernel) (VM, error)
	// Restore returns a running VM. The state must be of the release that was prepared.
	Restore(ctx context.Context, spec Spec, saved Saved) (VM, error)
	// Discard returns once nothing of it is left.
	Discard()
}

// Timeline is when the steps of a VM's start began. It is zero for one that was adopted.
type Timeline struct {
	Born    time.Time // its process, the jail being ready
	Loading time.Time // the call that gave it its guest
}

// VM is a running guest.
type VM interface {
	// Freeze stops the guest's CPUs and devices.
	Freeze(ctx context.Context) error
	// Save needs a frozen VM. It flushes the disk, but may not report a failed flush.
	Save(ctx context.Context) (Diff, error)
	// MostZeros bounds the pages that a Save would write though the VMM has no memory
	// for them, in bytes. It may be called at any time.
	MostZeros(memoryBytes int64) (int64, error)
	// SaveFull writes all of a frozen VM's memory to the file that it names, for
	// comparison in benchmarks. No Save may follow it.
	SaveFull(ctx context.Context) (string, error)
	// Thaw undoes Freeze, and does nothing to a running VM. The guest's clock may have stood still meanwhile.
	Thaw(ctx context.Context) error

	Balloon

	// PID is the VMM's process id on the host.
	PID() int
	Timeline() Timeline
	// Kill ends the VMM without waiting for it.
	Kill()
	// Done is closed once the VMM has exited and holds nothing open.
	Done() <-chan struct{}
	// Explain adds the VMM's fate and last output to err.
	Explain(err error) error
}
